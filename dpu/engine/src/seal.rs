//! Trunk to wire: a frame becomes ESP packets, laid end to end so that one system call sends them all.

use crate::counters::Cause;
use crate::esp::{self, sealed_length};
use crate::frame::{put, Ip, Offloads};
use crate::segment::Segments;
use crate::table::{Table, Tunnel};

/// The UDP and VXLAN headers inside ESP.
pub const VXLAN_HEADERS: usize = 16;
pub const VXLAN_HAS_VNI: u8 = 0x08;
/// The kernel's limits on one segmented UDP send.
const BURST_BYTES: usize = 65507;
const BURST_PACKETS: usize = 64;

/// Packets of one tunnel. All have `packet_size` bytes, but the last may have fewer.
pub struct Burst<'a> {
    pub tunnel: &'a Tunnel,
    pub traffic_class: u8,
    pub packet_size: usize,
    pub bytes: &'a [u8],
}

pub struct Sealer<Send> {
    send: Send,
    vxlan_port: u16,
    buffer: Box<[u8]>,
    filled: usize,
    /// The tag, traffic class and packet size of what is in the buffer.
    shape: (u16, u8, usize),
}

impl<Send: FnMut(Burst)> Sealer<Send> {
    pub fn new(vxlan_port: u16, send: Send) -> Self {
        Self { send, vxlan_port, buffer: vec![0; BURST_BYTES].into(), filled: 0, shape: (0, 0, 0) }
    }

    /// Takes one message from the trunk. Call `flush` before letting go of the table.
    pub fn add(&mut self, table: &Table, tag: u16, message: &[u8]) {
        match table.tunnels.get(&tag) {
            Some(tunnel) => self.seal(table, tunnel, message).unwrap_or_else(|cause| tunnel.drops.add(cause, 1)),
            None => table.drops.add(Cause::UnknownTag, 1),
        }
    }

    fn seal(&mut self, table: &Table, tunnel: &Tunnel, message: &[u8]) -> Result<(), Cause> {
        let settings = &tunnel.settings;
        let outbound = tunnel.outbound.as_ref().ok_or(Cause::NoKey)?;
        let (offloads, frame) = message.split_first_chunk().ok_or(Cause::Malformed)?;
        let segments = Segments::of(frame, Offloads::parse(offloads), settings.mtu.into(), settings.tcp_mtu)?;
        let traffic_class = settings.dscp << 2 | Ip::find(frame).map_or(0, |ip| ip.ecn(frame));
        let port = self.vxlan_port.to_be_bytes();
        for (index, length) in segments.lengths().enumerate() {
            let payload = VXLAN_HEADERS + length;
            let packet = self.make_room(table, (settings.tag, traffic_class, sealed_length(payload)));
            let (headers, inner) = packet[esp::HEADER..][..payload].split_at_mut(VXLAN_HEADERS);
            // No UDP checksum: the ICV covers all of it.
            put(headers, 0, [port, port, (payload as u16).to_be_bytes(), [0, 0]].as_flattened());
            put(headers, 8, [[VXLAN_HAS_VNI, 0, 0, 0], (settings.vni << 8).to_be_bytes()].as_flattened());
            segments.write(index, inner);
            outbound.seal(packet, payload)?;
            // Only now does the packet count as part of the burst, so a failure cannot send plaintext.
            self.filled += sealed_length(payload);
            tunnel.sent.add_packet(length);
        }
        Ok(())
    }

    fn make_room(&mut self, table: &Table, shape: (u16, u8, usize)) -> &mut [u8] {
        let ((tag, class, size), (new_tag, new_class, new_size)) = (self.shape, shape);
        let fits = self.filled > 0
            && (tag, class) == (new_tag, new_class)
            && new_size <= size
            && self.filled % size == 0
            && self.filled + new_size <= BURST_BYTES.min(BURST_PACKETS * size);
        if !fits {
            self.flush(table);
            self.shape = shape;
        }
        &mut self.buffer[self.filled..][..new_size]
    }

    pub fn flush(&mut self, table: &Table) {
        let (tag, traffic_class, packet_size) = self.shape;
        let bytes = &self.buffer[..std::mem::take(&mut self.filled)];
        if let (false, Some(tunnel)) = (bytes.is_empty(), table.tunnels.get(&tag)) {
            (self.send)(Burst { tunnel, traffic_class, packet_size: packet_size.min(bytes.len()), bytes });
        }
    }
}

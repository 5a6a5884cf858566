//! Wire to trunk: an ESP packet becomes a frame and the tag of the tunnel whose key opened it.

use crate::counters::Cause;
use crate::esp::Inbound;
use crate::frame::{self, u16_at, Ip, CONGESTION_EXPERIENCED, ETHERNET};
use crate::roaming::Ends;
use crate::seal::{VXLAN_HAS_VNI, VXLAN_HEADERS};
use crate::table::{Table, Tunnel};

/// RFC 3948, section 2.3.
const NAT_KEEPALIVE: &[u8] = &[0xff];

/// What a packet's outer headers said.
#[derive(Clone, Copy, Default)]
pub struct Outer {
    pub ecn: u8,
    /// Only on the port for roaming peers.
    pub ends: Option<Ends>,
}

/// Counts whatever it drops.
pub fn unseal<'a>(table: &Table, vxlan_port: u16, packet: &'a mut [u8], outer: &Outer) -> Option<(u16, &'a [u8])> {
    if packet == NAT_KEEPALIVE {
        return None;
    }
    let spi = packet.first_chunk().copied().map(u32::from_be_bytes).ok_or(Cause::Malformed);
    let found = spi.and_then(|spi| table.inbound(spi).ok_or(Cause::UnknownSpi));
    let (tunnel, inbound) = found.map_err(|cause| table.drops.add(cause, 1)).ok()?;
    match frame_inside(tunnel, inbound, vxlan_port, packet, outer) {
        Ok(frame) => {
            tunnel.received.add_packet(frame.len());
            Some((tunnel.settings.tag, frame))
        }
        Err(cause) => {
            tunnel.drops.add(cause, 1);
            inbound.sa.drops.add(cause, 1);
            None
        }
    }
}

fn frame_inside<'a>(
    tunnel: &Tunnel,
    inbound: &Inbound,
    vxlan_port: u16,
    packet: &'a mut [u8],
    outer: &Outer,
) -> Result<&'a [u8], Cause> {
    let settings = &tunnel.settings;
    let (sequence, datagram) = inbound.open(packet)?;
    if let Some(ends) = outer.ends {
        tunnel.whereabouts.follow((inbound.sa.installed, sequence), ends);
    }
    // Whatever follows the UDP length is traffic-flow padding (RFC 4303, section 2.7).
    let datagram = u16_at(datagram, 4).and_then(|length| datagram.get_mut(..length.into()));
    let (headers, frame) =
        datagram.and_then(|datagram| datagram.split_first_chunk_mut::<VXLAN_HEADERS>()).ok_or(Cause::Malformed)?;
    if u16_at(headers, 2) != Some(vxlan_port) || headers[8] & VXLAN_HAS_VNI == 0 || frame.len() < ETHERNET {
        return Err(Cause::Malformed);
    }
    if headers[12..15] != settings.vni.to_be_bytes()[1..] {
        return Err(Cause::WrongVni);
    }
    if frame.len() > frame::longest(frame, settings.mtu.into()) {
        return Err(Cause::Oversize);
    }
    if outer.ecn == CONGESTION_EXPERIENCED {
        // RFC 6040: a sender that does not understand the mark must see a loss instead.
        Ip::find(frame).filter(|ip| ip.ecn(frame) != 0).ok_or(Cause::Congestion)?.mark_congestion(frame);
    }
    Ok(frame)
}

//! Packet sockets on the trunk, an internal port of the bridge.

use std::io;

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_K, BPF_LD, BPF_W, SOL_PACKET};
use socket2::{Domain, Socket, Type};

use crate::coalesce::Coalescer;
use crate::counters::Cause;
use crate::sys::{self, Control};
use crate::table::Table;
use crate::worker::Share;

const TAG_BITS: u16 = 0xfff;
/// Frames that may wait for OVS. The default of 1,000 small ones lasts only as long as one time slice of the scheduler.
const QUEUE: i32 = 4096;
const LOAD_TAG: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_VLAN_TAG) as u32;

/// For some of a worker's `count` lanes.
pub fn open(interface: u32, share: Share, count: u32, lanes: &[u32]) -> io::Result<Socket> {
    // Without a protocol it hears nothing until it is bound, by which time it has its filter.
    let socket = Socket::new(Domain::PACKET, Type::RAW, None)?;
    for option in [libc::PACKET_VNET_HDR, libc::PACKET_AUXDATA, libc::PACKET_IGNORE_OUTGOING] {
        sys::set_option(&socket, SOL_PACKET, option, 1)?;
    }
    hear_only(&socket, share, count, lanes)?;
    share.widen(&socket)?;
    sys::bind_to_interface(&socket, interface)?;
    // If we may not, bursts are only lost sooner.
    let _ = sys::set_queue_length(&socket, interface, QUEUE);
    Ok(socket)
}

pub fn hear_only(socket: &Socket, share: Share, count: u32, lanes: &[u32]) -> io::Result<()> {
    let load_tag = [(BPF_LD | BPF_W | BPF_ABS, 0, 0, LOAD_TAG), (BPF_ALU | BPF_AND | BPF_K, 0, 0, TAG_BITS.into())];
    share.filter(socket, &load_tag, count, lanes)
}

/// The kernel has taken the outer tag off the frame and put it in `struct tpacket_auxdata`.
pub fn tag(control: &Control) -> u16 {
    let auxdata = control.find::<18>(SOL_PACKET, libc::PACKET_AUXDATA).unwrap_or_default();
    u16::from_ne_bytes([auxdata[16], auxdata[17]]) & TAG_BITS
}

pub fn send(socket: &Socket, table: &Table, batch: &mut Coalescer) {
    let mut waiting = batch.finish();
    while waiting.len() > 0 {
        let sent = sys::send_many(socket, waiting.clone().map(|(_, message)| message), None).unwrap_or(0);
        if let Some(tunnel) = waiting.nth(sent).and_then(|(tag, _)| table.tunnels.get(&tag)) {
            tunnel.drops.add(Cause::SendFailed, 1);
        }
    }
    drop(waiting);
    batch.clear();
}

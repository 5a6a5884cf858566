//! Gathers frames for the trunk, tagging each and joining consecutive TCP segments into one large frame.
//!
//! OVS's cost is per frame, so this is worth a factor of four.

use std::ops::Range;

use crate::frame::{put, Offloads, Tcp, ETHERNET, MACS, TPID, VLAN_TAG};
use crate::sys::BATCH;

pub const LONGEST_FRAME: usize = 65535;
const LONGEST_MESSAGE: usize = Offloads::LENGTH + VLAN_TAG + LONGEST_FRAME;
/// Small enough to stay in the cache between being written and being sent.
const ARENA: usize = 3 * LONGEST_MESSAGE;
/// Leaving this out of a message gives the frame's own offsets, from the EtherType on.
const PREFIX: usize = Offloads::LENGTH + VLAN_TAG;

pub struct Coalescer {
    arena: Vec<u8>,
    messages: Vec<(u16, Range<usize>)>,
    run: Option<Run>,
}

/// The last message, while more segments may join it.
struct Run {
    tcp: Tcp,
    segment_size: usize,
    segments: usize,
}

impl Coalescer {
    pub fn new() -> Self {
        Self { arena: Vec::with_capacity(ARENA), messages: Vec::with_capacity(BATCH), run: None }
    }

    /// Returns false, having changed nothing, if the batch must be sent first.
    pub fn add(&mut self, tag: u16, frame: &[u8]) -> bool {
        let tcp = joinable(frame);
        if tcp.is_some_and(|tcp| self.join(tag, frame, tcp)) {
            return true;
        }
        if self.messages.len() == BATCH || self.arena.len() + LONGEST_MESSAGE > ARENA {
            return false;
        }
        self.end_run();
        let start = self.arena.len();
        let (macs, rest) = frame.split_at(MACS);
        for part in [&[0; Offloads::LENGTH][..], macs, &TPID.to_be_bytes(), &tag.to_be_bytes(), rest] {
            self.arena.extend_from_slice(part);
        }
        self.messages.push((tag, start..self.arena.len()));
        self.run = tcp.filter(|tcp| frame[tcp.start + Tcp::FLAGS] == Tcp::ACK).map(|tcp| Run {
            tcp,
            segment_size: frame.len() - tcp.payload,
            segments: 1,
        });
        true
    }

    fn join(&mut self, tag: u16, frame: &[u8], tcp: Tcp) -> bool {
        let (Some(run), Some((last_tag, last))) = (&mut self.run, self.messages.last_mut()) else {
            return false;
        };
        let (macs, first) = (&self.arena[last.start + Offloads::LENGTH..][..MACS], &self.arena[last.start + PREFIX..]);
        let payload = &frame[tcp.payload..];
        let follows = *last_tag == tag
            && run.tcp == tcp
            && payload.len() <= run.segment_size
            && first.len() + payload.len() + VLAN_TAG <= LONGEST_FRAME
            && tcp.sequence(frame) == tcp.sequence(first).wrapping_add((first.len() - tcp.payload) as u32)
            && macs == &frame[..MACS]
            && same_flow(tcp, first, frame)
            // A joined frame gets a fresh checksum, which must not hide a segment's bad one.
            && tcp.is_intact(frame)
            && (run.segments > 1 || tcp.is_intact(first));
        if !follows {
            return false;
        }
        self.arena.extend_from_slice(payload);
        last.end = self.arena.len();
        run.segments += 1;
        let flags = frame[tcp.start + Tcp::FLAGS];
        self.arena[last.start + PREFIX + tcp.start + Tcp::FLAGS] = flags;
        if flags != Tcp::ACK || payload.len() < run.segment_size {
            self.end_run();
        }
        true
    }

    fn end_run(&mut self) {
        let (Some(Run { tcp, segment_size, segments: 2.. }), Some((_, last))) = (self.run.take(), self.messages.last())
        else {
            return;
        };
        let (prefix, frame) = self.arena[last.clone()].split_at_mut(PREFIX);
        tcp.ip.set_length(frame);
        let sum = tcp.pseudo_header(frame);
        put(frame, tcp.start + Tcp::CHECKSUM, &sum.partial());
        Offloads {
            checksum: Some((tcp.start + VLAN_TAG, Tcp::CHECKSUM)),
            segmentation: if tcp.ip.is_v6 { Offloads::TCP_V6 } else { Offloads::TCP_V4 },
            headers: tcp.payload + VLAN_TAG,
            segment_size,
        }
        .write(prefix);
    }

    /// The batch, each message with its tag and ready for the trunk's socket.
    pub fn finish(&mut self) -> impl ExactSizeIterator<Item = (u16, &[u8])> + Clone {
        self.end_run();
        self.messages.iter().map(|(tag, range)| (*tag, &self.arena[range.clone()]))
    }

    pub fn clear(&mut self) {
        self.arena.clear();
        self.messages.clear();
        self.run = None;
    }
}

/// Plain data segments only. OVS looks for TCP behind one tag, which is ours, so a tenant's tag rules it out.
fn joinable(frame: &[u8]) -> Option<Tcp> {
    Tcp::find(frame).filter(|tcp| {
        tcp.start == ETHERNET + if tcp.ip.is_v6 { 40 } else { 20 }
            && tcp.ip.start == ETHERNET
            && tcp.ip.fills(frame)
            && tcp.payload < frame.len()
            && frame[tcp.start + Tcp::FLAGS] & !Tcp::PSH == Tcp::ACK
    })
}

/// Compares all but lengths, checksums, the IPv4 id, the sequence number and the flags.
fn same_flow(tcp: Tcp, one: &[u8], other: &[u8]) -> bool {
    let same = |base: usize, field: &Range<usize>| one[base..][field.clone()] == other[base..][field.clone()];
    let ip_fields: &[Range<usize>] = if tcp.ip.is_v6 { &[0..4, 6..40] } else { &[0..2, 6..10, 12..20] };
    ip_fields.iter().all(|field| same(tcp.ip.start, field))
        && [0..4, 8..13, 14..16, 18..tcp.payload - tcp.start].iter().all(|field| same(tcp.start, field))
}

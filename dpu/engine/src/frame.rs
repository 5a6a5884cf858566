//! Reads and adjusts a tenant's frame. An `Ip` or `Tcp` exists only for headers that are whole.

use crate::checksum::Sum;

pub const ETHERNET: usize = 14;
pub const MACS: usize = 12;
pub const VLAN_TAG: usize = 4;
pub const TPID: u16 = 0x8100;
const TPID_SERVICE: u16 = 0x88a8;
const PROTOCOL_TCP: u8 = 6;
pub const CONGESTION_EXPERIENCED: u8 = 3;

pub fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

pub fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}

pub fn is_tagged(frame: &[u8]) -> bool {
    matches!(u16_at(frame, MACS), Some(TPID | TPID_SERVICE))
}

/// The longest frame of this kind that a slice carries. One tag of the tenant's own comes free.
pub fn longest(frame: &[u8], mtu: usize) -> usize {
    ETHERNET + mtu + if is_tagged(frame) { VLAN_TAG } else { 0 }
}

/// `struct virtio_net_hdr`: the work on a frame that its sender left to the device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Offloads {
    /// Where the sum starts, and how far after that it goes.
    pub checksum: Option<(usize, usize)>,
    pub segmentation: u8,
    pub headers: usize,
    pub segment_size: usize,
}

impl Offloads {
    pub const LENGTH: usize = 10;
    pub const TCP_V4: u8 = 1;
    pub const TCP_V6: u8 = 4;
    const NEEDS_CHECKSUM: u8 = 1;

    pub fn parse(bytes: &[u8; Self::LENGTH]) -> Self {
        let field = |at: usize| usize::from(u16::from_ne_bytes([bytes[at], bytes[at + 1]]));
        Self {
            checksum: (bytes[0] & Self::NEEDS_CHECKSUM != 0).then(|| (field(6), field(8))),
            segmentation: bytes[1],
            headers: field(2),
            segment_size: field(4),
        }
    }

    pub fn write(&self, bytes: &mut [u8]) {
        put(bytes, 0, &[self.checksum.map_or(0, |_| Self::NEEDS_CHECKSUM), self.segmentation]);
        let (start, offset) = self.checksum.unwrap_or_default();
        for (at, field) in [(2, self.headers), (4, self.segment_size), (6, start), (8, offset)] {
            put(bytes, at, &(field as u16).to_ne_bytes());
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Ip {
    pub is_v6: bool,
    pub start: usize,
    pub end: usize,
}

impl Ip {
    pub fn find(frame: &[u8]) -> Option<Self> {
        let mut at = MACS;
        while matches!(u16_at(frame, at)?, TPID | TPID_SERVICE) {
            at += VLAN_TAG;
        }
        let start = at + 2;
        let (is_v6, length) = match (u16_at(frame, at)?, *frame.get(start)?) {
            (0x0800, first @ 0x45..=0x4f) => (false, 4 * usize::from(first & 0xf)),
            (0x86dd, 0x60..=0x6f) => (true, 40),
            _ => return None,
        };
        (start + length <= frame.len()).then_some(Self { is_v6, start, end: start + length })
    }

    pub fn ecn(&self, frame: &[u8]) -> u8 {
        frame[self.start + 1] >> if self.is_v6 { 4 } else { 0 } & 3
    }

    pub fn mark_congestion(&self, frame: &mut [u8]) {
        if self.is_v6 {
            frame[self.start + 1] |= CONGESTION_EXPERIENCED << 4;
        } else if self.checksum_is_right(frame) {
            frame[self.start + 1] |= CONGESTION_EXPERIENCED;
            self.set_checksum(frame);
        }
    }

    pub fn checksum_is_right(&self, frame: &[u8]) -> bool {
        self.is_v6 || Sum::default().add(&frame[self.start..self.end]).is_right()
    }

    fn set_checksum(&self, frame: &mut [u8]) {
        put(frame, self.start + 10, &[0, 0]);
        let sum = Sum::default().add(&frame[self.start..self.end]);
        put(frame, self.start + 10, &sum.finish());
    }

    /// Where the length field is, and from where it counts.
    fn length_field(&self) -> (usize, usize) {
        if self.is_v6 {
            (self.start + 4, self.end)
        } else {
            (self.start + 2, self.start)
        }
    }

    pub fn fills(&self, frame: &[u8]) -> bool {
        let (field, from) = self.length_field();
        u16_at(frame, field).map(usize::from) == Some(frame.len() - from)
    }

    /// Makes the packet end where the frame does.
    pub fn set_length(&self, frame: &mut [u8]) {
        let (field, from) = self.length_field();
        put(frame, field, &((frame.len() - from) as u16).to_be_bytes());
        if !self.is_v6 {
            self.set_checksum(frame);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Tcp {
    pub ip: Ip,
    pub start: usize,
    pub payload: usize,
}

impl Tcp {
    pub const SEQUENCE: usize = 4;
    pub const FLAGS: usize = 13;
    pub const CHECKSUM: usize = 16;
    pub const FIN: u8 = 0x01;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const CWR: u8 = 0x80;

    pub fn find(frame: &[u8]) -> Option<Self> {
        let ip = Ip::find(frame)?;
        let mut start = ip.end;
        let mut protocol = frame[ip.start + if ip.is_v6 { 6 } else { 9 }];
        // Hop-by-hop and destination options. A routing header would change the pseudo-header.
        while ip.is_v6 && matches!(protocol, 0 | 60) {
            protocol = *frame.get(start)?;
            start += 8 + 8 * usize::from(*frame.get(start + 1)?);
        }
        let is_fragment = !ip.is_v6 && u16_at(frame, ip.start + 6)? & 0x3fff != 0;
        let payload = start + 4 * usize::from(frame.get(start + 12)? >> 4);
        (protocol == PROTOCOL_TCP && !is_fragment && (start + 20..=frame.len()).contains(&payload)).then_some(Self {
            ip,
            start,
            payload,
        })
    }

    pub fn sequence(&self, frame: &[u8]) -> u32 {
        let bytes = &frame[self.start + Self::SEQUENCE..];
        u32::from_be_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }

    pub fn pseudo_header(&self, frame: &[u8]) -> Sum {
        let addresses = if self.ip.is_v6 { 8..40 } else { 12..20 };
        let [high, low] = ((frame.len() - self.start) as u16).to_be_bytes();
        Sum::default().add(&frame[self.ip.start..][addresses]).add(&[0, PROTOCOL_TCP, high, low])
    }

    pub fn is_intact(self, frame: &[u8]) -> bool {
        self.ip.checksum_is_right(frame) && self.sum(frame).is_right()
    }

    pub fn sum(&self, frame: &[u8]) -> Sum {
        self.pseudo_header(frame).add(&frame[self.start..])
    }
}

//! Does what a sender left to its device: cuts TCP to the slice's MTU and fills in checksums.

use crate::checksum::Sum;
use crate::counters::Cause;
use crate::frame::{self, put, u16_at, Offloads, Tcp, ETHERNET};

/// A tenant could otherwise turn one frame into 65,000 packets. Linux never sends less than this.
const SMALLEST_SEGMENT: usize = 8;

/// The frames that one frame from the trunk becomes.
pub struct Segments<'a> {
    frame: &'a [u8],
    work: Work,
}

enum Work {
    Whole { checksum: Option<(usize, usize)> },
    Cut { tcp: Tcp, size: usize },
}

impl<'a> Segments<'a> {
    pub fn of(frame: &'a [u8], offloads: Offloads, mtu: usize, tcp_mtu: Option<u16>) -> Result<Self, Cause> {
        let longest = frame::longest(frame, tcp_mtu.map_or(mtu, |narrow| mtu.min(narrow.into())));
        let checksum = offloads.checksum;
        if frame.len() < ETHERNET || checksum.is_some_and(|(start, offset)| start + offset + 2 > frame.len()) {
            return Err(Cause::Malformed);
        }
        if offloads.segmentation == 0 && frame.len() <= longest {
            return Ok(Self { frame, work: Work::Whole { checksum } });
        }
        // OVS derives the segment size from the trunk's MTU, and the kernel unmarks a frame of one such
        // segment. So the size is only a ceiling, and an unfinished checksum is the sign of offloaded TCP.
        // A frame that is too long only for the path is cut even if it is finished, as long as it is sound.
        let fits_the_slice = offloads.segmentation == 0 && frame.len() <= frame::longest(frame, mtu);
        let may_cut = |tcp: &Tcp| match checksum {
            Some(unfinished) => unfinished == (tcp.start, Tcp::CHECKSUM),
            None => fits_the_slice && tcp.ip.fills(frame) && tcp.is_intact(frame),
        };
        let Some(tcp) = Tcp::find(frame).filter(|tcp| tcp.payload < frame.len() && may_cut(tcp)) else {
            return fits_the_slice.then_some(Self { frame, work: Work::Whole { checksum } }).ok_or(Cause::Oversize);
        };
        let asked = if offloads.segmentation == 0 { usize::MAX } else { offloads.segment_size };
        match longest.saturating_sub(tcp.payload).min(asked) {
            size @ SMALLEST_SEGMENT.. => Ok(Self { frame, work: Work::Cut { tcp, size } }),
            _ => Err(Cause::Oversize),
        }
    }

    pub fn lengths(&self) -> impl Iterator<Item = usize> + '_ {
        let (headers, size) = match self.work {
            Work::Whole { .. } => (0, self.frame.len()),
            Work::Cut { tcp, size } => (tcp.payload, size),
        };
        self.frame[headers..].chunks(size).map(move |piece| headers + piece.len())
    }

    /// `out` has the length that `lengths` gave for this index.
    pub fn write(&self, index: usize, out: &mut [u8]) {
        match self.work {
            Work::Whole { checksum } => {
                out.copy_from_slice(self.frame);
                if let Some((start, offset)) = checksum {
                    // In UDP zero means "no checksum", and all ones is the same number.
                    let sum = Sum::default().add(&out[start..]).finish();
                    put(out, start + offset, &if sum == [0, 0] { [0xff, 0xff] } else { sum });
                }
            }
            Work::Cut { tcp, size } => self.write_piece(tcp, index, index * size, out),
        }
    }

    fn write_piece(&self, tcp: Tcp, index: usize, offset: usize, out: &mut [u8]) {
        let (headers, payload) = self.frame.split_at(tcp.payload);
        let end = offset + out.len() - headers.len();
        put(out, 0, headers);
        put(out, tcp.payload, &payload[offset..end]);
        if let (false, Some(id)) = (tcp.ip.is_v6, u16_at(headers, tcp.ip.start + 4)) {
            put(out, tcp.ip.start + 4, &id.wrapping_add(index as u16).to_be_bytes());
        }
        tcp.ip.set_length(out);
        put(out, tcp.start + Tcp::SEQUENCE, &tcp.sequence(headers).wrapping_add(offset as u32).to_be_bytes());
        if index > 0 {
            out[tcp.start + Tcp::FLAGS] &= !Tcp::CWR;
        }
        if end < payload.len() {
            out[tcp.start + Tcp::FLAGS] &= !(Tcp::FIN | Tcp::PSH);
        }
        put(out, tcp.start + Tcp::CHECKSUM, &[0, 0]);
        let sum = tcp.sum(out);
        put(out, tcp.start + Tcp::CHECKSUM, &sum.finish());
    }
}

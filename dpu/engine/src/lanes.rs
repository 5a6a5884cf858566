//! One worker's queues from the trunk. Tunnels are spread over them by tag, so a busy slice waits behind itself.
//!
//! Each is a socket, whose filter every frame has to pass. So there are few, and each opens with its first tunnel.

use std::io;
use std::sync::OnceLock;

use socket2::Socket;

use crate::trunk;
use crate::worker::Share;

/// Over all workers, unless there are more of those.
pub const MOST_LANES: usize = 16;

pub struct Lanes {
    interface: u32,
    share: Share,
    /// Also takes the frames of the lanes that are not open, so that an unknown tag is counted.
    pub first: Socket,
    others: Box<[OnceLock<Socket>]>,
}

impl Lanes {
    pub fn open(interface: u32, share: Share, tags: &[u16]) -> io::Result<Self> {
        let count = (MOST_LANES as u32 / share.of).max(1);
        let is_wanted = |lane: &u32| *lane > 0 && tags.iter().any(|&tag| lane_of(tag, share, count) == Some(*lane));
        let rest: Vec<_> = (0..count).filter(|lane| !is_wanted(lane)).collect();
        let other = |lane| match is_wanted(&lane) {
            true => trunk::open(interface, share, count, &[lane]).map(OnceLock::from),
            false => Ok(OnceLock::new()),
        };
        let others = (1..count).map(other).collect::<io::Result<_>>()?;
        Ok(Self { interface, share, first: trunk::open(interface, share, count, &rest)?, others })
    }

    /// Before the tunnel has traffic, which would be out of order for a moment. Returns whether a lane was opened.
    pub fn admit(&self, tag: u16) -> io::Result<bool> {
        let count = self.others.len() as u32 + 1;
        let is_shut = |lane: &u32| *lane > 0 && self.others[*lane as usize - 1].get().is_none();
        let Some(new) = lane_of(tag, self.share, count).filter(is_shut) else {
            return Ok(false);
        };
        let socket = trunk::open(self.interface, self.share, count, &[new])?;
        let rest: Vec<_> = (0..count).filter(|lane| *lane == 0 || (*lane != new && is_shut(lane))).collect();
        trunk::hear_only(&self.first, self.share, count, &rest)?;
        Ok(self.others[new as usize - 1].set(socket).is_ok())
    }

    pub fn sockets(&self) -> impl Iterator<Item = Option<&Socket>> {
        [Some(&self.first)].into_iter().chain(self.others.iter().map(OnceLock::get))
    }
}

/// None if it is another worker's.
fn lane_of(tag: u16, share: Share, count: u32) -> Option<u32> {
    (u32::from(tag) % share.of == share.index).then_some(u32::from(tag) / share.of % count)
}

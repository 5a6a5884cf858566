//! Reads a socket a piece at a time, so that what was read is still in the cache when it is sealed or opened.

use socket2::Socket;

use crate::sys::{Control, Inbox, Sender, BATCH};

/// In bytes, like all costs here. With the buffer that it is copied to, it fits a second-level cache.
const PIECE: usize = 128 << 10;
const LARGEST_MESSAGE: usize = 64 << 10;
/// What a message costs beside its bytes, so that a turn of small ones takes about as long.
const PER_MESSAGE: usize = 1 << 10;

/// What one socket has had beyond its turns. Carrying that over makes shares equal whatever the sizes.
#[derive(Clone, Copy, Default)]
pub struct Debt(usize);

/// What some turns came to.
#[derive(Default)]
pub struct Round {
    pub spent: usize,
}

impl Round {
    /// Hands on what is waiting, until the socket is empty or has had its allowance.
    pub fn take_turn(
        &mut self,
        inbox: &mut Inbox,
        socket: &Socket,
        (allowance, Debt(debt)): (usize, &mut Debt),
        mut handle: impl FnMut(&mut [u8], &Control, &Sender),
    ) {
        let (mut used, mut usual_cost) = (std::mem::take(debt), LARGEST_MESSAGE);
        while used < allowance {
            let wanted = PIECE.min(allowance - used).div_ceil(usual_cost).min(BATCH);
            let (mut count, mut cost) = (0, 0);
            for (message, control, sender) in inbox.receive(socket, wanted) {
                (count, cost) = (count + 1, cost + message.len() + PER_MESSAGE);
                handle(message, control, sender);
            }
            self.spent += cost;
            if count < wanted {
                return;
            }
            (used, usual_cost) = (used + cost, cost / count);
        }
        *debt = used - allowance;
    }
}

//! Reads a socket a piece at a time, so that what was read is still in the cache when it is sealed or opened.

use socket2::Socket;

use crate::sys::{Control, Inbox, Sender, BATCH};

/// In bytes. With the buffer that it is copied to, it fits the smallest second-level cache.
const PIECE: usize = 128 << 10;
/// Then the other direction goes on, which may hold the acknowledgements for this one.
const TURN: usize = 256 << 10;
/// What a message costs beside its bytes, so that a turn of small ones takes about as long.
const PER_MESSAGE: usize = 1 << 10;

/// Hands on what is waiting, until the socket is empty or has had its turn.
pub fn take_turn(inbox: &mut Inbox, socket: &Socket, mut handle: impl FnMut(&mut [u8], &Control, &Sender)) {
    // The first messages may be as large as any.
    let (mut wanted, mut spent) = (PIECE >> 16, 0);
    while spent < TURN {
        let (mut count, mut cost) = (0, 0);
        for (message, control, sender) in inbox.receive(socket, wanted) {
            (count, cost) = (count + 1, cost + message.len() + PER_MESSAGE);
            handle(message, control, sender);
        }
        if count < wanted {
            return;
        }
        spent += cost;
        wanted = (PIECE * count).div_ceil(cost).min(BATCH);
    }
}

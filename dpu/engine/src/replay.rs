//! The anti-replay window (RFC 6479), which also infers the high half of a sequence number (RFC 4303, A2).

const WORDS: u64 = 64;
/// One word is always partly ahead of the newest packet.
pub const WINDOW: u64 = (WORDS - 1) * 64;

pub struct Window {
    newest: u64,
    seen: [u64; WORDS as usize],
}

impl Window {
    /// A window that takes only numbers above `newest`.
    pub fn after(newest: u64) -> Self {
        let mut seen = [u64::MAX; WORDS as usize];
        seen[Self::word(newest)] >>= 63 - newest % 64;
        Self { newest, seen }
    }

    fn word(sequence: u64) -> usize {
        (sequence / 64 % WORDS) as usize
    }

    /// The full number that lies nearest to the newest one, so that a stale packet counts as a replay.
    pub fn extend(&self, low: u32) -> u64 {
        let distance = low.wrapping_sub(self.newest as u32) as i32;
        self.newest.checked_add_signed(distance.into()).unwrap_or(low.into())
    }

    pub fn is_fresh(&self, sequence: u64) -> bool {
        sequence > self.newest
            || (self.newest - sequence < WINDOW && self.seen[Self::word(sequence)] >> (sequence % 64) & 1 == 0)
    }

    /// Call only for a packet that is fresh and has been authenticated.
    pub fn record(&mut self, sequence: u64) {
        for word in (self.newest / 64 + 1..=sequence / 64).take(WORDS as usize) {
            self.seen[(word % WORDS) as usize] = 0;
        }
        self.newest = self.newest.max(sequence);
        self.seen[Self::word(sequence)] |= 1 << (sequence % 64);
    }
}

//! The Internet checksum (RFC 1071), summed in native byte order so that the loop vectorises.

#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    /// Only the last piece of a sum may have an odd length.
    pub fn add(self, bytes: &[u8]) -> Self {
        let words = bytes.chunks_exact(8);
        let mut tail = [0; 8];
        tail[..words.remainder().len()].copy_from_slice(words.remainder());
        // Adding whole words, and their high halves apart, needs neither carries nor shuffles.
        let add = |(whole, high): (u64, u64), word: u64| (whole.wrapping_add(word), high + (word >> 32));
        let words = words.map(|w| u64::from_ne_bytes([w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]]));
        let (whole, high) = add(words.fold((0, 0), add), u64::from_ne_bytes(tail));
        Self(self.0 + whole.wrapping_sub(high << 32) + high)
    }

    /// What stands in the checksum field while the rest of the sum is left to a device.
    pub fn partial(self) -> [u8; 2] {
        let mut sum = self.0;
        while sum > 0xffff {
            sum = (sum & 0xffff) + (sum >> 16);
        }
        (sum as u16).to_ne_bytes()
    }

    pub fn finish(self) -> [u8; 2] {
        self.partial().map(|byte| !byte)
    }

    pub fn is_right(self) -> bool {
        self.finish() == [0, 0]
    }
}

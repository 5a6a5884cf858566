//! ESP in transport mode with AES-256-GCM (RFC 4106) and extended sequence numbers, around UDP.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use ring::aead::{Aad, LessSafeKey, Nonce, UnboundKey, AES_256_GCM};
use zeroize::Zeroizing;

use crate::counters::{Cause, Drops, Volume};
use crate::replay::Window;
use crate::sys::Wiped;

/// SPI, the low half of the sequence number, and the IV.
pub const HEADER: usize = 16;
const TRAILER: usize = 2;
const ICV: usize = 16;
const NEXT_HEADER_UDP: u8 = 17;
/// Far enough below the end that no number of workers can wrap the counter.
pub const LAST_SEQUENCE: u64 = u64::MAX / 2;

pub const fn sealed_length(payload: usize) -> usize {
    HEADER + (payload + TRAILER).next_multiple_of(4) + ICV
}

pub struct Key(Wiped<(LessSafeKey, [u8; 4])>);

impl Key {
    /// From 72 hex digits: the AES key, then the salt.
    pub fn from_hex(text: &str) -> Option<Self> {
        let mut material = Zeroizing::new([0; 36]);
        if text.len() != 2 * material.len() || !text.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return None;
        }
        for (place, byte) in material.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&text[2 * place..][..2], 16).ok()?;
        }
        let (key, salt) = material.split_last_chunk()?;
        Some(Self(Wiped::new((LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).ok()?), *salt))))
    }
}

/// What the two directions have in common.
pub struct Sa {
    pub spi: u32,
    pub epoch: u64,
    pub installed: Instant,
    pub volume: Volume,
    pub drops: Drops,
    key: Key,
}

impl Sa {
    pub fn new(spi: u32, epoch: u64, key: Key) -> Self {
        Self { spi, epoch, key, installed: Instant::now(), volume: Volume::default(), drops: Drops::default() }
    }

    fn cipher(&self, iv: &[u8], sequence: u64) -> (&LessSafeKey, Nonce, Aad<[u8; 12]>) {
        let (key, salt) = &*self.key.0;
        let (mut nonce, mut aad) = ([0; 12], [0; 12]);
        nonce[..4].copy_from_slice(salt);
        nonce[4..].copy_from_slice(iv);
        aad[..4].copy_from_slice(&self.spi.to_be_bytes());
        aad[4..].copy_from_slice(&sequence.to_be_bytes());
        (key, Nonce::assume_unique_for_key(nonce), Aad::from(aad))
    }
}

pub struct Outbound {
    pub sa: Sa,
    last_sent: AtomicU64,
}

impl Outbound {
    pub fn new(sa: Sa, last_sent: u64) -> Self {
        Self { sa, last_sent: last_sent.into() }
    }

    /// `packet` has `sealed_length(payload)` bytes, and the payload already stands after the header.
    pub fn seal(&self, packet: &mut [u8], payload: usize) -> Result<(), Cause> {
        let sequence = self.last_sent.fetch_add(1, Relaxed) + 1;
        if sequence > LAST_SEQUENCE {
            return Err(Cause::NoKey);
        }
        let (header, rest) = packet.split_at_mut(HEADER);
        let (body, icv) = rest.split_at_mut(rest.len() - ICV);
        header[..4].copy_from_slice(&self.sa.spi.to_be_bytes());
        header[4..8].copy_from_slice(&(sequence as u32).to_be_bytes());
        header[8..].copy_from_slice(&sequence.to_be_bytes());
        let padding = (body.len() - payload - TRAILER) as u8;
        let trailer = (1..=padding).chain([padding, NEXT_HEADER_UDP]);
        body[payload..].iter_mut().zip(trailer).for_each(|(place, byte)| *place = byte);
        let (key, nonce, aad) = self.sa.cipher(&header[8..], sequence);
        icv.copy_from_slice(key.seal_in_place_separate_tag(nonce, aad, body).or(Err(Cause::Oversize))?.as_ref());
        self.sa.volume.add_packet(payload);
        Ok(())
    }
}

pub struct Inbound {
    pub sa: Sa,
    window: Mutex<Window>,
}

impl Inbound {
    pub fn new(sa: Sa, last_seen: u64) -> Self {
        Self { sa, window: Window::after(last_seen).into() }
    }

    /// Decrypts in place and returns the sequence number and the UDP datagram inside.
    pub fn open<'a>(&self, packet: &'a mut [u8]) -> Result<(u64, &'a mut [u8]), Cause> {
        if packet.len() < sealed_length(0) {
            return Err(Cause::Malformed);
        }
        let (header, body) = packet.split_at_mut(HEADER);
        let mut window = self.window.lock().unwrap_or_else(PoisonError::into_inner);
        let sequence = window.extend(u32::from_be_bytes([header[4], header[5], header[6], header[7]]));
        if !window.is_fresh(sequence) {
            return Err(Cause::Replayed);
        }
        let (key, nonce, aad) = self.sa.cipher(&header[8..], sequence);
        let plain = key.open_in_place(nonce, aad, body).or(Err(Cause::AuthFailed))?;
        window.record(sequence);
        let Some((padded, &mut [padding, NEXT_HEADER_UDP])) = plain.split_last_chunk_mut() else {
            return Err(Cause::Malformed);
        };
        let payload = padded.len().checked_sub(padding.into()).ok_or(Cause::Malformed)?;
        self.sa.volume.add_packet(payload);
        Ok((sequence, &mut padded[..payload]))
    }
}

//! Carries tagged frames from a trunk port to peers inside VXLAN and ESP, and back. It does no switching.
//!
//! `seal` and `unseal` decide what happens to a packet; `worker`, `trunk` and `wire` move the bytes, and `lanes`
//! and `intake` say whose turn it is.

mod checksum;
mod coalesce;
pub mod control;
mod counters;
mod esp;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod harness;
mod intake;
mod lanes;
mod replay;
mod roaming;
mod seal;
mod segment;
#[allow(unsafe_code)]
pub mod sys;
mod table;
#[cfg(test)]
mod tests;
mod trunk;
mod unseal;
mod wire;
mod worker;

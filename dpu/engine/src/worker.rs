//! The threads that move packets. Each tag and each SPI belongs to one of them, which keeps packets in order.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, JoinHandle};

use libc::{BPF_A, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_K, BPF_MOD, BPF_RET, SOL_SOCKET};
use socket2::Socket;

use crate::coalesce::{Coalescer, LONGEST_FRAME};
use crate::intake::take_turn;
use crate::seal::{Burst, Sealer};
use crate::sys::{self, Inbox};
use crate::table::Table;
use crate::trunk;
use crate::unseal::unseal;
use crate::wire::{Kind, Wire, FIXED};

/// Rides out a pause of some milliseconds, and keeps one slice's full queue from refusing another's sends.
const SOCKET_BUFFER: i32 = 8 << 20;
/// A full IP packet with the headers around it.
const LONGEST_MESSAGE: usize = LONGEST_FRAME + 128;

pub type Instruction = (u32, u8, u8, u32);

/// Worker `index` of `of`.
#[derive(Clone, Copy)]
pub struct Share {
    index: u32,
    of: u32,
}

impl Share {
    /// Makes a socket hear only this worker's packets. `load` gets the number that they are divided by.
    pub fn filter(self, socket: &Socket, load: &[Instruction]) -> io::Result<()> {
        let choose = [
            (BPF_ALU | BPF_MOD | BPF_K, 0, 0, self.of),
            (BPF_JMP | BPF_JEQ | BPF_K, 0, 1, self.index),
            (BPF_RET | BPF_K, 0, 0, u32::MAX),
            (BPF_RET | BPF_K, 0, 0, 0),
        ];
        sys::attach_program(socket, libc::SO_ATTACH_FILTER, &[load, &choose].concat())
    }

    /// The same for sockets that share a port, which the kernel numbers in the order they were bound.
    pub fn steer_group(self, socket: &Socket, load: &[Instruction]) -> io::Result<()> {
        let choose = [(BPF_ALU | BPF_MOD | BPF_K, 0, 0, self.of), (BPF_RET | BPF_A, 0, 0, 0)];
        sys::attach_program(socket, libc::SO_ATTACH_REUSEPORT_CBPF, &[load, &choose].concat())
    }

    pub fn widen(self, socket: &Socket) -> io::Result<()> {
        for (forced, capped) in [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)] {
            // Root in a user namespace may not pass the system's ceiling.
            sys::set_option(socket, SOL_SOCKET, forced, SOCKET_BUFFER)
                .or_else(|_| sys::set_option(socket, SOL_SOCKET, capped, SOCKET_BUFFER))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Attachment {
    pub trunk: u32,
    pub esp_port: u16,
    pub vxlan_port: u16,
    pub kinds: &'static [Kind],
}

/// Running workers, which stop when this is dropped.
pub struct Workers {
    pub attachment: Attachment,
    threads: Vec<(UnixStream, JoinHandle<()>)>,
}

impl Workers {
    pub fn start(table: &Arc<RwLock<Table>>, attachment: Attachment, count: usize) -> io::Result<Self> {
        let mut workers = Self { attachment, threads: Vec::new() };
        for index in 0..count as u32 {
            let share = Share { index, of: count as u32 };
            let trunk = trunk::open(attachment.trunk, share)?;
            let wires =
                attachment.kinds.iter().filter_map(|&kind| Wire::open(kind, attachment.esp_port, share).transpose());
            let wires = wires.collect::<io::Result<Vec<_>>>()?;
            let (leash, stop) = UnixStream::pair()?;
            let table = Arc::clone(table);
            let thread = thread::Builder::new()
                .name(format!("worker-{index}"))
                .spawn(move || work(&table, attachment.vxlan_port, &trunk, &wires, &stop))?;
            workers.threads.push((leash, thread));
        }
        Ok(workers)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for (leash, thread) in self.threads.drain(..) {
            drop(leash);
            // A panic has already aborted the process.
            let _ = thread.join();
        }
    }
}

fn work(table: &RwLock<Table>, vxlan_port: u16, trunk: &Socket, wires: &[Wire], stop: &UnixStream) {
    sys::prefer_batches();
    let mut inbox = Inbox::new(LONGEST_MESSAGE);
    let mut batch = Coalescer::new();
    let mut sealer = Sealer::new(vxlan_port, |burst: Burst| Wire::send_by(wires, &burst));
    let mut sockets = [None; 2 + FIXED.len()];
    let all = [stop.as_raw_fd(), trunk.as_raw_fd()].into_iter().chain(wires.iter().map(|wire| wire.socket.as_raw_fd()));
    sockets.iter_mut().zip(all).for_each(|(place, socket)| *place = Some(socket));

    while let [false, from_trunk, from_wires @ ..] = sys::readable(sockets) {
        let table = table.read().unwrap_or_else(PoisonError::into_inner);
        if from_trunk {
            take_turn(&mut inbox, trunk, |message, control, _| sealer.add(&table, trunk::tag(control), message));
            sealer.flush(&table);
        }
        for (wire, _) in wires.iter().zip(from_wires).filter(|(_, ready)| *ready) {
            take_turn(&mut inbox, &wire.socket, |message, control, sender| {
                let (packets, outer) = wire.packets(message, control, sender);
                for (tag, frame) in packets.filter_map(|packet| unseal(&table, vxlan_port, packet, &outer)) {
                    while !batch.add(tag, frame) {
                        trunk::send(trunk, &table, &mut batch);
                    }
                }
            });
            trunk::send(trunk, &table, &mut batch);
        }
    }
}

//! The threads that move packets. Each tag and each SPI belongs to one of them, which keeps packets in order.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, PoisonError, RwLock};
use std::thread::{self, JoinHandle};

use libc::{BPF_A, BPF_ALU, BPF_JEQ, BPF_JMP, BPF_K, BPF_MOD, BPF_RET, SOL_SOCKET};
use socket2::Socket;

use crate::coalesce::{Coalescer, LONGEST_FRAME};
use crate::intake::{Debt, Round};
use crate::lanes::{Lanes, MOST_LANES};
use crate::seal::{Burst, Sealer};
use crate::sys::{self, Inbox};
use crate::table::{Settings, Table};
use crate::trunk;
use crate::unseal::unseal;
use crate::wire::{Kind, Wire, FIXED};

/// Rides out a pause of some milliseconds, and keeps one slice's full queue from refusing another's sends.
const SOCKET_BUFFER: i32 = 8 << 20;
/// A full IP packet with the headers around it.
const LONGEST_MESSAGE: usize = LONGEST_FRAME + 128;
/// In bytes. Then the other direction goes on, which may hold the acknowledgements for this one.
const TURN: usize = 256 << 10;
/// For each of many lanes.
const SHORTEST_TURN: usize = 32 << 10;

pub type Instruction = (u32, u8, u8, u32);

/// Worker `index` of `of`.
#[derive(Clone, Copy)]
pub struct Share {
    pub index: u32,
    pub of: u32,
}

impl Share {
    /// Makes a socket hear only some `parts` of this worker's packets, which fall into `count`.
    /// `load` gets the number that they are divided by.
    pub fn filter(self, socket: &Socket, load: &[Instruction], count: u32, parts: &[u32]) -> io::Result<()> {
        let mut program = [load, &[(BPF_ALU | BPF_MOD | BPF_K, 0, 0, self.of * count)]].concat();
        for part in parts {
            program.push((BPF_JMP | BPF_JEQ | BPF_K, 0, 1, self.index + part * self.of));
            program.push((BPF_RET | BPF_K, 0, 0, u32::MAX));
        }
        program.push((BPF_RET | BPF_K, 0, 0, 0));
        sys::attach_program(socket, libc::SO_ATTACH_FILTER, &program)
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

impl Attachment {
    fn carries(&self, settings: &Settings) -> bool {
        self.kinds.iter().any(|(_, encapsulation)| *encapsulation == settings.route.encapsulation)
    }
}

/// Running workers, which stop when this is dropped.
pub struct Workers {
    pub attachment: Attachment,
    /// A byte on the stream tells its worker of a new lane, and closing it stops the worker.
    threads: Vec<(UnixStream, Arc<Lanes>, JoinHandle<()>)>,
}

impl Workers {
    pub fn start(table: &Arc<RwLock<Table>>, attachment: Attachment, count: usize) -> io::Result<Self> {
        let mut workers = Self { attachment, threads: Vec::new() };
        let tags: Vec<_> = {
            let table = table.read().unwrap_or_else(PoisonError::into_inner);
            table
                .tunnels
                .values()
                .filter(|each| attachment.carries(&each.settings))
                .map(|each| each.settings.tag)
                .collect()
        };
        for index in 0..count as u32 {
            let share = Share { index, of: count as u32 };
            let lanes = Arc::new(Lanes::open(attachment.trunk, share, &tags)?);
            let wires =
                attachment.kinds.iter().filter_map(|&kind| Wire::open(kind, attachment.esp_port, share).transpose());
            let wires = wires.collect::<io::Result<Vec<_>>>()?;
            let (leash, collar) = UnixStream::pair()?;
            let (table, own) = (Arc::clone(table), Arc::clone(&lanes));
            let thread = thread::Builder::new()
                .name(format!("worker-{index}"))
                .spawn(move || work(&table, attachment.vxlan_port, &own, &wires, &collar))?;
            workers.threads.push((leash, lanes, thread));
        }
        Ok(workers)
    }

    pub fn admit(&self, settings: &Settings) {
        for (leash, lanes, _) in self.threads.iter().filter(|_| self.attachment.carries(settings)) {
            // Without a lane of its own it shares the first.
            if lanes.admit(settings.tag).unwrap_or(false) {
                let _ = (&*leash).write(&[0]);
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for (leash, _, thread) in self.threads.drain(..) {
            drop(leash);
            // A panic has already aborted the process.
            let _ = thread.join();
        }
    }
}

fn work(table: &RwLock<Table>, vxlan_port: u16, lanes: &Lanes, wires: &[Wire], mut collar: &UnixStream) {
    sys::prefer_batches();
    let mut inbox = Inbox::new(LONGEST_MESSAGE);
    let mut batch = Coalescer::new();
    let mut sealer = Sealer::new(vxlan_port, |burst: Burst| Wire::send_by(wires, &burst));
    let (mut lane_debts, mut wire_debts) = ([Debt::default(); MOST_LANES], [Debt::default(); FIXED.len()]);
    loop {
        let mut sockets = [None; 1 + FIXED.len() + MOST_LANES];
        let all = wires.iter().map(|wire| Some(&wire.socket)).chain(lanes.sockets());
        sockets[0] = Some(collar.as_raw_fd());
        sockets[1..].iter_mut().zip(all).for_each(|(place, socket)| *place = socket.map(Socket::as_raw_fd));
        let [is_called, ready @ ..] = sys::readable(sockets);
        if is_called && !matches!(collar.read(&mut [0]), Ok(1)) {
            return;
        }
        let (from_wires, from_lanes) = ready.split_at(wires.len());
        let (table, mut round) = (table.read().unwrap_or_else(PoisonError::into_inner), Round::default());

        let allowance = (TURN / from_lanes.iter().filter(|ready| **ready).count().max(1)).max(SHORTEST_TURN);
        for ((lane, debt), ready) in lanes.sockets().zip(&mut lane_debts).zip(from_lanes) {
            let Some(lane) = lane.filter(|_| *ready) else { continue };
            round.take_turn(&mut inbox, lane, (allowance, debt), |message, control, _| {
                sealer.add(&table, trunk::tag(control), message);
            });
        }
        sealer.flush(&table);

        // No less than the lanes had together, or sending would starve receiving.
        let allowance = TURN.max(round.spent);
        for ((wire, debt), _) in wires.iter().zip(&mut wire_debts).zip(from_wires).filter(|(_, ready)| **ready) {
            round.take_turn(&mut inbox, &wire.socket, (allowance, debt), |message, control, sender| {
                let (packets, outer) = wire.packets(message, control, sender);
                for (tag, frame) in packets.filter_map(|packet| unseal(&table, vxlan_port, packet, &outer)) {
                    while !batch.add(tag, frame) {
                        trunk::send(&lanes.first, &table, &mut batch);
                    }
                }
            });
            trunk::send(&lanes.first, &table, &mut batch);
        }
    }
}

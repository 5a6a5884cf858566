//! Serves the control socket, which only root may use. Each request and each reply is one line of JSON.
//!
//! The main thread accepts connections, and each connection gets a thread of its own.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use serde_json::{json, Value};
use zeroize::{Zeroize, Zeroizing};

use crate::control::engine::{Engine, Jobs};
use crate::control::handover::{self, InitialState};
use crate::control::requests;
use crate::sys::{poll, unix};
use crate::tunnels::TunnelTable;

/// The server closes a connection that sends a longer line.
const MAX_REQUEST_LEN: usize = 4096;
const ROOT_UID: u32 = 0;
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// How much of the stack `wipe_stack` overwrites, in 64-bit words.
const WIPED_STACK_WORDS: usize = 4096;

/// What to do if an engine is already running at the control socket.
#[derive(Clone, Copy, PartialEq)]
pub enum IfRunning {
    Fail,
    TakeOver,
}

/// Runs the engine with its control socket at `path`. Returns only if the engine cannot start.
pub fn serve(path: &Path, worker_count: usize, if_running: IfRunning) -> io::Result<()> {
    let InitialState { table, jobs, listener, connections } = initial_state(path, if_running)?;
    wipe_stack();
    let engine = Engine::new(table, jobs, worker_count);
    engine.start_workers()?;
    let server = Server { engine, listener, connections: Mutex::default(), handover_lock: RwLock::default() };
    server.run(connections);
    Ok(())
}

/// Asks the engine at the control socket for its process id.
pub fn running_pid(path: &Path) -> io::Result<u64> {
    let mut stream = UnixStream::connect(path)?;
    stream.write_all(b"{\"hello\":{}}\n")?;
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    let reply: Value = serde_json::from_str(&line)?;
    Ok(reply["ok"]["pid"].as_u64().unwrap_or(0))
}

/// Takes over from the running engine, or starts empty if there is none. Never inlined, for the sake of `wipe_stack`.
#[inline(never)]
fn initial_state(path: &Path, if_running: IfRunning) -> io::Result<InitialState> {
    match UnixStream::connect(path) {
        Ok(old_engine) if if_running == IfRunning::TakeOver => handover::take_over(&old_engine),
        Ok(_) => Err(io::Error::other("another engine is running here; stop it first, or use --take-over")),
        Err(_) => {
            let listener = listen(path)?;
            Ok(InitialState { table: TunnelTable::default(), jobs: Jobs::default(), listener, connections: Vec::new() })
        }
    }
}

/// Creates the control socket, in place of any that a dead engine has left behind.
fn listen(path: &Path) -> io::Result<UnixListener> {
    let has_stale_socket = fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket());
    if has_stale_socket {
        fs::remove_file(path)?;
    }
    let directory = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Overwrites the stack below the caller's frame, where moving a key may have left copies of it.
///
/// Call this after a function that has handled keys. That function must not be inlined into the caller.
#[inline(never)]
fn wipe_stack() {
    [0u64; WIPED_STACK_WORDS].zeroize();
}

struct Server {
    engine: Engine,
    listener: UnixListener,
    /// The descriptors of the open connections, which a handover passes on.
    connections: Mutex<BTreeSet<RawFd>>,
    /// A thread holds this for reading while it accepts a connection, and from the first byte of a request until the
    /// reply is sent. A handover holds it for writing. So one engine or the other handles all of a request, and the
    /// controller does not notice the handover.
    handover_lock: RwLock<()>,
}

/// The state of a connection after the server has read from it.
#[derive(PartialEq)]
enum ConnectionState {
    /// Every request that was read has been answered.
    Idle,
    Closed,
    HandoverRequested,
}

impl Server {
    /// Serves the connections that came with a handover, and accepts new ones forever.
    fn run(&self, inherited_connections: Vec<UnixStream>) {
        thread::scope(|scope| {
            for stream in inherited_connections {
                self.spawn_connection_thread(scope, stream);
            }
            loop {
                poll::wait_until_readable(&self.listener);
                let _no_handover = self.handover_lock.read();
                let Ok((stream, _)) = self.listener.accept() else { continue };
                let is_root = unix::peer_credentials(&stream).is_ok_and(|peer| peer.uid == ROOT_UID);
                if is_root {
                    self.spawn_connection_thread(scope, stream);
                }
            }
        })
    }

    fn spawn_connection_thread<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, stream: UnixStream) {
        let descriptor = stream.as_raw_fd();
        self.lock_connections().insert(descriptor);
        // If no thread can be started, only this connection is lost. Forwarding must go on.
        let spawned = thread::Builder::new().spawn_scoped(scope, move || self.serve_connection(stream));
        if spawned.is_err() {
            self.lock_connections().remove(&descriptor);
        }
    }

    /// Answers requests until the client closes the connection or asks for a handover. An I/O error ends only this
    /// connection, so forwarding goes on when the controller dies.
    fn serve_connection(&self, stream: UnixStream) {
        loop {
            poll::wait_until_readable(&stream);
            let no_handover = self.handover_lock.read();
            let state = self.answer_pending_requests(&stream).unwrap_or(ConnectionState::Closed);
            if state == ConnectionState::Idle {
                continue;
            }
            self.lock_connections().remove(&stream.as_raw_fd());
            drop(no_handover);
            if state == ConnectionState::HandoverRequested {
                let error = self.hand_over(&stream);
                eprintln!("pqslice-engine: goes on, since it could not hand over: {error}");
                wipe_stack();
            }
            return;
        }
    }

    /// Reads and answers requests until the buffer holds no part of one. A handover is safe only then, because the
    /// new engine does not get the buffer.
    fn answer_pending_requests(&self, mut stream: &UnixStream) -> io::Result<ConnectionState> {
        // Requests hold keys, and a `BufReader`'s buffer cannot be wiped.
        let mut buffer = Zeroizing::new([0; MAX_REQUEST_LEN]);
        let mut filled = 0;
        loop {
            let count = stream.read(&mut buffer[filled..])?;
            if count == 0 {
                return Ok(ConnectionState::Closed);
            }
            filled += count;

            // The replies to all requests in the buffer go out in one write, so the client wakes only once.
            let mut replies = String::new();
            while let Some(line_len) = buffer[..filled].iter().position(|&byte| byte == b'\n') {
                let line = &buffer[..line_len];
                if line == handover::REQUEST {
                    stream.write_all(replies.as_bytes())?;
                    return Ok(ConnectionState::HandoverRequested);
                }
                let reply = match requests::handle(&self.engine, line) {
                    Ok(result) => json!({"ok": result}),
                    Err(reason) => json!({"error": reason}),
                };
                wipe_stack();
                filled = discard_front(&mut buffer[..filled], line_len + 1);
                replies += &format!("{reply}\n");
            }
            stream.write_all(replies.as_bytes())?;
            if filled == 0 {
                return Ok(ConnectionState::Idle);
            }
        }
    }

    /// Hands over to a new engine and exits. If that fails, resumes forwarding and returns the error.
    /// Never inlined, for the sake of `wipe_stack`.
    #[inline(never)]
    fn hand_over(&self, new_engine: &UnixStream) -> io::Error {
        let Some(_no_requests) = self.lock_out_requests() else {
            return io::Error::other("a request is still under way");
        };
        let connections: Vec<_> = self.lock_connections().iter().copied().collect();
        self.engine.stop_workers();
        let handover_error =
            match handover::hand_over(&self.engine, self.listener.as_raw_fd(), &connections, new_engine) {
                Ok(never) => match never {},
                Err(error) => error,
            };
        // If the workers cannot start now, the controller's next `attach` request starts them.
        match self.engine.start_workers() {
            Ok(()) => handover_error,
            Err(start_error) => start_error,
        }
    }

    /// Takes the handover lock for writing, or gives up after the handover's timeout.
    ///
    /// This polls. A blocked writer would also hold up all new requests, for as long as one client stalls.
    fn lock_out_requests(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        let deadline = Instant::now() + handover::TIMEOUT;
        loop {
            match self.handover_lock.try_write() {
                Ok(guard) => return Some(guard),
                Err(_) if Instant::now() > deadline => return None,
                Err(_) => thread::sleep(LOCK_RETRY_INTERVAL),
            }
        }
    }

    fn lock_connections(&self) -> MutexGuard<'_, BTreeSet<RawFd>> {
        self.connections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Removes the first `count` bytes by moving the rest to the front, and wipes the bytes that this frees at the end.
/// Returns how many bytes remain.
fn discard_front(bytes: &mut [u8], count: usize) -> usize {
    let remaining = bytes.len() - count;
    bytes.copy_within(count.., 0);
    bytes[remaining..].zeroize();
    remaining
}

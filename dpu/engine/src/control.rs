//! The root-only socket: one JSON request a line, one reply a line. docs/engine.md lists them.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread;

use serde::Deserialize;
use serde_json::{json, Value};
use socket2::Socket;
use zeroize::{Zeroize, Zeroizing};

use crate::esp::{Inbound, Key, Outbound, Sa, LAST_SEQUENCE};
use crate::sys;
use crate::table::{Settings, Table, Tunnel};
use crate::wire::{self, Kind, FIXED, ROAMING};
use crate::worker::{Attachment, Workers};

const PROTOCOL: u32 = 1;
const LONGEST_REQUEST: usize = 4096;
/// RFC 4303 reserves the ones below.
const FIRST_SPI: u32 = 256;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Request<'a> {
    Hello {},
    Attach { trunk: String, esp_port: u16, vxlan_port: u16 },
    AttachRoaming { trunk: String, esp_port: u16, vxlan_port: u16 },
    DetachRoaming {},
    SetTunnel(Settings),
    AddInbound(#[serde(borrow)] NewSa<'a>),
    SetOutbound(#[serde(borrow)] NewSa<'a>),
    RemoveInbound { spi: u32 },
    RemoveTunnel { tag: u16 },
    Hold { esp_port: u16 },
    Reset {},
    Dump {},
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewSa<'a> {
    tag: u16,
    spi: u32,
    /// Borrowed, so that the only copy is in the request buffer, which is wiped.
    key: &'a str,
    epoch: u64,
    /// The last sequence number that was used.
    #[serde(default)]
    sequence: u64,
}

impl NewSa<'_> {
    fn build(&self) -> Result<Sa, String> {
        if self.spi < FIRST_SPI || self.sequence >= LAST_SEQUENCE {
            return Err("an SPI is at least 256, and a sequence number below 2^63".into());
        }
        Ok(Sa::new(self.spi, self.epoch, Key::from_hex(self.key).ok_or("a key is 72 hex digits")?))
    }
}

enum Job {
    Idle,
    Forwarding(Workers),
    /// For the kernel backend, which needs these sockets to outlive the controller.
    Holding {
        port: u16,
        _sockets: Vec<Socket>,
    },
}

struct Engine {
    table: Arc<RwLock<Table>>,
    job: Mutex<Job>,
    /// Apart, so that it can go with either job, and start and stop without a pause in that.
    roaming: Mutex<Job>,
    worker_count: usize,
}

impl Engine {
    #[inline(never)]
    fn answer(&self, line: &[u8]) -> Result<Value, String> {
        // serde's own message may quote the request, and with it a key.
        let request = serde_json::from_slice(line)
            .map_err(|error| format!("not a request of protocol {PROTOCOL}, at column {}", error.column()))?;
        let table = || self.table.write().unwrap_or_else(PoisonError::into_inner);
        match request {
            Request::Hello {} => {
                let version = env!("CARGO_PKG_VERSION");
                // An upgrade unlinks the file that we run from, and the kernel then adds to its name.
                let replaced = std::env::current_exe().is_ok_and(|path| path.to_string_lossy().ends_with(" (deleted)"));
                let workers = self.worker_count;
                return Ok(json!({"protocol": PROTOCOL, "version": version, "replaced": replaced, "workers": workers}));
            }
            Request::Dump {} => return Ok(dump(&self.table.read().unwrap_or_else(PoisonError::into_inner))),
            Request::Attach { trunk, esp_port, vxlan_port } => {
                self.attach(&self.job, FIXED, &trunk, esp_port, vxlan_port)?
            }
            Request::AttachRoaming { trunk, esp_port, vxlan_port } => {
                self.attach(&self.roaming, ROAMING, &trunk, esp_port, vxlan_port)?
            }
            Request::DetachRoaming {} => *self.roaming.lock().unwrap_or_else(PoisonError::into_inner) = Job::Idle,
            Request::SetTunnel(settings) => {
                table().set_tunnel(settings)?;
                for job in [&self.job, &self.roaming] {
                    if let Job::Forwarding(workers) = &*job.lock().unwrap_or_else(PoisonError::into_inner) {
                        workers.admit(&settings);
                    }
                }
            }
            Request::AddInbound(new) => table().add_inbound(new.tag, Inbound::new(new.build()?, new.sequence))?,
            Request::SetOutbound(new) => table().set_outbound(new.tag, Outbound::new(new.build()?, new.sequence))?,
            Request::RemoveInbound { spi } => table().remove_inbound(spi),
            Request::RemoveTunnel { tag } => table().remove_tunnel(tag),
            Request::Hold { esp_port } => {
                self.hold(esp_port).map_err(|error| format!("cannot hold UDP port {esp_port}: {error}"))?
            }
            Request::Reset {} => {
                for job in [&self.job, &self.roaming] {
                    *job.lock().unwrap_or_else(PoisonError::into_inner) = Job::Idle;
                }
                *table() = Table::default();
            }
        }
        Ok(json!({}))
    }

    /// Changes nothing unless the ports have changed or the trunk was made anew.
    fn attach(
        &self,
        job: &Mutex<Job>,
        kinds: &'static [Kind],
        trunk: &str,
        esp_port: u16,
        vxlan_port: u16,
    ) -> Result<(), String> {
        let failed = |error| format!("cannot attach to {trunk} and UDP port {esp_port}: {error}");
        let attachment =
            Attachment { trunk: sys::interface_index(trunk).map_err(failed)?, esp_port, vxlan_port, kinds };
        let mut job = job.lock().unwrap_or_else(PoisonError::into_inner);
        if !matches!(&*job, Job::Forwarding(workers) if workers.attachment == attachment) {
            *job = Job::Idle;
            *job = Job::Forwarding(Workers::start(&self.table, attachment, self.worker_count).map_err(failed)?);
        }
        Ok(())
    }

    fn hold(&self, esp_port: u16) -> io::Result<()> {
        let mut job = self.job.lock().unwrap_or_else(PoisonError::into_inner);
        if !matches!(*job, Job::Holding { port, .. } if port == esp_port) {
            *job = Job::Idle;
            *job = Job::Holding { port: esp_port, _sockets: wire::give_port_to_kernel(esp_port)? };
        }
        Ok(())
    }

    fn converse(&self, mut stream: UnixStream) -> io::Result<()> {
        if !sys::peer_is_root(&stream)? {
            return Ok(());
        }
        // Not a BufReader, whose buffer cannot be wiped.
        let (mut buffer, mut filled) = (Zeroizing::new([0; LONGEST_REQUEST]), 0);
        loop {
            while let Some(end) = buffer[..filled].iter().position(|&byte| byte == b'\n') {
                let reply = match self.answer(&buffer[..end]) {
                    Ok(result) => json!({"ok": result}),
                    Err(reason) => json!({"error": reason}),
                };
                wipe_stack();
                buffer.copy_within(end + 1..filled, 0);
                buffer[filled - end - 1..filled].zeroize();
                filled -= end + 1;
                stream.write_all(format!("{reply}\n").as_bytes())?;
            }
            match stream.read(&mut buffer[filled..])? {
                0 => return Ok(()),
                more => filled += more,
            }
        }
    }
}

/// Overwrites the copies of a key that moving it left below the caller's frame.
#[inline(never)]
fn wipe_stack() {
    [0u64; 4096].zeroize();
}

fn dump(table: &Table) -> Value {
    let sa = |sa: &Sa| {
        json!({
            "spi": sa.spi, "epoch": sa.epoch, "age": sa.installed.elapsed().as_secs_f64(),
            "packets": sa.volume.packets, "bytes": sa.volume.bytes, "drops": sa.drops.by_cause(),
        })
    };
    let tunnel = |tunnel: &Tunnel| {
        json!({
            "settings": tunnel.settings, "sent": tunnel.sent, "received": tunnel.received,
            "drops": tunnel.drops.by_cause(), "heard_from": tunnel.whereabouts.get().map(|ends| ends.remote),
            "outbound": tunnel.outbound.as_ref().map(|outbound| sa(&outbound.sa)),
            "inbound": tunnel.inbound.iter().map(|inbound| sa(&inbound.sa)).collect::<Value>(),
        })
    };
    json!({"drops": table.drops.by_cause(), "tunnels": table.tunnels.values().map(tunnel).collect::<Value>()})
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    if UnixStream::connect(path).is_ok() {
        return Err(io::Error::other("another engine is running here; stop it first"));
    }
    if fs::symlink_metadata(path).is_ok_and(|left_over| left_over.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Returns only if the socket cannot be made.
pub fn serve(path: &Path, worker_count: usize) -> io::Result<()> {
    let listener = listen(path)?;
    let engine =
        Engine { table: Arc::default(), job: Mutex::new(Job::Idle), roaming: Mutex::new(Job::Idle), worker_count };
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            // A controller that goes away, or one that we have no thread for, must not stop the forwarding.
            let _ = thread::Builder::new().spawn_scoped(scope, || engine.converse(stream));
        }
    });
    Ok(())
}

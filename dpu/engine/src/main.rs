use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, thread};

use pqslice_engine::{control, sys};

const USAGE: &str = "usage: pqslice-engine [--socket PATH] [--workers N]";

struct Options {
    socket: PathBuf,
    workers: usize,
}

fn options() -> Option<Options> {
    let run_dir = env::var_os("PQSLICE_RUN_DIR").map_or(PathBuf::from("/run/pqslice"), PathBuf::from);
    let mut options = Options {
        socket: run_dir.join("engine.sock"),
        // A core is left for OVS. With more workers than free cores, the scheduler decides which slice is served.
        workers: thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1)),
    };
    let mut arguments = env::args_os().skip(1);
    while let Some(flag) = arguments.next() {
        match flag.to_str()? {
            "--socket" => options.socket = arguments.next()?.into(),
            "--workers" => options.workers = arguments.next()?.to_str()?.parse::<NonZeroUsize>().ok()?.get(),
            _ => return None,
        }
    }
    Some(options)
}

fn main() -> ExitCode {
    let Some(options) = options() else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    if let Err(error) = sys::forbid_core_dumps().and_then(|()| control::serve(&options.socket, options.workers)) {
        eprintln!("pqslice-engine: {}: {error}", options.socket.display());
    }
    ExitCode::FAILURE
}

//! A module's compiled code, from a cache or a confined compiler.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, PidfdFlags};
use wasmlsm_guest::compiler::{self, LARGEST_MODULE};

/// What this program is called when it is the compiler.
pub const COMPILER: &str = "wasmlsm-compiler";
/// A shorter compile shows nothing.
const QUIET_MILLIS: u128 = 500;

pub fn open(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    compiler::check_size(file.metadata()?.len())?;
    Ok(file)
}

pub fn read(file: File) -> Result<Vec<u8>> {
    let mut module = Vec::new();
    file.take(LARGEST_MODULE + 1).read_to_end(&mut module)?;
    compiler::check_size(module.len() as u64).map(|()| module)
}

/// A shell's number for it.
pub fn status(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// On a terminal, it shows how far it has come.
pub fn compile(module: &[u8]) -> Result<Vec<u8>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let child =
        compiler::command(threads).arg0(COMPILER).spawn().context("cannot start the compiler")?;
    let handle = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let bar = ProgressBar::hidden()
        .with_style(ProgressStyle::with_template("Compiling {wide_bar} {pos:>3}%")?);
    bar.set_length(100);
    let step = || {
        if bar.is_hidden() && bar.elapsed().as_millis() > QUIET_MILLIS {
            bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        bar.inc(1);
    };
    let code =
        compiler::drive((child, handle), module, step, |child| child.wait().map_or(1, status));
    bar.finish_and_clear();
    code
}

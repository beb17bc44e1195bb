//! Reads a Wasm module and compiles it in a confined child process.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::process::{Pid, PidfdFlags};
use wasmlsm_engine::MemoryLayout;
use wasmlsm_guest::compiler::{self, Job, MAX_MODULE_SIZE};

/// The `argv[0]` with which this program starts a copy of itself as the compiler.
pub const COMPILER_ARG0: &str = "wasmlsm-compiler";
/// How long a compile must take before the progress bar appears.
const PROGRESS_DELAY_MILLIS: u128 = 500;

/// Opens a module, and fails if the file is too large to compile.
pub fn open_module(path: &Path) -> Result<File> {
    let file = File::open(path)?;
    compiler::check_size(file.metadata()?.len())?;
    Ok(file)
}

/// Reads a module. The size is checked again, because a pipe's size is not known in advance.
pub fn read_module(file: impl Read) -> Result<Vec<u8>> {
    let mut module = Vec::new();
    file.take(MAX_MODULE_SIZE + 1).read_to_end(&mut module)?;
    compiler::check_size(module.len() as u64).map(|()| module)
}

/// Returns the exit code that a shell would report: the exit status, or 128 plus the signal.
pub fn exit_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// Compiles `module` for a process that has no limit on its address space.
pub fn compile(module: &[u8]) -> Result<Vec<u8>> {
    run_compiler(module, Job::Compile(MemoryLayout::default()))
}

/// Has a child process do `job` with `module`, and shows a progress bar if stderr is a terminal.
pub fn run_compiler(module: &[u8], job: Job) -> Result<Vec<u8>> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let child = compiler::command_for(job, threads)
        .arg0(COMPILER_ARG0)
        .spawn()
        .context("cannot start the compiler")?;
    let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let bar = ProgressBar::hidden()
        .with_style(ProgressStyle::with_template("Compiling {wide_bar} {pos:>3}%")?);
    bar.set_length(100);
    let on_progress = || {
        if bar.is_hidden() && bar.elapsed().as_millis() > PROGRESS_DELAY_MILLIS {
            bar.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        bar.inc(1);
    };
    let code = compiler::run((child, pidfd), module, on_progress, |child| {
        child.wait().map_or(1, exit_code)
    });
    bar.finish_and_clear();
    code
}

//! The compiler's process. A module is hostile input, so it reads one only once it has nothing else.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal};
use wasmlsm_engine::Code;
use wasmlsm_policy::printable;

use super::budget::Budget;
use crate::reaper::{self, Exits};

/// The shim's action that is [`main`].
pub const ACTION: &str = "compile";
const LARGEST_CODE: u64 = 4 << 30;
const TIMEOUT: Duration = Duration::from_secs(600);
const LONGEST_ERROR: u64 = 2000;

/// Compiles stdin to stdout.
pub fn main() -> Result<()> {
    rustix::thread::set_name(c"wasmlsm-compile")?;
    wasmlsm_confine::compiler::restrict()?;
    // After the change of user, which would clear it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut module = Vec::new();
    io::stdin().read_to_end(&mut module)?;
    let mut stdout = io::stdout();
    stdout.write_all(&Code::compile(&module)?.serialize()?)?;
    Ok(stdout.flush()?)
}

/// The code for `module`, from a process that runs [`main`] within `budget`.
pub fn confined(module: &[u8], budget: &Budget) -> Result<Vec<u8>> {
    let slot = budget.take_slot()?;
    let exits = Exits::from_now()?;
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(usize::try_from(budget.0.millicpus.div_ceil(1000))?);
    let (mut child, handle) = reaper::spawn(
        Command::new("/proc/self/exe")
            .arg0(crate::NAME)
            .arg(ACTION)
            .env_clear()
            .env("RAYON_NUM_THREADS", threads.to_string())
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped()),
    )
    .context("cannot start the compiler")?;
    let pid = Pid::from_child(&child);
    // It has inherited the shim's standing, and should be the first to go.
    let _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), "1000");
    if let Err(error) = slot.cgroup.enclose(pid, &budget.resources()?) {
        log::warn!("the compiler has no cgroup, so only its memory is limited: {error:#}");
        let limit = Rlimit { current: Some(budget.0.memory), maximum: Some(budget.0.memory) };
        rustix::process::prlimit(Some(pid), Resource::Data, limit)?;
    }

    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("the compiler has no pipes")?;
    let (mut code, mut error) = (Vec::new(), Vec::new());
    let (working, done) = mpsc::channel::<()>();
    let (status, timed_out) = std::thread::scope(|scope| {
        let timer = scope.spawn(move || {
            let timed_out = done.recv_timeout(TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout);
            timed_out && rustix::process::pidfd_send_signal(&handle, Signal::KILL).is_ok()
        });
        // Whatever goes wrong with these, the exit status tells.
        scope.spawn(move || stdin.write_all(module));
        scope.spawn(|| {
            let mut stderr = stderr.take(LONGEST_ERROR);
            stderr
                .read_to_end(&mut error)
                .and_then(|_| io::copy(&mut stderr.into_inner(), &mut io::sink()))
        });
        let whole = stdout
            .take(LARGEST_CODE)
            .read_to_end(&mut code)
            .is_ok_and(|length| (length as u64) < LARGEST_CODE);
        let status = exits.wait(pid);
        drop(working);
        (if status == 0 && !whole { 1 } else { status }, timer.join().unwrap_or(false))
    });

    ensure!(!timed_out, "compiling it took over {} seconds; make it smaller", TIMEOUT.as_secs());
    let error = printable(String::from_utf8_lossy(&error).trim());
    match status {
        0 => Ok(code),
        1 => bail!("{error}"),
        status if status == 128 + libc::SIGKILL || error.contains("memory allocation") => bail!(
            "the compiler was killed, most likely for needing over {} MiB; raise `memory` under `[compile]` in the node's configuration",
            budget.0.memory >> 20
        ),
        status => bail!("the compiler failed with status {status}: {error}"),
    }
}

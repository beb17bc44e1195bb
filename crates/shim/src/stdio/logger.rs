//! A `binary://` or `binary-v2://` log: a program of the client's that reads a task's output.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use command_fds::{CommandFdExt, FdMapping};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;
use url::Url;

const SECONDS_TO_START: i64 = 30;
/// How long it has to end, after the end of its input and then after each signal.
const SECONDS_TO_STOP: [(i64, Signal); 2] = [(1, Signal::TERM), (12, Signal::KILL)];

pub struct Logger(OwnedFd);

impl Logger {
    /// Starts it as containerd's own shims do, and returns the pipes for stdout and stderr.
    pub fn start(
        program: &Path,
        url: &Url,
        namespace: &str,
        id: &str,
    ) -> Result<(Self, [File; 2])> {
        let [stdout, stderr, ready] = [io::pipe()?, io::pipe()?, io::pipe()?];
        let ends: [OwnedFd; 3] = [stdout.0.into(), stderr.0.into(), ready.1.into()];
        let mappings = ends
            .into_iter()
            .zip(3..)
            .map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
        let arguments =
            url.query_pairs().flat_map(|(key, value)| [key, value]).filter(|word| !word.is_empty());
        let (_, handle) = crate::reaper::spawn(
            close_inherited(&mut Command::new(program))
                .args(arguments.map(String::from))
                .env_clear()
                .envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)])
                .stdin(Stdio::null())
                .fd_mappings(mappings.collect())?,
        )?;
        let logger = Self(handle);
        await_ready(ready.0, url).inspect_err(|_| logger.stop())?;
        Ok((logger, [OwnedFd::from(stdout.1).into(), OwnedFd::from(stderr.1).into()]))
    }

    pub fn stop(&self) {
        for (seconds, signal) in SECONDS_TO_STOP {
            if is_ready(&self.0, seconds) {
                return;
            }
            let _ = rustix::process::pidfd_send_signal(&self.0, signal);
        }
    }
}

/// A logger is ready once it writes to `pipe`. Under `binary://` it may also just close it, which
/// cannot be told from a crash.
fn await_ready(mut pipe: PipeReader, url: &Url) -> Result<()> {
    ensure!(
        is_ready(&pipe, SECONDS_TO_START),
        "it did not get ready in {SECONDS_TO_START} seconds"
    );
    ensure!(
        url.scheme() == "binary" || pipe.read(&mut [0])? == 1,
        "it ended or closed descriptor 5 without writing the byte that says it is ready; if it \
         never writes one, use `binary://`"
    );
    Ok(())
}

/// Has `command` inherit only what is mapped for it afterwards. The descriptors that the shim has
/// received from its workers lack close-on-exec, and among them are other tasks' rulesets and the
/// socket over which a worker takes jobs as root.
fn close_inherited(command: &mut Command) -> &mut Command {
    // SAFETY: it makes one system call and allocates nothing, so it is safe after `fork`.
    unsafe { command.pre_exec(wasmlsm_guest::descriptors::mark_close_on_exec) }
}

fn is_ready(descriptor: &impl AsFd, seconds: i64) -> bool {
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let mut one = [PollFd::new(descriptor, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut one, Some(&timeout))) == Ok(1)
}

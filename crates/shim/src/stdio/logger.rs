//! Runs a logging binary. A client names one with a `binary://` or `binary-v2://` URI, and it reads
//! the task's output.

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

const START_TIMEOUT_SECONDS: i64 = 30;
/// How many seconds the binary has to exit before each signal is sent. The first period starts when
/// its input ends.
const STOP_TIMEOUTS: [(i64, Signal); 2] = [(1, Signal::TERM), (12, Signal::KILL)];

/// A running logging binary, identified by its pidfd.
pub struct Logger(OwnedFd);

impl Logger {
    /// Starts the binary as containerd's own shims do, and returns the pipes for stdout and stderr.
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
        let (_, pidfd) = crate::sys::reaper::spawn(
            close_inherited(&mut Command::new(program))
                .args(arguments.map(String::from))
                .env_clear()
                .envs([("CONTAINER_ID", id), ("CONTAINER_NAMESPACE", namespace)])
                .stdin(Stdio::null())
                .fd_mappings(mappings.collect())?,
        )?;
        let logger = Self(pidfd);
        await_ready(ready.0, url).inspect_err(|_| logger.stop())?;
        Ok((logger, [OwnedFd::from(stdout.1).into(), OwnedFd::from(stderr.1).into()]))
    }

    pub fn stop(&self) {
        for (seconds, signal) in STOP_TIMEOUTS {
            if poll_readable(&self.0, seconds) {
                return;
            }
            let _ = rustix::process::pidfd_send_signal(&self.0, signal);
        }
    }
}

/// Waits until the binary writes to `pipe`, which means that it is ready. Under `binary://` it may
/// also just close the pipe, which is indistinguishable from a crash.
fn await_ready(mut pipe: PipeReader, url: &Url) -> Result<()> {
    ensure!(
        poll_readable(&pipe, START_TIMEOUT_SECONDS),
        "it did not get ready in {START_TIMEOUT_SECONDS} seconds"
    );
    ensure!(
        url.scheme() == "binary" || pipe.read(&mut [0])? == 1,
        "it ended or closed descriptor 5 without writing the byte that says it is ready; if it \
         never writes one, use `binary://`"
    );
    Ok(())
}

/// Makes `command` inherit only the descriptors that are mapped for it afterwards.
///
/// The descriptors that the server has received from its workers lack close-on-exec. They include
/// other tasks' rulesets, and the socket on which a worker accepts jobs as root.
fn close_inherited(command: &mut Command) -> &mut Command {
    // SAFETY: the function makes one system call and does not allocate, so it is safe after `fork`.
    unsafe { command.pre_exec(wasmlsm_guest::descriptors::mark_close_on_exec) }
}

fn poll_readable(descriptor: &impl AsFd, seconds: i64) -> bool {
    let timeout = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let mut poll_fds = [PollFd::new(descriptor, PollFlags::IN)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut poll_fds, Some(&timeout))) == Ok(1)
}

//! The server's handle to a process that has been forked into a container and is being set up.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::protocol::ServerEnd;

/// A process that has sent its first message. It is killed if this value is dropped, so a Create or
/// an exec that fails at any step leaves no process behind.
pub struct PendingProcess {
    pub pid: Pid,
    pub pid_in_container: i32,
    pub channel: ServerEnd,
    /// The master side of the process's terminal, if it has one.
    pub terminal: Option<OwnedFd>,
    pub pidfd: KillOnDrop,
}

/// A pidfd whose process is killed when it is dropped.
pub struct KillOnDrop(pub OwnedFd);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = rustix::process::pidfd_send_signal(&self.0, Signal::KILL);
    }
}

impl PendingProcess {
    /// Runs `launch`, which forks a process, and calls `set_up` on that process.
    ///
    /// `launch` runs on another thread, because libcontainer does not return until init has confined
    /// itself, which needs `set_up`. If the process never sends its first message, `abort` is called
    /// and must make `launch` return.
    pub fn launch<T>(
        channel: ServerEnd,
        launch: impl FnOnce() -> Result<()> + Send,
        abort: impl FnOnce(),
        set_up: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<(Self, T)> {
        std::thread::scope(|scope| {
            let launcher = std::thread::Builder::new().spawn_scoped(scope, launch)?;
            let outcome = match Self::wait_for_hello(channel).inspect_err(|_| abort()) {
                // If `set_up` fails, the process is killed here, which ends the launch.
                Ok(Some(process)) => set_up(&process).map(|output| Some((process, output))),
                no_process => no_process.map(|_| None),
            };
            let launched = launcher.join().unwrap_or_else(|_| Err(anyhow!("the launch panicked")));
            // An error of ours is reported first, because it has caused any error of the launch.
            let outcome = outcome?;
            launched?;
            outcome.context(ServerEnd::PROCESS_DIED)
        })
    }

    fn wait_for_hello(channel: ServerEnd) -> Result<Option<Self>> {
        let Some((pid, hello)) = channel.wait_for_hello()? else { return Ok(None) };
        // The process is waiting for our reply, so its pid has not been reused.
        let pidfd = KillOnDrop(rustix::process::pidfd_open(pid, PidfdFlags::empty())?);
        let terminal = hello.terminal.map(|terminal| terminal.0);
        Ok(Some(Self { pid, pid_in_container: hello.pid_in_container, channel, terminal, pidfd }))
    }

    pub fn clone_pidfd(&self) -> Result<OwnedFd> {
        Ok(self.pidfd.0.try_clone()?)
    }

    /// The process's soft `RLIMIT_AS`, which may come from its spec, from init's or from the shim.
    /// Unlike `prlimit`, `/proc` shows it for another user's process without a capability.
    pub fn address_space_limit(&self) -> Result<Option<u64>> {
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", self.pid))?;
        let values = limits.lines().find_map(|line| line.strip_prefix("Max address space"));
        Ok(values.and_then(|values| values.split_whitespace().next()?.parse().ok()))
    }

    pub fn thread_count(&self) -> Result<usize> {
        Ok(std::fs::read_dir(format!("/proc/{}/task", self.pid))?.count())
    }
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;
    use crate::protocol::ProcessEnd;

    fn error_of(launch: impl FnOnce(ProcessEnd) -> Result<()> + Send) -> (String, bool) {
        let (channel, process_end) = ServerEnd::pair().unwrap();
        let mut is_aborted = false;
        let outcome = PendingProcess::launch(
            channel,
            || launch(process_end.into()),
            || is_aborted = true,
            |_| -> Result<()> { panic!("there is no process to set up") },
        );
        (outcome.err().unwrap().to_string(), is_aborted)
    }

    #[test]
    fn a_launch_that_fails_before_the_fork_reports_its_own_error() {
        assert_eq!(error_of(|_| bail!("cannot build")), ("cannot build".into(), false));
    }

    #[test]
    fn the_reason_that_a_process_sends_wins_over_the_error_of_its_launch() {
        let launch = |process: ProcessEnd| {
            process.send_failure(&anyhow!("there is no command"));
            bail!("cannot build")
        };
        assert_eq!(error_of(launch), ("there is no command".into(), true));
    }

    #[test]
    fn a_process_that_dies_silently_is_an_error() {
        assert_eq!(error_of(|_| Ok(())).0, ServerEnd::PROCESS_DIED);
    }
}

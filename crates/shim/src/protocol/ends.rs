//! The two ends of the socket. Each has one method for each step, and refuses any other message.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::Pid;

use super::channel::{self, Received};
use super::fd::PassedFd;
use super::messages::{Hello, ProcessMessage, SandboxConfig, ServerMessage};

/// How long the server waits for each step of a new process. A limit is needed because an image can
/// make init block, and a task's processes can stop a process that joins them.
const STEP_TIMEOUT: Duration = Duration::from_secs(240);
const OUT_OF_ORDER: &str = "the shim and the task's process disagree about the next step";

/// The server's end of the socket.
pub struct ServerEnd(UnixStream);

impl ServerEnd {
    /// The error for a process that has closed its end before it was confined.
    pub const PROCESS_DIED: &str = "the task's process died while it was being set up; if it has a \
                                    memory or pids limit, raise that";

    /// Creates a socket pair. The descriptor becomes the [`ProcessEnd`].
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (server, process) = UnixStream::pair().context("cannot make a socket pair")?;
        rustix::net::sockopt::set_socket_passcred(&server, true)?;
        server.set_read_timeout(Some(STEP_TIMEOUT))?;
        server.set_write_timeout(Some(STEP_TIMEOUT))?;
        Ok((Self(server), process.into()))
    }

    /// Returns the first message and the pid of its sender, or `None` if no process ever sends one.
    pub fn wait_for_hello(&self) -> Result<Option<(Pid, Hello)>> {
        match self.receive()? {
            None => Ok(None),
            Some(Received { message: ProcessMessage::Hello(hello), sender }) => {
                Ok(Some((sender.context("the kernel did not name the task's process")?, hello)))
            }
            Some(_) => bail!(OUT_OF_ORDER),
        }
    }

    /// Sends the process its sandbox, and waits until it has confined itself. Returns its seccomp
    /// listener, if it has one.
    pub fn configure(&self, config: SandboxConfig) -> Result<Option<OwnedFd>> {
        channel::send(&self.0, &ServerMessage::Configure(Box::new(config)))?;
        self.wait_until_confined()
    }

    fn wait_until_confined(&self) -> Result<Option<OwnedFd>> {
        match self.receive()?.context(Self::PROCESS_DIED)?.message {
            ProcessMessage::Confined(listener) => Ok(listener.map(|listener| listener.0)),
            _ => bail!(OUT_OF_ORDER),
        }
    }

    /// Tells an exec'd process to run its workload.
    pub fn send_start(&self) -> Result<()> {
        channel::send(&self.0, &ServerMessage::Start)
    }

    /// Waits until the process closes its end, which it does as the workload starts.
    pub fn wait_until_running(self) -> Result<()> {
        match self.receive()? {
            None => Ok(()),
            Some(_) => bail!(OUT_OF_ORDER),
        }
    }

    /// Returns the next message, and turns `Failed` into an error.
    fn receive(&self) -> Result<Option<Received<ProcessMessage>>> {
        match channel::receive(&self.0)? {
            Some(Received { message: ProcessMessage::Failed(reason), .. }) => bail!(reason),
            received => Ok(received),
        }
    }
}

/// The new process's end of the socket.
pub struct ProcessEnd(UnixStream);

impl From<OwnedFd> for ProcessEnd {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl ProcessEnd {
    /// Sends `hello`, and waits for the sandbox that the server prepares in response.
    pub fn request_config(&self, hello: Hello) -> Result<SandboxConfig> {
        channel::send(&self.0, &ProcessMessage::Hello(hello))?;
        match self.receive()? {
            ServerMessage::Configure(config) => Ok(*config),
            ServerMessage::Start => bail!(OUT_OF_ORDER),
        }
    }

    /// Passes `listener` to the server, and closes it here.
    pub fn send_confined(&self, listener: Option<OwnedFd>) -> Result<()> {
        channel::send(&self.0, &ProcessMessage::Confined(listener.map(PassedFd)))
    }

    /// Tells the server why this process is about to exit. If the server is gone, nobody needs to know.
    pub fn send_failure(&self, error: &anyhow::Error) {
        let _ = channel::send(&self.0, &ProcessMessage::Failed(format!("{error:#}")));
    }

    pub fn wait_for_start(&self) -> Result<()> {
        match self.receive()? {
            ServerMessage::Start => Ok(()),
            ServerMessage::Configure(_) => bail!(OUT_OF_ORDER),
        }
    }

    fn receive(&self) -> Result<ServerMessage> {
        let received = channel::receive(&self.0)?;
        Ok(received.context("the shim has cancelled the start of this process")?.message)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn pair() -> (ServerEnd, ProcessEnd) {
        let (server, process) = ServerEnd::pair().unwrap();
        (server, process.into())
    }

    fn hello() -> Hello {
        Hello { pid_in_container: 1, terminal: None }
    }

    #[test]
    fn the_server_learns_the_pid_from_the_kernel_and_not_from_the_message() {
        let (server, process) = pair();
        channel::send(&process.0, &ProcessMessage::Hello(hello())).unwrap();
        let (pid, hello) = server.wait_for_hello().unwrap().unwrap();
        assert_eq!((pid, hello.pid_in_container), (rustix::process::getpid(), 1));
    }

    #[test]
    fn only_the_confined_message_counts_as_confinement() {
        let outcome_of = |act: fn(&ProcessEnd)| {
            let (server, process) = pair();
            act(&process);
            drop(process);
            server.wait_until_confined().map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(outcome_of(|process| process.send_confined(None).unwrap()), Ok(()));
        assert_eq!(outcome_of(|_| ()), Err(ServerEnd::PROCESS_DIED.into()));
        assert_eq!(outcome_of(|process| process.send_failure(&anyhow!("no"))), Err("no".into()));
        let greet = |process: &ProcessEnd| {
            channel::send(&process.0, &ProcessMessage::Hello(hello())).unwrap();
        };
        assert_eq!(outcome_of(greet), Err(OUT_OF_ORDER.into()));
    }

    #[test]
    fn a_process_cannot_be_started_before_it_has_its_sandbox() {
        let (server, process) = pair();
        server.send_start().unwrap();
        assert_eq!(process.request_config(hello()).err().unwrap().to_string(), OUT_OF_ORDER);
    }

    #[test]
    fn a_process_starts_on_the_message_and_not_when_the_server_goes_away() {
        let (server, process) = pair();
        server.send_start().unwrap();
        drop(server);
        assert!(process.wait_for_start().is_ok());
        assert!(process.wait_for_start().is_err());
    }

    #[test]
    fn a_workload_that_cannot_start_fails_the_start_with_its_reason() {
        let (server, process) = pair();
        process.send_failure(&anyhow!("cannot execute /app"));
        assert_eq!(server.wait_until_running().unwrap_err().to_string(), "cannot execute /app");
        let (server, process) = pair();
        drop(process);
        assert!(server.wait_until_running().is_ok());
    }
}

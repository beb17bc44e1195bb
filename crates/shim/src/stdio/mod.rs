//! A process's stdin, stdout and stderr.
//!
//! The process gets pipes or a terminal, never a file of the node. Threads copy to and from those.

mod logger;
mod sinks;

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use logger::Logger;
use rustix::event::{PollFd, PollFlags};
use rustix::termios::Winsize;

use crate::process::lock;

/// How long Delete waits for a client to take the last of the output.
const DRAIN: Duration = Duration::from_secs(10);

/// Where containerd wants the streams: FIFOs, or the URIs of logs. Empty for nowhere.
#[derive(Debug, Clone)]
pub struct Addresses {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

#[derive(Default)]
pub struct Streams(Mutex<State>);

#[derive(Default)]
struct State {
    /// Each of the three, as the client's side and our end of the process's pipe, until copying starts.
    pending: [Option<(File, File)>; 3],
    /// While we hold this writer, a client that detaches does not end stdin.
    stdin_holder: Option<File>,
    stdin_closed: bool,
    terminal: Option<File>,
    /// Disconnects when the last of the output has been copied.
    copied: Option<mpsc::Receiver<()>>,
    logger: Option<Logger>,
}

impl Streams {
    /// Opens `addresses`, and returns the ends for the process, which `owner` may open again.
    pub fn open(
        &self,
        addresses: &Addresses,
        namespace: &str,
        id: &str,
        owner: u32,
    ) -> Result<[OwnedFd; 3]> {
        let (stdout, stderr, logger) = sinks::open(addresses, namespace, id)?;
        let mut state = lock(&self.0);
        state.logger = logger;
        let mut stdin = None;
        if !addresses.stdin.is_empty() {
            let open = |options: &mut OpenOptions| {
                options.custom_flags(libc::O_NONBLOCK).open(&addresses.stdin)
            };
            let failed = || format!("cannot open stdin at {}", addresses.stdin);
            stdin = Some(open(File::options().read(true)).with_context(failed)?);
            let holder = open(File::options().write(true)).with_context(failed)?;
            state.stdin_holder = Some(holder).filter(|_| !state.stdin_closed);
        }

        let mut pipe_for = |index: usize, client: Option<File>| -> Result<OwnedFd> {
            let nowhere = || File::options().read(true).write(true).open("/dev/null");
            let client = client.map_or_else(nowhere, Ok)?;
            let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
            std::os::unix::fs::fchown(&reader, Some(owner), None)?;
            let (ours, theirs) = if index == 0 { (writer, reader) } else { (reader, writer) };
            state.pending[index] = Some((client, ours.into()));
            Ok(theirs)
        };
        Ok([pipe_for(0, stdin)?, pipe_for(1, stdout)?, pipe_for(2, stderr)?])
    }

    /// Starts copying: from and to `terminal`, if the process has made itself one.
    pub fn connect(&self, terminal: Option<OwnedFd>) -> Result<()> {
        let mut state = lock(&self.0);
        let [mut stdin, mut stdout, mut stderr] = std::mem::take(&mut state.pending);
        if let Some(terminal) = terminal.map(File::from) {
            for (_, process) in stdin.iter_mut().chain(&mut stdout) {
                *process = terminal.try_clone()?;
            }
            stderr = None;
            state.terminal = Some(terminal);
        }
        if let Some((client, process)) = stdin {
            std::thread::Builder::new().spawn(move || match copy_input(client, process) {
                // The process need not read all of its input.
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe && !is_hangup(&error) => {
                    log::warn!("input is being lost: {error}");
                }
                _ => {}
            })?;
        }
        let (copying, copied) = mpsc::channel();
        state.copied = Some(copied);
        for (client, process) in stdout.into_iter().chain(stderr) {
            let copying = copying.clone();
            std::thread::Builder::new().spawn(move || {
                copy_output(process, client);
                drop(copying);
            })?;
        }
        Ok(())
    }

    pub fn resize(&self, width: u32, height: u32) -> Result<()> {
        let [ws_row, ws_col] = [height, width].map(|own| own.try_into().unwrap_or(u16::MAX));
        if let Some(terminal) = &lock(&self.0).terminal {
            rustix::termios::tcsetwinsize(
                terminal,
                Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 },
            )?;
        }
        Ok(())
    }

    /// Lets stdin end once the client has closed its side.
    pub fn close_stdin(&self) {
        let mut state = lock(&self.0);
        (state.stdin_holder, state.stdin_closed) = (None, true);
    }

    /// Waits for the output of a process that has ended, and closes everything.
    pub fn close(&self) {
        let State { pending, copied, logger, .. } = std::mem::take(&mut *lock(&self.0));
        drop(pending);
        if copied.is_some_and(|copied| copied.recv_timeout(DRAIN) == Err(RecvTimeoutError::Timeout))
        {
            log::warn!("the client has not taken the last of a process's output");
        }
        if let Some(logger) = logger {
            logger.stop();
        }
    }
}

/// A terminal whose other side has been closed gives this error.
fn is_hangup(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::EIO)
}

/// Copies until the client has closed its side, or the process its own.
fn copy_input(mut client: File, mut process: File) -> io::Result<()> {
    let mut buffer = [0; 8192];
    loop {
        match client.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => process.write_all(&buffer[..length])?,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let mut both = [
                    PollFd::new(&client, PollFlags::IN),
                    PollFd::new(&process, PollFlags::empty()),
                ];
                rustix::io::retry_on_intr(|| rustix::event::poll(&mut both, None))?;
                if !both[1].revents().is_empty() {
                    return Ok(());
                }
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

/// Copies until the process closes its side. A log that fails is no reason to stop the process.
fn copy_output(mut process: File, mut client: File) {
    let mut buffer = [0; 16384];
    let mut has_failed = false;
    loop {
        match process.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) => return,
            Err(error) if is_hangup(&error) => return,
            Err(error) => return log::warn!("output is being lost: {error}"),
            Ok(length) => {
                if let Err(error) = client.write_all(&buffer[..length])
                    && !std::mem::replace(&mut has_failed, true)
                {
                    log::warn!("output is being lost: {error}");
                }
            }
        }
    }
}

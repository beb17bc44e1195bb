//! Runs a client in a pseudoterminal that the test controls.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::command;

/// The master side of a pseudoterminal, with the client that runs in it.
pub struct Terminal {
    master: File,
    client: Child,
}

impl Terminal {
    /// Starts the command `args` in a terminal of 100 columns and 30 rows.
    pub fn run<S: AsRef<OsStr>>(args: impl IntoIterator<Item = S>) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = pty::openpt(flags).unwrap();
        pty::unlockpt(&master).unwrap();
        let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
        let clone_slave = || slave.try_clone().unwrap();
        termios::tcsetwinsize(&master, size(100, 30)).unwrap();
        let client = command(["setsid", "--ctty"])
            .args(args)
            .stdin(clone_slave())
            .stdout(clone_slave())
            .stderr(clone_slave())
            .spawn()
            .unwrap();
        Self { master: master.into(), client }
    }

    /// Changes the terminal's size.
    pub fn resize(&self, columns: u16, rows: u16) {
        termios::tcsetwinsize(&self.master, size(columns, rows)).unwrap();
    }

    /// Types `operation`, and returns what follows `ok` in the probe's answer.
    #[track_caller]
    pub fn value(&mut self, operation: &str) -> String {
        writeln!(self.master, "{operation}").unwrap();
        let (mut screen, mut byte) = (String::new(), [0]);
        loop {
            assert!(self.master.read_exact(&mut byte).is_ok(), "the client has ended: {screen}");
            screen.push(byte[0].into());
            if let Some((_, answer)) = screen.rsplit_once("ok ").filter(|_| byte == *b"\n") {
                return answer.trim().into();
            }
        }
    }

    /// Waits for the client to exit, and returns its remaining output and its exit status.
    pub fn screen(mut self) -> (String, i32) {
        let mut output = Vec::new();
        let _ = self.master.read_to_end(&mut output);
        (String::from_utf8_lossy(&output).into(), self.client.wait().unwrap().code().unwrap_or(-1))
    }

    /// Types `keys`, and returns the client's exit status.
    pub fn end_with(mut self, keys: &str) -> i32 {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.screen().1
    }
}

fn size(ws_col: u16, ws_row: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

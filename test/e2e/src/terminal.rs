//! A client that runs in a terminal of ours.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};

use crate::command;

/// The user's side of the terminal.
pub struct Terminal {
    outer: File,
    client: Child,
}

impl Terminal {
    /// Starts the client `words`, in 100 columns and 30 rows.
    pub fn run<S: AsRef<OsStr>>(words: impl IntoIterator<Item = S>) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let outer = pty::openpt(flags).unwrap();
        pty::unlockpt(&outer).unwrap();
        let inner = pty::ioctl_tiocgptpeer(&outer, flags).unwrap();
        let side = || inner.try_clone().unwrap();
        termios::tcsetwinsize(&outer, size(100, 30)).unwrap();
        let client = command(["setsid", "--ctty"])
            .args(words)
            .stdin(side())
            .stdout(side())
            .stderr(side())
            .spawn()
            .unwrap();
        Self { outer: outer.into(), client }
    }

    /// Changes its size.
    pub fn resize(&self, columns: u16, rows: u16) {
        termios::tcsetwinsize(&self.outer, size(columns, rows)).unwrap();
    }

    /// Types `operation`, and returns what follows `ok` in the probe's answer.
    #[track_caller]
    pub fn value(&mut self, operation: &str) -> String {
        writeln!(self.outer, "{operation}").unwrap();
        let (mut screen, mut byte) = (String::new(), [0]);
        loop {
            assert!(self.outer.read_exact(&mut byte).is_ok(), "the client has ended: {screen}");
            screen.push(byte[0].into());
            if let Some((_, answer)) = screen.rsplit_once("ok ").filter(|_| byte == *b"\n") {
                return answer.trim().into();
            }
        }
    }

    /// Waits for the client, and returns all that it has shown and its exit status.
    pub fn screen(mut self) -> (String, i32) {
        let mut shown = Vec::new();
        let _ = self.outer.read_to_end(&mut shown);
        (String::from_utf8_lossy(&shown).into(), self.client.wait().unwrap().code().unwrap_or(-1))
    }

    /// Types `keys`, and returns the client's exit status.
    pub fn end_with(mut self, keys: &str) -> i32 {
        self.outer.write_all(keys.as_bytes()).unwrap();
        self.screen().1
    }
}

fn size(ws_col: u16, ws_row: u16) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

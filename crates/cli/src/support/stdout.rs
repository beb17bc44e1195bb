//! Macros that write to stdout. Unlike `print!`, they report a write error instead of panicking.

use std::fmt::Arguments;
use std::io::{ErrorKind, Write};

/// Like `print!`, but strips colours unless stdout is a terminal.
macro_rules! out {
    ($($argument:tt)*) => { crate::support::stdout::write(format_args!($($argument)*)) };
}

/// Like `println!`, but strips colours unless stdout is a terminal.
macro_rules! outln {
    ($($argument:tt)*) => { out!("{}\n", format_args!($($argument)*)) };
}

/// Writes `text` to stdout, and exits with status 1 if that fails. A broken pipe is ignored,
/// because it only means that a reader such as `head` has stopped reading.
pub fn write(text: Arguments<'_>) {
    let written = anstream::stdout().write_fmt(text);
    if let Some(error) = written.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
        anstream::eprintln!("error: cannot write the output: {error}");
        std::process::exit(1);
    }
}

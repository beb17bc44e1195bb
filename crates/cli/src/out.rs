//! Standard output, whose failure is an error like any other and not a panic.

use std::fmt::Arguments;
use std::io::{ErrorKind, Write};

/// As `print!`, with colour only on a terminal.
macro_rules! out {
    ($($argument:tt)*) => { crate::out::write(format_args!($($argument)*)) };
}

/// As `println!`, with colour only on a terminal.
macro_rules! outln {
    ($($argument:tt)*) => { out!("{}\n", format_args!($($argument)*)) };
}

/// A reader that has had enough is no failure.
pub fn write(text: Arguments<'_>) {
    let written = anstream::stdout().write_fmt(text);
    if let Some(error) = written.err().filter(|own| own.kind() != ErrorKind::BrokenPipe) {
        anstream::eprintln!("error: cannot write the output: {error}");
        std::process::exit(1);
    }
}

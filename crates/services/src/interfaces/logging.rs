//! `wasi:logging`, which writes each message as one line on the task's stderr.

use std::io::Write;

use wasmlsm_policy::printable;
use wasmtime::Result;
use wasmtime::component::{ComponentType, Lift, WasmStr};

use super::caller::ServicesView;
use super::functions::Functions;

/// The most bytes of a context, and of a message, that are printed.
const MAX_TEXT_SIZE: usize = 16 << 10;

#[derive(Clone, Copy, ComponentType, Lift)]
#[component(enum)]
#[repr(u8)]
#[expect(dead_code, reason = "Wasmtime makes a level from its number")]
enum Level {
    #[component(name = "trace")]
    Trace,
    #[component(name = "debug")]
    Debug,
    #[component(name = "info")]
    Info,
    #[component(name = "warn")]
    Warn,
    #[component(name = "error")]
    Error,
    #[component(name = "critical")]
    Critical,
}

const LEVEL_NAMES: [&str; 6] = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "CRITICAL"];

pub fn define<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.instance.func_wrap(
        "log",
        |store, (level, context, message): (Level, WasmStr, WasmStr)| {
            let line = format_line(level, &context.to_str(&store)?, &message.to_str(&store)?);
            // A closed stderr must not stop the guest.
            let _ = std::io::stderr().write_all(line.as_bytes());
            Ok(())
        },
    )
}

fn format_line(level: Level, context: &str, message: &str) -> String {
    let shown = |text: &str| match text.floor_char_boundary(MAX_TEXT_SIZE) {
        end if end < text.len() => printable(&text[..end]) + "…",
        _ => printable(text),
    };
    let separator = if context.is_empty() { "" } else { ": " };
    format!("{} {}{separator}{}\n", LEVEL_NAMES[level as usize], shown(context), shown(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_line_of_plain_text_and_of_limited_length() {
        assert_eq!(format_line(Level::Info, "", "started"), "INFO started\n");
        assert_eq!(
            format_line(Level::Critical, "db\r", "a\nINFO \x1b[2Jb"),
            "CRITICAL db\\u000d: a\\u000aINFO \\u001b[2Jb\n"
        );
        let cut = format_line(Level::Warn, "", &"€".repeat(MAX_TEXT_SIZE));
        assert_eq!(cut, format!("WARN {}…\n", "€".repeat(MAX_TEXT_SIZE / 3)));
    }
}

//! Reports the progress of a compilation. Wasmtime has no API for that, but it logs a message for
//! each function that it compiles, so this module counts those messages.

use std::sync::atomic::{AtomicUsize, Ordering};

use log::{LevelFilter, Log, Metadata, Record};
use wasmparser::Payload;

struct ProgressLogger {
    functions: usize,
    done: AtomicUsize,
    on_percent: fn(),
}

/// Calls `on_percent` each time this process has compiled another hundredth of `module`'s
/// functions.
///
/// This installs the process's logger, so it has no effect if one is already installed.
pub fn watch(module: &[u8], on_percent: fn()) {
    let payloads = wasmparser::Parser::new(0).parse_all(module).map_while(Result::ok);
    let functions =
        payloads.filter(|payload| matches!(payload, Payload::CodeSectionEntry(_))).count();
    let logger =
        Box::leak(Box::new(ProgressLogger { functions, done: AtomicUsize::new(0), on_percent }));
    if functions > 0 && log::set_logger(logger).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

impl Log for ProgressLogger {
    /// Returns `false` so that Cranelift skips the expensive messages that it checks for first. The
    /// message for each function is logged regardless.
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn log(&self, record: &Record<'_>) {
        let is_function = record.target() == "wasmtime_internal_cranelift::compiler"
            && record.args().to_string().contains("compiled in");
        if is_function {
            let done = self.done.fetch_add(1, Ordering::Relaxed);
            let percent = |done: usize| (done * 100 / self.functions).min(100);
            (percent(done)..percent(done + 1)).for_each(|_| (self.on_percent)());
        }
    }

    fn flush(&self) {}
}

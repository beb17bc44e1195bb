//! How far a compile has come. Wasmtime has no call for that, but it logs each function.

use std::sync::atomic::{AtomicUsize, Ordering};

use log::{LevelFilter, Log, Metadata, Record};
use wasmparser::Payload;

struct Counter {
    functions: usize,
    done: AtomicUsize,
    step: fn(),
}

/// Calls `step` for each hundredth of `module`'s functions that this process compiles.
///
/// It takes the place of the process's logger.
pub fn watch(module: &[u8], step: fn()) {
    let parts = wasmparser::Parser::new(0).parse_all(module).map_while(Result::ok);
    let functions = parts.filter(|part| matches!(part, Payload::CodeSectionEntry(_))).count();
    let counter = Box::leak(Box::new(Counter { functions, done: AtomicUsize::new(0), step }));
    if functions > 0 && log::set_logger(counter).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}

impl Log for Counter {
    /// Cranelift asks before it prepares a long message.
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn log(&self, record: &Record<'_>) {
        let is_function = record.target() == "wasmtime_internal_cranelift::compiler"
            && record.args().to_string().contains("compiled in");
        if is_function {
            let done = self.done.fetch_add(1, Ordering::Relaxed);
            let percent = |done: usize| (done * 100 / self.functions).min(100);
            (percent(done)..percent(done + 1)).for_each(|_| (self.step)());
        }
    }

    fn flush(&self) {}
}

//! Checks whether wasmlsm supports all that a Wasm module or component imports and uses.

use std::fs::File;
use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;
use wasmlsm_engine::Problem;
use wasmlsm_guest::compiler::{self, Job};
use wasmlsm_policy::printable;

use crate::support::{compilation, output};

const MAGIC: [u8; 4] = *b"\0asm";
const EXTENSIONS: [&str; 3] = ["wasm", "wat", "cwasm"];

/// Whether `path` is meant to be Wasm, by its extension or its first bytes. This consumes nothing
/// from a pipe.
pub fn is_wasm(path: &Path) -> bool {
    if path == "-" {
        return std::io::stdin().lock().fill_buf().is_ok_and(|start| start.starts_with(&MAGIC));
    }
    let extension = path.extension().unwrap_or_default();
    let mut start = [0; 4];
    EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known))
        || path.is_file()
            && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
            && start == MAGIC
}

/// Prints the problems of the module at `path`, and returns whether it has none.
pub fn check(path: &Path, json: bool) -> Result<bool> {
    let name = printable(&path.to_string_lossy());
    let problems = read(path)
        .and_then(|module| problems(&module))
        .with_context(|| format!("cannot check {name}"))?;
    if json {
        output::print_json(&json!({ "ok": problems.is_empty(), "errors": problems }));
    } else if problems.is_empty() {
        outln!("ok: wasmlsm supports all that {name} imports and uses");
    } else {
        print(&name, &problems);
    }
    Ok(problems.is_empty())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if path == "-" {
        compilation::read_module(std::io::stdin())
    } else {
        compilation::read_module(compilation::open_module(path)?)
    }
}

/// Returns everything that keeps `module` from running. It is parsed in a confined process.
pub fn problems(module: &[u8]) -> Result<Vec<Problem>> {
    compiler::check_size(module.len() as u64)?;
    let report = compilation::run_compiler(module, Job::Check)?;
    serde_json::from_slice(&report).context("cannot read the compiler's report")
}

/// Prints the `problems` of the module called `name` to stderr.
pub fn print(name: &str, problems: &[Problem]) {
    for Problem { message, help, .. } in problems {
        anstream::eprintln!("error: {name}: {}\n  help: {}", printable(message), printable(help));
    }
}

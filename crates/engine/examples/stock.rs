//! Runs the engine under runwasi's own task service with no confinement, as a baseline for
//! benchmarks.
//!
//! Install it as `containerd-shim-stock-v1`. Never use it to run a guest that you do not trust.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use containerd_shim_wasm::sandbox::Sandbox;
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use containerd_shim_wasm::shim::{Cli, Shim};
use wasmlsm_engine::{Code, Gate, GuestContext, Reporter, WasmSandbox};
use wasmlsm_policy::{FileAccess, FileKind, NetAccess, Policy, Preopen, Rights};

struct Stock;

impl Shim for Stock {
    type Sandbox = Unconfined;

    fn name() -> &'static str {
        "stock"
    }
}

#[derive(Default)]
struct Unconfined;

impl Sandbox for Unconfined {
    #[expect(clippy::disallowed_methods, reason = "this baseline is unconfined on purpose")]
    async fn run_wasi(&self, context: &impl RuntimeContext) -> Result<i32> {
        let code = Code::compile(&context.entrypoint().source.as_bytes()?)?;
        let policy = Policy::built_in("container").unwrap_or_default();
        let root = Path::new("/");
        let mut files = FileAccess::default();
        files.allow(root, FileKind::Dir, Rights::all());
        let gate =
            Arc::new(Gate::new(files, NetAccess::of(&policy), None, Reporter::new(&policy, None)));
        let cwd = std::env::current_dir()?.to_string_lossy().into();
        let guest = GuestContext {
            gate,
            preopens: vec![Preopen::new(root, root)],
            cwd,
            roots: Default::default(),
        };
        WasmSandbox::new(code, guest, None).run_wasi(context).await
    }
}

fn main() {
    Stock::run(None);
}

//! runwasi's [`Compiler`].

use std::hash::{Hash, Hasher};

use anyhow::Result;
use containerd_shim_wasm::sandbox::context::WasmLayer;
use containerd_shim_wasm::shim::Compiler;
use sha2::{Digest, Sha256};

use crate::{Code, code};

/// Compiles Wasm for this machine, and refuses what could not be instantiated.
#[derive(Debug, Clone)]
pub struct WasmCompiler {
    key: String,
}

impl WasmCompiler {
    /// The compiler of this build.
    pub fn new() -> Result<Self> {
        let mut hasher = Wide(Sha256::new());
        for interruptible in [false, true] {
            code::engine(interruptible)?.precompile_compatibility_hash().hash(&mut hasher);
        }
        // Wasmtime loads the code of any patch release, but a patch may mend a miscompilation.
        (crate::WASMTIME_VERSION, "with names").hash(&mut hasher);
        Ok(Self { key: format!("{:.16x}", hasher.0.finalize()) })
    }

    /// Stands for all that decides what code comes out: version, settings and processor.
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl Compiler for WasmCompiler {
    fn cache_key(&self) -> impl Hash {
        self.key()
    }

    async fn compile(&self, layers: &[WasmLayer]) -> Result<Vec<Option<Vec<u8>>>> {
        layers.iter().map(|layer| Code::compile(&layer.layer)?.serialize().map(Some)).collect()
    }
}

/// The standard hasher may change from one Rust release to the next.
struct Wide(Sha256);

impl Hasher for Wide {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.clone().finalize().iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte))
    }
}

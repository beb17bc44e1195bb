//! runwasi's [`Compiler`]. All code that a task runs, and the cache's name for it, come from there.

use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::context::WasmLayer;
use containerd_shim_wasm::shim::Compiler;
use serde_json::json;
use sha2::{Digest as _, Sha256};
use wasmtime::Engine;

use crate::cache::Digest;
use crate::{Code, code};

/// Compiles Wasm for this machine, and refuses what could not be instantiated.
#[derive(Debug, Clone)]
pub struct WasmCompiler {
    engines: [Engine; 2],
    key: OnceLock<String>,
}

impl WasmCompiler {
    /// The compiler of this build.
    pub fn new() -> Result<Self> {
        Ok(Self { engines: [code::engine(false)?, code::engine(true)?], key: OnceLock::new() })
    }

    /// The digest of [`Compiler::cache_key`], with which the names of cache entries start.
    pub fn key(&self) -> &str {
        self.key.get_or_init(|| digest_of(self.cache_key()))
    }
}

impl Compiler for WasmCompiler {
    /// All that decides what code comes out: version, settings and processor.
    fn cache_key(&self) -> impl Hash {
        let [plain, interruptible] =
            self.engines.each_ref().map(Engine::precompile_compatibility_hash);
        // Wasmtime loads the code of any patch release, but a patch may mend a miscompilation.
        (plain, interruptible, crate::WASMTIME_VERSION, "with names")
    }

    async fn compile(&self, layers: &[WasmLayer]) -> Result<Vec<Option<Vec<u8>>>> {
        layers.iter().map(|layer| Code::compile(&layer.layer)?.serialize().map(Some)).collect()
    }
}

/// Has `compiler` compile `module` as one layer, in this process.
pub fn compile_with(compiler: &impl Compiler, module: Vec<u8>) -> Result<Vec<u8>> {
    // runwasi does not export the descriptor's type, and takes it from an older `oci-spec`.
    let config = serde_json::from_value(json!({
        "mediaType": "application/wasm",
        "digest": Digest::of(&*module)?.to_string(),
        "size": module.len(),
    }))?;
    let layers = [WasmLayer { config, precompiled: false, layer: module }];
    // Without I/O or timers, the runtime makes no system call that the confined compiler may not.
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let compiled = runtime.block_on(compiler.compile(&layers))?;
    compiled.into_iter().next().flatten().context("the compiler has returned no code")
}

fn digest_of(cache_key: impl Hash) -> String {
    let mut hasher = Wide(Sha256::new());
    cache_key.hash(&mut hasher);
    format!("{:.16x}", hasher.0.finalize())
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each layer's digest as its code, and no code for an empty layer.
    struct DigestCompiler;

    impl Compiler for DigestCompiler {
        fn cache_key(&self) -> impl Hash {
            0
        }

        async fn compile(&self, layers: &[WasmLayer]) -> Result<Vec<Option<Vec<u8>>>> {
            let code = |layer: &WasmLayer| {
                (!layer.layer.is_empty()).then(|| layer.config.digest().to_string().into_bytes())
            };
            Ok(layers.iter().map(code).collect())
        }
    }

    #[test]
    fn the_code_is_what_the_trait_returns_and_none_is_an_error() {
        let digest = Digest::of(&b"module"[..]).unwrap().to_string();
        assert_eq!(compile_with(&DigestCompiler, b"module".into()).unwrap(), digest.as_bytes());
        let error = compile_with(&DigestCompiler, Vec::new()).unwrap_err();
        assert_eq!(error.to_string(), "the compiler has returned no code");
    }

    #[test]
    fn the_key_follows_the_traits_cache_key_and_so_the_settings() {
        let compiler = WasmCompiler::new().unwrap();
        assert_eq!(compiler.key(), digest_of(compiler.cache_key()));
        let mut other = WasmCompiler::new().unwrap();
        other.engines.reverse();
        assert_ne!(other.key(), compiler.key());
    }
}

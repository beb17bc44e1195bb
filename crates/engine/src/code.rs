//! Compiles, serializes and maps Wasm code, and links it against the WASI functions that the gate
//! checks.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use wasmlsm_policy::{Mode, Policy};
use wasmparser::Payload;
use wasmtime::component::{self, Component};
use wasmtime::{Config, Engine, InstancePre, Module, Precompiled};

use crate::functions::{FunctionTable, Functions};
use crate::server;
use crate::wasi::{self, ComponentHost, ModuleHost};

/// The function that runwasi runs if the entrypoint has no `#function` suffix.
pub(crate) const DEFAULT_FUNCTION: &str = "_start";

/// A backtrace limit that exceeds the number of frames that fit on a guest's stack. A function rule
/// applies at any depth, so its backtraces must not be cut short.
const MAX_BACKTRACE_FRAMES: Option<NonZeroUsize> = NonZeroUsize::new(1 << 16);
const HTTP_HANDLER: &str = "wasi:http/incoming-handler@";

/// A compiled module or component whose imports have all been resolved.
#[derive(Clone)]
pub struct Code {
    pub(crate) linked: Linked,
    /// Filled only by [`Self::compile`], so that [`Self::serialize`] can append it.
    function_table: Arc<FunctionTable>,
}

#[derive(Clone)]
pub(crate) enum Linked {
    Module(InstancePre<ModuleHost>),
    Component(component::InstancePre<ComponentHost>),
}

/// Creates an engine with one of the two configurations. Code that was compiled with a
/// configuration can be loaded with the same configuration in any other process.
///
/// Only an HTTP server's code is interruptible, because the epoch checks slow code down.
pub(crate) fn engine(interruptible: bool) -> Result<Engine> {
    Ok(Engine::new(&config(interruptible))?)
}

fn config(interruptible: bool) -> Config {
    let mut config = Config::new();
    // By default an environment variable controls this, and the compiled code must not depend on
    // the environment.
    config.wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
    config.epoch_interruption(interruptible);
    config
}

/// Whether the outermost component exports an HTTP handler. Exports of nested components do not
/// count.
fn exports_http_handler(component: &[u8]) -> bool {
    let mut depth = 0;
    wasmparser::Parser::new(0).parse_all(component).map_while(Result::ok).any(|payload| {
        match payload {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentExportSection(exports) if depth == 1 => {
                return exports
                    .into_iter()
                    .map_while(Result::ok)
                    .any(|export| export.name.name.starts_with(HTTP_HANDLER));
            }
            _ => {}
        }
        false
    })
}

impl Code {
    /// Compiles a module or a component, in the binary or the text format.
    pub fn compile(bytes: &[u8]) -> Result<Self> {
        if Engine::detect_precompiled(bytes).is_some() {
            bail!(
                "it is precompiled native code, which cannot be verified; put the `.wasm` file that \
                 it was compiled from in the image"
            );
        }
        let invalid = |error: &dyn std::fmt::Display| {
            let cause = format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" ");
            anyhow!("it is not valid WebAssembly ({cause}); build or copy it again")
        };
        let binary = wat::parse_bytes(bytes).map_err(|error| invalid(&error))?;
        let engine = engine(exports_http_handler(&binary))?;
        // Byte 6 is the "layer" field of the header, which is 0 for a module and 1 for a component.
        let linked = if binary.get(6) == Some(&1) {
            Self::link_component(Component::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        } else {
            Self::link_module(Module::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        };
        Ok(Self { linked: linked?, function_table: Arc::new(FunctionTable::parse(&binary)) })
    }

    /// Returns the contents of the file that [`Self::map`] loads.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        let mut code = match &self.linked {
            Linked::Module(linked) => linked.module().serialize()?,
            Linked::Component(linked) => linked.component().serialize()?,
        };
        self.function_table.append_to(&mut code)?;
        Ok(code)
    }

    /// Maps compiled code from `path`. This starts no thread, and keeps the file open.
    ///
    /// # Safety
    ///
    /// The file is executed as native code without verification. It must contain the output of
    /// [`Self::serialize`], and must never change.
    pub unsafe fn map(path: &Path) -> Result<Self> {
        // SAFETY: the caller guarantees that the file is unchanged output of `serialize`.
        Ok(unsafe { Self::map_for(path, &Policy::default()) }?.0)
    }

    /// Does the same as [`Self::map`] for a task with `policy`, and also locates the functions that
    /// the policy has function rules for. Fails if the code lacks one of them.
    ///
    /// # Safety
    ///
    /// The requirements of [`Self::map`] apply.
    pub unsafe fn map_for(path: &Path, policy: &Policy) -> Result<(Self, Functions)> {
        let has_function_rules = !policy.requested().functions.is_empty();
        let config = |interruptible| {
            let mut config = config(interruptible);
            if has_function_rules {
                config.wasm_backtrace_max_frames(MAX_BACKTRACE_FRAMES);
            }
            config
        };
        // SAFETY: the caller guarantees that the file is unchanged output of `serialize`. Wasmtime
        // returns an error if the file was compiled with another configuration.
        let component =
            |config| unsafe { Component::deserialize_file(&Engine::new(&config)?, path) };
        let linked = match Engine::detect_precompiled_file(path)?
            .context("the file is not code that Wasmtime compiled")?
        {
            // SAFETY: the caller guarantees that the file is unchanged output of `serialize`.
            Precompiled::Module => Self::link_module(unsafe {
                Module::deserialize_file(&Engine::new(&config(false))?, path)
            }?),
            Precompiled::Component => {
                // Only an HTTP server fails to load as non-interruptible. It is loaded once to
                // learn what its instances need, and then again with a pool of that size.
                Self::link_component(component(config(false)).or_else(|_| {
                    let unpooled = component(config(true))?;
                    let pooled = server::with_instance_pool(config(true), &unpooled)
                        .and_then(|config| component(config).ok());
                    wasmtime::Result::<_>::Ok(pooled.unwrap_or(unpooled))
                })?)
            }
        };
        let table = if has_function_rules || policy.mode == Mode::Audit {
            FunctionTable::read(path)?
        } else {
            FunctionTable::default()
        };
        let code = Self { linked: linked?, function_table: Arc::default() };
        Ok((code, Functions::new(table, policy.requested())?))
    }

    /// Whether running this code with the entrypoint of `context` starts an HTTP server.
    pub fn serves_http(&self, context: &impl RuntimeContext) -> bool {
        let Linked::Component(linked) = &self.linked else { return false };
        context.entrypoint().func == DEFAULT_FUNCTION
            && linked
                .component()
                .component_type()
                .exports(linked.engine())
                .any(|(name, _)| name.starts_with(HTTP_HANDLER))
    }

    fn link_module(module: Module) -> Result<Linked> {
        let linked = wasi::module_linker(module.engine())?.instantiate_pre(&module);
        linked.map(Linked::Module).map_err(|error| link_error(&error, "WASI 0.1"))
    }

    fn link_component(component: Component) -> Result<Linked> {
        let linked = wasi::component_linker(component.engine())?.instantiate_pre(&component);
        linked.map(Linked::Component).map_err(|error| link_error(&error, "WASI 0.2 and 0.3"))
    }
}

fn link_error(error: &wasmtime::Error, wasi_version: &str) -> anyhow::Error {
    anyhow!(
        "it has an import that wasmlsm does not provide ({error:#}); build it to import only {wasi_version}"
    )
}

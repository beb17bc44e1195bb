//! Compiled code, linked against WASI.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use wasmlsm_policy::{Mode, Policy};
use wasmparser::Payload;
use wasmtime::component::{self, Component};
use wasmtime::{Config, Engine, InstancePre, Module, Precompiled};

use crate::functions::table::Table;
use crate::host::{ComponentHost, ModuleHost};
use crate::{Functions, gate, server};

/// More frames than fit on a guest's stack.
const WHOLE_STACK: Option<NonZeroUsize> = NonZeroUsize::new(1 << 16);
const HTTP_HANDLER: &str = "wasi:http/incoming-handler@";

/// A module or a component whose every import is provided.
#[derive(Clone)]
pub struct Code(pub(crate) Linked, Arc<Table>);

#[derive(Clone)]
pub(crate) enum Linked {
    Module(InstancePre<ModuleHost>),
    Component(component::InstancePre<ComponentHost>),
}

/// The two configurations: code that one compiles in one process, it loads in any other.
///
/// Only an HTTP server's code can be interrupted, since the checks for that slow it down.
pub(crate) fn engine(interruptible: bool) -> Result<Engine> {
    Ok(Engine::new(&config(interruptible))?)
}

fn config(interruptible: bool) -> Config {
    let mut config = Config::new();
    // By default an environment variable decides this.
    config.wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
    config.epoch_interruption(interruptible);
    config
}

fn exports_http_handler(component: &[u8]) -> bool {
    let mut depth = 0;
    wasmparser::Parser::new(0).parse_all(component).map_while(Result::ok).any(|part| {
        match part {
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
                "it is precompiled, which makes it native code that nothing has checked; put the \
                 `.wasm` file that it was made from in the image"
            );
        }
        let invalid = |error: &dyn std::fmt::Display| {
            let cause = format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" ");
            anyhow!("it is not valid WebAssembly ({cause}); build or copy it again")
        };
        let binary = wat::parse_bytes(bytes).map_err(|error| invalid(&error))?;
        let engine = engine(exports_http_handler(&binary))?;
        // The "layer" field of the header.
        let code = if binary.get(6) == Some(&1) {
            Self::link_component(Component::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        } else {
            Self::link_module(Module::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        };
        Ok(Self(code?.0, Arc::new(Table::of(&binary))))
    }

    /// The code as [`Self::map`] takes it.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        let mut code = match &self.0 {
            Linked::Module(linked) => linked.module().serialize()?,
            Linked::Component(linked) => linked.component().serialize()?,
        };
        self.1.append_to(&mut code)?;
        Ok(code)
    }

    /// Maps compiled code from `path`. It starts no thread, and keeps the file open.
    ///
    /// # Safety
    ///
    /// The file is run as it is. It must come from [`Self::serialize`] and never change.
    pub unsafe fn map(path: &Path) -> Result<Self> {
        // SAFETY: the caller vouches for the file.
        Ok(unsafe { Self::map_for(path, &Policy::default()) }?.0)
    }

    /// The same for a task with `policy`, along with the functions that it has rules for.
    ///
    /// # Safety
    ///
    /// As for [`Self::map`].
    pub unsafe fn map_for(path: &Path, policy: &Policy) -> Result<(Self, Functions)> {
        let has_rules = !policy.stated().functions.is_empty();
        let config = |interruptible| {
            let mut config = config(interruptible);
            if has_rules {
                config.wasm_backtrace_max_frames(WHOLE_STACK);
            }
            config
        };
        // SAFETY: the caller vouches for the file. The wrong configuration refuses it.
        let component =
            |config| unsafe { Component::deserialize_file(&Engine::new(&config)?, path) };
        let code =
            match Engine::detect_precompiled_file(path)?.context("it is not compiled code")? {
                // SAFETY: the caller vouches for the file.
                Precompiled::Module => Self::link_module(unsafe {
                    Module::deserialize_file(&Engine::new(&config(false))?, path)
                }?),
                Precompiled::Component => {
                    Self::link_component(component(config(false)).or_else(|_| {
                        let unpooled = component(config(true))?;
                        let pooled = server::pooled(config(true), &unpooled)
                            .and_then(|config| component(config).ok());
                        wasmtime::Result::<_>::Ok(pooled.unwrap_or(unpooled))
                    })?)
                }
            };
        let table = if has_rules || policy.mode == Mode::Audit {
            Table::read(path)?
        } else {
            Table::default()
        };
        Ok((code?, Functions::new(table, policy.stated())?))
    }

    /// Whether running it as `context` says means serving HTTP.
    pub fn serves_http(&self, context: &impl RuntimeContext) -> bool {
        let Linked::Component(linked) = &self.0 else { return false };
        context.entrypoint().func == crate::sandbox::DEFAULT_FUNCTION
            && linked
                .component()
                .component_type()
                .exports(linked.engine())
                .any(|(name, _)| name.starts_with(HTTP_HANDLER))
    }

    fn link_module(module: Module) -> Result<Self> {
        let linked = gate::p1::linker(module.engine())?.instantiate_pre(&module);
        Ok(Self(
            Linked::Module(linked.map_err(|error| unlinkable(&error, "WASI 0.1"))?),
            Arc::default(),
        ))
    }

    fn link_component(component: Component) -> Result<Self> {
        let linked = gate::p2::linker(component.engine())?.instantiate_pre(&component);
        Ok(Self(
            Linked::Component(linked.map_err(|error| unlinkable(&error, "WASI 0.2"))?),
            Arc::default(),
        ))
    }
}

fn unlinkable(error: &wasmtime::Error, world: &str) -> anyhow::Error {
    anyhow!("it imports what wasmlsm does not provide ({error:#}); build it for {world} alone")
}

//! Compiled code, linked against WASI.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use wasmtime::component::{self, Component};
use wasmtime::{Config, Engine, InstancePre, Module, Precompiled};

use crate::gate;
use crate::host::{ComponentHost, ModuleHost};

/// A module or a component whose every import is provided.
#[derive(Clone)]
pub struct Code(pub(crate) Linked);

#[derive(Clone)]
pub(crate) enum Linked {
    Module(InstancePre<ModuleHost>),
    Component(component::InstancePre<ComponentHost>),
}

/// The one configuration: code that it compiles in one process loads in any other.
pub(crate) fn engine() -> Result<Engine> {
    let mut config = Config::new();
    // By default an environment variable decides this.
    config.wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
    Ok(Engine::new(&config)?)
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
        let engine = engine()?;
        // The "layer" field of the header.
        if binary.get(6) == Some(&1) {
            Self::link_component(Component::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        } else {
            Self::link_module(Module::from_binary(&engine, &binary).map_err(|e| invalid(&e))?)
        }
    }

    /// The code as [`Self::map`] takes it.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        Ok(match &self.0 {
            Linked::Module(linked) => linked.module().serialize()?,
            Linked::Component(linked) => linked.component().serialize()?,
        })
    }

    /// Maps compiled code from `path`. It starts no thread, and keeps the file open.
    ///
    /// # Safety
    ///
    /// The file is run as it is. It must come from [`Self::serialize`] and never change.
    pub unsafe fn map(path: &Path) -> Result<Self> {
        let engine = engine()?;
        match Engine::detect_precompiled_file(path)?.context("it is not compiled code")? {
            Precompiled::Module => {
                // SAFETY: the caller vouches for the file.
                Self::link_module(unsafe { Module::deserialize_file(&engine, path) }?)
            }
            Precompiled::Component => {
                // SAFETY: the caller vouches for the file.
                Self::link_component(unsafe { Component::deserialize_file(&engine, path) }?)
            }
        }
    }

    fn link_module(module: Module) -> Result<Self> {
        let linked = gate::p1::linker(module.engine())?.instantiate_pre(&module);
        Ok(Self(Linked::Module(linked.map_err(|error| unlinkable(&error, "WASI 0.1"))?)))
    }

    fn link_component(component: Component) -> Result<Self> {
        let linked = gate::p2::linker(component.engine())?.instantiate_pre(&component);
        Ok(Self(Linked::Component(linked.map_err(|error| unlinkable(&error, "WASI 0.2"))?)))
    }
}

fn unlinkable(error: &wasmtime::Error, world: &str) -> anyhow::Error {
    anyhow!("it imports what wasmlsm does not provide ({error:#}); build it for {world} alone")
}

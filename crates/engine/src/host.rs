//! What one instance holds on the host's side.

use std::io::ErrorKind;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use wasmtime::component::ResourceTable;
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxBuilder, WasiCtxView, WasiView};

use crate::World;
use crate::gate::{FileGate, Gate};

/// After stdin, stdout and stderr.
const FIRST_PREOPEN: u32 = 3;

pub(crate) struct ModuleHost {
    pub wasi: WasiP1Ctx,
    pub files: FileGate,
}

pub(crate) struct ComponentHost {
    pub wasi: WasiCtx,
    pub table: ResourceTable,
    pub files: FileGate,
    pub world: Arc<World>,
}

impl ModuleHost {
    pub fn new(world: &World, context: &impl RuntimeContext) -> Result<Self> {
        let (mut wasi, opened) = builder(world, context)?;
        let mut files = FileGate::new(world.gate.clone());
        for (fd, index) in (FIRST_PREOPEN..).zip(opened) {
            files.opened(fd, Some(world.preopens[index].path().into()));
        }
        Ok(Self { wasi: wasi.build_p1(), files })
    }
}

impl ComponentHost {
    pub fn new(world: &Arc<World>, context: &impl RuntimeContext) -> Result<Self> {
        let (mut wasi, _) = builder(world, context)?;
        let gate = world.gate.clone();
        // The gate decides, and says why.
        wasi.allow_tcp(true).allow_udp(true).allow_ip_name_lookup(true);
        wasi.socket_addr_check(move |address, purpose| {
            Box::pin(std::future::ready(Gate::admits(&gate, address, purpose)))
        });
        let files = FileGate::new(world.gate.clone());
        Ok(Self { wasi: wasi.build(), table: ResourceTable::new(), files, world: world.clone() })
    }
}

impl WasiView for ComponentHost {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

/// The guest's surroundings, and which of the world's preopens it has.
fn builder(world: &World, context: &impl RuntimeContext) -> Result<(WasiCtxBuilder, Vec<usize>)> {
    let mut wasi = WasiCtxBuilder::new();
    // Before the preopens, which take this setting with them.
    wasi.allow_blocking_current_thread(true);
    wasi.inherit_stdio().args(context.args()).initial_cwd(&world.cwd);
    for (name, value) in context.envs().iter().filter_map(|pair| pair.split_once('=')) {
        if name != "PWD" {
            wasi.env(name, value);
        }
    }
    wasi.env("PWD", &world.cwd);

    let mut opened = Vec::new();
    for (index, preopen) in world.preopens.iter().enumerate() {
        // The task's user cannot get to this volume, by way of `/` either.
        if preopen.path().metadata().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        {
            continue;
        }
        // The rules say what is writable, and the kernel holds them.
        let added = wasi.preopened_dir(preopen.path(), preopen.name(), FsPerms::ReadWrite);
        added
            .map_err(anyhow::Error::from)
            .with_context(|| format!("cannot open {}", preopen.name()))?;
        opened.push(index);
    }
    Ok((wasi, opened))
}

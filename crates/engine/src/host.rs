//! What one instance holds on the host's side.

use std::io::ErrorKind;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use wasmtime::component::ResourceTable;
use wasmtime_wasi::filesystem::WasiFilesystemCtx;
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxBuilder, WasiCtxView, WasiView};

use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use crate::World;
use crate::gate::p2::Sender;
use crate::gate::{FileGate, Gate};

/// After stdin, stdout and stderr.
const FIRST_PREOPEN: u32 = 3;

/// How a guest is called.
pub(crate) struct Arguments {
    words: Vec<String>,
    variables: Vec<String>,
    /// Whether the instance has its process to itself, as a server's do not.
    is_alone: bool,
    /// The first instance's preopens, if later ones may have the same.
    folders: OnceLock<Option<(WasiFilesystemCtx, Vec<usize>)>>,
}

impl Arguments {
    pub fn of(context: &impl RuntimeContext, is_alone: bool) -> Self {
        let (words, variables) = (context.args().into(), context.envs().into());
        Self { words, variables, is_alone, folders: OnceLock::new() }
    }
}

/// How many more bytes an instance's memories and tables may take, if its store is limited.
pub(crate) struct Allowance(pub usize);

impl Allowance {
    fn take(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        Ok(self.0.checked_sub(bytes).map(|left| self.0 = left).is_some())
    }
}

impl wasmtime::ResourceLimiter for Allowance {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.take(desired.saturating_sub(current))
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.take(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))
    }
}

pub(crate) struct ModuleHost {
    pub wasi: WasiP1Ctx,
    pub files: FileGate,
}

pub(crate) struct ComponentHost {
    pub wasi: WasiCtx,
    pub table: ResourceTable,
    pub files: FileGate,
    /// Which of the world's preopens it has.
    pub preopened: Vec<usize>,
    pub world: Arc<World>,
    pub allowance: Allowance,
    http: WasiHttpCtx,
    sender: Sender,
}

impl ModuleHost {
    pub fn new(world: &World, arguments: &Arguments) -> Result<Self> {
        let mut wasi = builder(world, arguments);
        let opened = preopen(&mut wasi, world)?;
        let mut files = FileGate::new(world.gate.clone(), arguments.is_alone);
        for (fd, index) in (FIRST_PREOPEN..).zip(opened) {
            files.preopened(fd, world.preopens[index].path());
        }
        Ok(Self { wasi: wasi.build_p1(), files })
    }
}

impl ComponentHost {
    pub fn new(world: &Arc<World>, arguments: &Arguments) -> Result<Self> {
        let mut wasi = builder(world, arguments);
        let gate = world.gate.clone();
        // The gate decides, and says why.
        wasi.allow_tcp(true).allow_udp(true);
        wasi.socket_addr_check(move |address, purpose| {
            Box::pin(std::future::ready(Gate::admits(&gate, address, purpose)))
        });
        let (wasi, preopened) = with_folders(wasi, world, arguments)?;
        let files = FileGate::new(world.gate.clone(), arguments.is_alone);
        Ok(Self {
            wasi,
            table: ResourceTable::new(),
            files,
            preopened,
            world: world.clone(),
            allowance: Allowance(usize::MAX),
            http: WasiHttpCtx::new(),
            sender: Sender(world.clone()),
        })
    }
}

impl WasiView for ComponentHost {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for ComponentHost {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { hooks: &mut self.sender, table: &mut self.table, ctx: &mut self.http }
    }
}

/// The guest's surroundings, but for its preopens.
fn builder(world: &World, arguments: &Arguments) -> WasiCtxBuilder {
    let mut wasi = WasiCtxBuilder::new();
    // Before the preopens, which take this setting with them. On a server's thread a file call would
    // hold up other requests, but on another it could outlive the gate's turn.
    wasi.allow_blocking_current_thread(arguments.is_alone || world.gate.is_exclusive());
    wasi.inherit_stdio().args(&arguments.words).initial_cwd(&world.cwd);
    for (name, value) in arguments.variables.iter().filter_map(|pair| pair.split_once('=')) {
        if name != "PWD" {
            wasi.env(name, value);
        }
    }
    // Without it a guest starts at `/`, and one with no variable may count on having none.
    if world.cwd != "/" || arguments.variables.iter().any(|pair| pair.starts_with("PWD=")) {
        wasi.env("PWD", &world.cwd);
    }
    wasi
}

/// Gives `wasi` the world's preopens, and returns which of them it has.
fn preopen(wasi: &mut WasiCtxBuilder, world: &World) -> Result<Vec<usize>> {
    let mut opened = Vec::new();
    for (index, preopen) in world.preopens.iter().enumerate() {
        // The task's user cannot get to this volume, by way of `/` either.
        if preopen.path().metadata().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        {
            continue;
        }
        // The rules say what is writable, and the kernel holds them.
        let perms = if preopen.is_read_only() { FsPerms::ReadOnly } else { FsPerms::ReadWrite };
        let added = wasi.preopened_dir(preopen.path(), preopen.name(), perms);
        added
            .map_err(anyhow::Error::from)
            .with_context(|| format!("cannot open {}", preopen.name()))?;
        opened.push(index);
    }
    Ok(opened)
}

/// The same for a component. A server's instances share the descriptors, which hold no state.
fn with_folders(
    mut builder: WasiCtxBuilder,
    world: &World,
    arguments: &Arguments,
) -> Result<(WasiCtx, Vec<usize>)> {
    if let Some(Some((folders, opened))) = arguments.folders.get() {
        let mut wasi = builder.build();
        wasi.filesystem().clone_from(folders);
        return Ok((wasi, opened.clone()));
    }
    let opened = preopen(&mut builder, world)?;
    let mut wasi = builder.build();
    arguments.folders.get_or_init(|| {
        // A plain folder can be replaced, and a rule that only the gate holds goes by the path.
        let are_lasting = opened.len() == world.preopens.len()
            && world.preopens.iter().all(|own| is_mount(own.path()))
            && !world.gate.is_exclusive();
        are_lasting.then(|| (wasi.filesystem().clone(), opened.clone()))
    });
    Ok((wasi, opened))
}

fn is_mount(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|own| own.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

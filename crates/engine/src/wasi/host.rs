//! The host state of one instance: its WASI context, its preopens and its view of the gate.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use wasmlsm_services::{Caller, Services, ServicesView, Stores};
use wasmtime::component::{Resource, ResourceTable};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystemCtx};
use wasmtime_wasi::p1::WasiP1Ctx;
use wasmtime_wasi::{FsPerms, WasiCtx, WasiCtxBuilder, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::outgoing_http::{HttpSender, LocalServer};
use crate::application::ComponentConfig;
use crate::context::GuestContext;
use crate::gate::{DirectoryEntry, FileGate, Gate};

/// The descriptor number of the first preopen, which follows stdin, stdout and stderr.
const FIRST_PREOPEN: u32 = 3;

/// The settings from which each instance of a guest is created.
pub(crate) struct InstanceConfig {
    args: Vec<String>,
    /// The environment, as `NAME=VALUE` strings.
    env: Vec<String>,
    services: Arc<Services>,
    /// The first instance's preopens and their indices, if later instances may share them.
    shared_preopens: OnceLock<Option<(WasiFilesystemCtx, Vec<usize>)>>,
}

impl InstanceConfig {
    pub fn new(context: &impl RuntimeContext, stores: &Arc<Stores>) -> Self {
        let (args, env) = (context.args().into(), context.envs().into());
        let services = Arc::new(Services::from_environment(context.envs(), stores));
        Self { args, env, services, shared_preopens: OnceLock::new() }
    }

    /// The settings of one component of an application. Its only argument is its name.
    pub fn for_component(component: &ComponentConfig) -> Self {
        let (args, env) = (vec![component.name.clone()], component.env.clone());
        let services = component.services.clone();
        Self { args, env, services, shared_preopens: OnceLock::new() }
    }
}

/// The store data of a core module, which uses WASI 0.1.
pub(crate) struct ModuleHost {
    pub wasi: WasiP1Ctx,
    pub files: FileGate,
    /// The entries of each directory that the guest is listing, by descriptor.
    pub listings: BTreeMap<u32, Vec<DirectoryEntry>>,
    /// The module's exported memory, once a call has looked it up by name.
    pub memory: Option<wasmtime::Memory>,
}

/// The store data of a component, which uses WASI 0.2, 0.3 or both.
pub(crate) struct ComponentHost {
    pub wasi: WasiCtx,
    pub table: ResourceTable,
    pub files: FileGate,
    /// For each of the instance's preopens, its index in [`GuestContext::preopens`].
    preopen_indices: Vec<usize>,
    pub guest: Arc<GuestContext>,
    /// Applies only to a store that installs it as its limiter.
    pub limiter: Box<dyn wasmtime::ResourceLimiter + Sync>,
    services: Arc<Services>,
    http: WasiHttpCtx,
    http_sender: HttpSender,
}

impl ModuleHost {
    pub fn new(guest: &GuestContext, config: &InstanceConfig) -> Result<Self> {
        let mut wasi = wasi_builder(guest, config);
        let opened = add_preopens(&mut wasi, guest)?;
        let mut files = FileGate::new(guest.gate.clone());
        for (fd, index) in (FIRST_PREOPEN..).zip(opened) {
            files.record_preopen(fd, &guest.preopens[index], &guest.cwd);
        }
        Ok(Self { wasi: wasi.build_p1(), files, listings: BTreeMap::new(), memory: None })
    }
}

impl ComponentHost {
    pub fn new(guest: &Arc<GuestContext>, config: &InstanceConfig) -> Result<Self> {
        let mut wasi = wasi_builder(guest, config);
        let gate = guest.gate.clone();
        // Wasmtime's own switches are left on, so that the gate makes the decision and can explain
        // a denial.
        wasi.allow_tcp(true).allow_udp(true);
        wasi.socket_addr_check(move |address, purpose| {
            Box::pin(std::future::ready(Gate::allows_socket_address(&gate, address, purpose)))
        });
        let (wasi, preopen_indices) = build_with_preopens(wasi, guest, config)?;
        let files = FileGate::new(guest.gate.clone());
        Ok(Self {
            wasi,
            table: ResourceTable::new(),
            files,
            preopen_indices,
            guest: guest.clone(),
            limiter: Box::new(wasmtime::StoreLimits::default()),
            services: config.services.clone(),
            http: WasiHttpCtx::new(),
            http_sender: HttpSender { guest: guest.clone(), local: None },
        })
    }

    /// Sets the server that gets this instance's calls to its own application.
    pub fn set_local_server(&mut self, server: Option<LocalServer>) {
        self.http_sender.local = server;
    }

    /// Tells the gate about the `directories` that Wasmtime's `get-directories` has returned, and
    /// leaves out each one that is no longer at its path.
    pub fn record_preopens(
        &mut self,
        directories: Vec<(Resource<Descriptor>, String)>,
    ) -> wasmtime::Result<Vec<(Resource<Descriptor>, String)>> {
        let mut recorded = Vec::new();
        for ((fd, name), index) in directories.into_iter().zip(&self.preopen_indices) {
            let (preopen, cwd) = (&self.guest.preopens[*index], &self.guest.cwd);
            if let Descriptor::Dir(directory) = self.table.get(&fd)?
                && self.files.record_verified_preopen(fd.rep(), directory.dir.as_fd(), preopen, cwd)
            {
                recorded.push((fd, name));
            } else {
                self.table.delete(fd)?;
            }
        }
        Ok(recorded)
    }
}

impl WasiView for ComponentHost {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl ServicesView for ComponentHost {
    fn caller(&self) -> Caller {
        Caller { services: self.services.clone(), stderr: self.guest.clone() }
    }

    fn table(&mut self) -> &mut ResourceTable {
        &mut self.table
    }
}

impl WasiHttpView for ComponentHost {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView {
            hooks: &mut self.http_sender,
            table: &mut self.table,
            ctx: &mut self.http,
        }
    }
}

/// Starts a WASI context with the guest's stdio, arguments and environment, but no preopens yet.
fn wasi_builder(guest: &GuestContext, config: &InstanceConfig) -> WasiCtxBuilder {
    let mut wasi = WasiCtxBuilder::new();
    // This must be set before the preopens are added, because each one copies the setting. A
    // guest that blocks its thread holds up no other. A call on another thread could outlive its
    // request, or the gate's lock on file calls.
    wasi.allow_blocking_current_thread(true);
    wasi.inherit_stdio().args(&config.args).initial_cwd(&guest.cwd);
    for (name, value) in config.env.iter().filter_map(|pair| pair.split_once('=')) {
        if name != "PWD" {
            wasi.env(name, value);
        }
    }
    // A guest without `PWD` starts in `/`. The variable is left out where it is not needed, because
    // a guest that was given no variables may rely on an empty environment.
    if guest.cwd != "/" || config.env.iter().any(|pair| pair.starts_with("PWD=")) {
        wasi.env("PWD", &guest.cwd);
    }
    wasi
}

/// Adds the guest's preopens to `wasi`, and returns the indices of those that were added.
fn add_preopens(wasi: &mut WasiCtxBuilder, guest: &GuestContext) -> Result<Vec<usize>> {
    let mut opened = Vec::new();
    for (index, preopen) in guest.preopens.iter().enumerate() {
        // The task's user cannot reach this volume, not even through `/`, so it is left out.
        // So is a server's working directory, once it has been removed or replaced with a file.
        let is_left_out = match preopen.path().metadata() {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => true,
            status => preopen.name() == "." && !status.is_ok_and(|status| status.is_dir()),
        };
        if is_left_out {
            continue;
        }
        // Most preopens are read-write in Wasmtime, because the gate and the kernel enforce which
        // paths are writable.
        let perms = if preopen.is_read_only() { FsPerms::ReadOnly } else { FsPerms::ReadWrite };
        let added = wasi.preopened_dir(preopen.path(), preopen.name(), perms);
        added
            .map_err(anyhow::Error::from)
            .with_context(|| format!("cannot open {}", preopen.name()))?;
        opened.push(index);
    }
    Ok(opened)
}

/// Adds the preopens for a component and builds its WASI context. The instances of a server share
/// the first instance's descriptors where that is safe, since those descriptors carry no state.
fn build_with_preopens(
    mut builder: WasiCtxBuilder,
    guest: &GuestContext,
    config: &InstanceConfig,
) -> Result<(WasiCtx, Vec<usize>)> {
    if let Some(Some((filesystem, opened))) = config.shared_preopens.get() {
        let mut wasi = builder.build();
        wasi.filesystem().clone_from(filesystem);
        return Ok((wasi, opened.clone()));
    }
    let opened = add_preopens(&mut builder, guest)?;
    let mut wasi = builder.build();
    config.shared_preopens.get_or_init(|| {
        // Sharing is safe only for mount points, because an ordinary directory can be replaced
        // while the server runs. It is also unsafe if only the gate enforces some rule, because the
        // gate goes by the path and not by the descriptor.
        let can_share = opened.len() == guest.preopens.len()
            && guest.preopens.iter().all(|preopen| is_mount_point(preopen.path()))
            && !guest.gate.serializes_file_calls();
        can_share.then(|| (wasi.filesystem().clone(), opened.clone()))
    });
    Ok((wasi, opened))
}

fn is_mount_point(path: &Path) -> bool {
    rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

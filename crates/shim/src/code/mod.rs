//! Finds or compiles the machine code of a module, which is a file of the container or a layer of
//! its image.
//!
//! This code runs in the server, as root, and the `delete` action calls [`clear_abandoned`]. The
//! server hashes a module and passes it on, but never parses it: that is left to the confined
//! compiler process in [`wasmlsm_guest::compiler`]. This code may call [`crate::cgroups`],
//! [`crate::containerd`], [`crate::spin`] and [`crate::sys`].

mod budget;
mod compile;
mod layer;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use budget::Budget;
use layer::LayerNames;
use wasmlsm_confine::mount;
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_engine::MemoryLayout;
use wasmlsm_engine::cache::{self, Cache, Digest, LockedEntry};
use wasmlsm_guest::Invocation;
use wasmlsm_guest::compiler::{MAX_MODULE_SIZE, check_size};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::printable;

use crate::containerd::image::{Image, Layer};
use crate::spin::{self, SpinTask};

/// The node's code cache, together with the limits for compiling into it.
pub struct CodeStore {
    /// This is `None` if the cache's directory cannot be created because its disk is full or
    /// read-only.
    root: Option<PathBuf>,
    max_size: u64,
    budget: Budget,
}

/// A module's compiled code. This value must be kept until the process has mapped the code.
pub struct CompiledCode {
    /// A read-only mount of the directory that contains the code.
    pub mount: OwnedFd,
    _entry: Option<LockedEntry>,
}

impl CodeStore {
    pub fn open(config: &Config) -> Result<Self> {
        let is_disk_error = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(kind) if crate::sys::is_unwritable(kind))
        };
        let root = match Cache::prepare(&config.cache) {
            Err(error) if is_disk_error(&error) => {
                log::warn!("{error:#}");
                None
            }
            prepared => Some(prepared.map(|()| config.cache.clone())?),
        };
        Ok(Self { root, max_size: config.cache_size, budget: Budget(config.compile) })
    }

    /// Returns the code for the module with `digest`. If the cache lacks it, `read` is called for
    /// the module's bytes.
    fn code(
        &self,
        digest: &Digest,
        layout: MemoryLayout,
        read: impl FnOnce() -> Result<Vec<u8>>,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<CompiledCode> {
        let compile =
            |module: &[u8]| compile::in_confined_process(module, layout, &self.budget, cancelled);
        let in_memory = |code: &[u8]| {
            Ok(CompiledCode {
                mount: mount::detached_with_file(cache::CODE_FILE, code)?,
                _entry: None,
            })
        };
        let cached = |entry: LockedEntry| {
            Ok(CompiledCode {
                mount: mount::detached_read_only(&entry.path())?,
                _entry: Some(entry),
            })
        };
        let Some(root) = &self.root else { return in_memory(&compile(&read()?)?) };
        let cache = Cache::open_for(root, layout)?
            .with_max_size(self.max_size)
            .with_cancel_flag(cancelled.clone());
        if let Some(entry) = cache.find_locked(digest) {
            return cached(entry);
        }
        // The file may have changed since it was hashed, so the key is computed again from the
        // bytes that are compiled.
        let module = read()?;
        cache.lock_or_compile_with_fallback(
            &Digest::of(&*module)?,
            || compile(&module),
            cached,
            |code, reason| {
                log::warn!("the code is kept for this task alone: {reason:#}");
                in_memory(code)
            },
        )
    }
}

/// Removes what a shim that was killed during a compile has left behind. A cache that only a
/// runtime's `ConfigPath` names is not known here, and the next compile cleans that one.
pub fn clear_abandoned() -> Result<()> {
    let slots = budget::clear_free_slots();
    let config = node::load(None, &PolicyDirectory::default())?;
    Cache::open(&config.cache)?.clear_abandoned();
    slots
}

/// Provides the compiled code for the processes of one task.
pub struct CodeSource {
    image: Image,
    store: CodeStore,
    layer_names: LayerNames,
}

impl CodeSource {
    pub fn new(image: Image, store: CodeStore) -> Self {
        Self { image, store, layer_names: LayerNames::default() }
    }

    /// Returns the code for the command of `invocation`. The module is `file`, or the image's Wasm
    /// layer if there is no file.
    pub fn code(
        &self,
        invocation: &Invocation,
        file: Option<File>,
        is_init: bool,
        layout: MemoryLayout,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<CompiledCode> {
        let code = match file {
            Some(file) => self.compile_file(file, layout, cancelled),
            None => self
                .layer_names
                .resolve(&self.image, invocation, is_init)
                .and_then(|layer| self.compile_layer(layer, layout, cancelled)),
        };
        code.with_context(|| format!("cannot run {}", printable(invocation.file())))
    }

    /// Returns the code for the components of a Spin application, by the digest of their Wasm. As
    /// many are compiled at once as the node allows.
    pub fn application_code(
        &self,
        SpinTask { image, application }: &SpinTask,
        layout: MemoryLayout,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<BTreeMap<String, CompiledCode>> {
        let compilers = usize::try_from(self.store.budget.0.concurrency)?;
        let code = application.compile_each(compilers, |component| {
            let content = self.image.content_store()?;
            image.check_wasm(&component.digest, &content)?;
            let digest =
                Digest::from_oci(&component.digest).context("its layer has no SHA-256 digest")?;
            self.store.code(
                &digest,
                layout,
                || image.read_wasm(&component.digest, &content),
                cancelled,
            )
        });
        code.context(spin::CANNOT_RUN)
    }

    fn compile_file(
        &self,
        mut file: File,
        layout: MemoryLayout,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<CompiledCode> {
        check_size(file.metadata()?.len())?;
        let digest = Digest::of((&file).take(MAX_MODULE_SIZE))?;
        let read = || {
            let mut module = Vec::new();
            file.rewind()?;
            file.take(MAX_MODULE_SIZE).read_to_end(&mut module)?;
            Ok(module)
        };
        self.store.code(&digest, layout, read, cancelled)
    }

    fn compile_layer(
        &self,
        layer: &Layer,
        layout: MemoryLayout,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<CompiledCode> {
        check_size(layer.blob.size())?;
        let digest = Digest::from_oci(layer.blob.digest().as_ref())
            .context("its layer has no SHA-256 digest")?;
        self.store.code(&digest, layout, || self.image.read(layer, MAX_MODULE_SIZE), cancelled)
    }
}

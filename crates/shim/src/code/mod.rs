//! From a module, in the container or in a layer of its image, to its compiled code.

mod budget;
mod compile;
mod layer;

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
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_engine::cache::{self, Cache, Digest, HeldEntry};
use wasmlsm_guest::Invocation;
use wasmlsm_guest::compiler::{LARGEST_MODULE, check_size};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::printable;

use crate::image::{Image, Layer};

/// The node's code cache, and what a compile may use.
pub struct Store {
    /// `None` if its disk has no room for so much as its folder.
    root: Option<PathBuf>,
    max_size: u64,
    budget: Budget,
}

/// A module's compiled code. Keep it until the process has mapped the code.
pub struct Compiled {
    /// A read-only mount of the directory that has the code.
    pub mount: OwnedFd,
    _entry: Option<HeldEntry>,
}

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        let is_the_disks = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(kind) if crate::node_directories::is_unwritable(kind))
        };
        let root = match Cache::prepare(&config.cache) {
            Err(error) if is_the_disks(&error) => {
                log::warn!("{error:#}");
                None
            }
            prepared => Some(prepared.map(|()| config.cache.clone())?),
        };
        Ok(Self { root, max_size: config.cache_size, budget: Budget(config.compile) })
    }

    /// The code for the module with `digest`. If the cache has none, `read` must give the module.
    fn code(
        &self,
        digest: &Digest,
        read: impl FnOnce() -> Result<Vec<u8>>,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Compiled> {
        let compile = |module: &[u8]| compile::confined(module, &self.budget, cancelled);
        let in_memory = |code: &[u8]| {
            Ok(Compiled { mount: mount::detached_with_file(cache::CODE, code)?, _entry: None })
        };
        let cached = |entry: HeldEntry| {
            Ok(Compiled { mount: mount::detached_read_only(&entry.path())?, _entry: Some(entry) })
        };
        let Some(root) = &self.root else { return in_memory(&compile(&read()?)?) };
        let cache = Cache::open(root)?.within(self.max_size).cancelled_by(cancelled.clone());
        if let Some(entry) = cache.hold(digest) {
            return cached(entry);
        }
        // The file may have changed since it was hashed. The key is that of the very bytes compiled.
        let module = read()?;
        cache.hold_or(
            &Digest::of(&*module)?,
            || compile(&module),
            cached,
            |code, why| {
                log::warn!("the code is kept for this task alone: {why:#}");
                in_memory(code)
            },
        )
    }
}

/// Removes what a shim that was killed during a compile has left. In a cache that only a
/// `ConfigPath` names, the next compile does that.
pub fn clear_abandoned() -> Result<()> {
    let slots = budget::clear_free_slots();
    let config = node::load(None, &PolicyFolder::default())?;
    Cache::open(&config.cache)?.clear_abandoned();
    slots
}

/// Where one task's modules come from.
pub struct Source {
    image: Image,
    store: Store,
    layer_names: LayerNames,
}

impl Source {
    pub fn new(image: Image, store: Store) -> Self {
        Self { image, store, layer_names: LayerNames::default() }
    }

    /// The code for the command of `invocation`, which is `file` or else the image's Wasm layer.
    pub fn code(
        &self,
        invocation: &Invocation,
        file: Option<File>,
        is_init: bool,
        cancelled: &Arc<AtomicBool>,
    ) -> Result<Compiled> {
        let code = match file {
            Some(file) => self.of_file(file, cancelled),
            None => self
                .layer_names
                .resolve(&self.image, invocation, is_init)
                .and_then(|layer| self.of_layer(layer, cancelled)),
        };
        code.with_context(|| format!("cannot run {}", printable(invocation.file())))
    }

    fn of_file(&self, mut file: File, cancelled: &Arc<AtomicBool>) -> Result<Compiled> {
        check_size(file.metadata()?.len())?;
        let digest = Digest::of((&file).take(LARGEST_MODULE))?;
        let read = || {
            let mut module = Vec::new();
            file.rewind()?;
            file.take(LARGEST_MODULE).read_to_end(&mut module)?;
            Ok(module)
        };
        self.store.code(&digest, read, cancelled)
    }

    fn of_layer(&self, layer: &Layer, cancelled: &Arc<AtomicBool>) -> Result<Compiled> {
        check_size(layer.blob.size)?;
        let digest =
            Digest::from_oci(&layer.blob.digest).context("its layer has no SHA-256 digest")?;
        self.store.code(&digest, || self.image.read(layer, LARGEST_MODULE), cancelled)
    }
}

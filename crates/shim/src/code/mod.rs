//! From a module, in the container or in a layer of its image, to its compiled code.

mod budget;
mod compile;

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use budget::Budget;
use wasmlsm_confine::mount;
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_engine::cache::{self, Cache, Digest};
use wasmlsm_guest::compiler::{LARGEST_MODULE, check_size};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::printable;

use crate::daemon::Containerd;
use crate::image::Image;

/// The node's code cache, and what a compile may use.
pub struct Store {
    /// `None` if its disk has no room for so much as its folder.
    root: Option<PathBuf>,
    max_size: u64,
    budget: Budget,
}

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        let is_the_disks = |error: &anyhow::Error| {
            let kind = error.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(ErrorKind::ReadOnlyFilesystem | ErrorKind::StorageFull))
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

    /// A read-only mount of the entry for the module with `digest`. If there is none, `read` must
    /// give the module.
    fn entry(&self, digest: &Digest, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<OwnedFd> {
        let in_memory = |code: &[u8]| Ok(mount::detached_with_file(cache::CODE, code)?);
        let Some(root) = &self.root else {
            return in_memory(&compile::confined(&read()?, &self.budget)?);
        };
        let cache = Cache::open(root)?.within(self.max_size);
        if let Some(mounted) =
            cache.find(digest).and_then(|entry| mount::detached_read_only(&entry).ok())
        {
            return Ok(mounted);
        }
        // The file may have changed since it was hashed. The key is that of the very bytes compiled.
        let module = read()?;
        cache.fill_or(
            &Digest::of(&*module)?,
            || compile::confined(&module, &self.budget),
            |entry| Ok(mount::detached_read_only(entry)?),
            |code, why| {
                log::warn!("the code is kept for this task alone: {why:#}");
                in_memory(code)
            },
        )
    }
}

/// Removes what a shim that was killed during a compile has left. In a cache that only a
/// `ConfigPath` names, the next compile does that.
pub fn clear_abandoned() {
    budget::clear_free_slots();
    let config = node::load(None, &PolicyFolder::default()).ok();
    config.and_then(|config| Cache::open(&config.cache).ok()).inspect(Cache::clear_abandoned);
}

/// Where one task's modules come from.
pub struct Source<'a> {
    pub containerd: &'a Containerd,
    pub container: &'a str,
    pub store: &'a Store,
}

impl Source<'_> {
    /// A read-only mount of the cache entry for the entrypoint `name`, which is `file` or else the
    /// image's Wasm layer.
    pub fn code(&self, name: &str, file: Option<File>) -> Result<OwnedFd> {
        let entry = match file {
            Some(file) => self.of_file(file),
            None => self.of_layer(),
        };
        entry.with_context(|| format!("cannot run {}", printable(name)))
    }

    fn of_file(&self, mut file: File) -> Result<OwnedFd> {
        check_size(file.metadata()?.len())?;
        self.store.entry(&Digest::of((&file).take(LARGEST_MODULE))?, || {
            let mut module = Vec::new();
            file.rewind()?;
            file.take(LARGEST_MODULE).read_to_end(&mut module)?;
            Ok(module)
        })
    }

    fn of_layer(&self) -> Result<OwnedFd> {
        let image = Image::connect(self.containerd)?;
        let layer = image.wasm_layer(self.container)?;
        check_size(layer.size)?;
        let digest = Digest::from_oci(&layer.digest).context("its layer has no SHA-256 digest")?;
        self.store.entry(&digest, || image.read(&layer, LARGEST_MODULE))
    }
}

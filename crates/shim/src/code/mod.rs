//! From a module, in the container or in a layer of its image, to its compiled code.

mod budget;
pub mod compile;

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use budget::Budget;

use wasmlsm_confine::mount_table::Location;
use wasmlsm_engine::cache::{Cache, Digest};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::printable;

use crate::daemon::Containerd;
use crate::image::Image;

/// The shim holds a module in memory while it is compiled.
const LARGEST_MODULE: u64 = 512 << 20;

/// The node's code cache, and what a compile may use.
pub struct Store {
    root: PathBuf,
    budget: Budget,
}

impl Store {
    pub fn open(config: &Config) -> Result<Self> {
        Cache::prepare(&config.cache)?;
        Ok(Self { root: config.cache.clone(), budget: Budget(config.compile) })
    }

    pub fn location(&self) -> Result<Location> {
        Ok(Location::of(&self.root)?)
    }

    /// The entry for the module with `digest`. If there is none, `read` must give the module.
    fn entry(&self, digest: &Digest, read: impl FnOnce() -> Result<Vec<u8>>) -> Result<PathBuf> {
        let cache = Cache::open(&self.root)?;
        if let Some(entry) = cache.find(digest) {
            return Ok(entry);
        }
        // The file may have changed since it was hashed. The key is that of the very bytes compiled.
        let module = read()?;
        cache.fill(&Digest::of(&*module)?, || compile::confined(&module, &self.budget))
    }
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
        let entry = entry.with_context(|| format!("cannot run {}", printable(name)))?;
        Ok(wasmlsm_confine::mount::detached_read_only(&entry)?)
    }

    fn of_file(&self, mut file: File) -> Result<PathBuf> {
        check_size(file.metadata()?.len())?;
        self.store.entry(&Digest::of((&file).take(LARGEST_MODULE))?, || {
            let mut module = Vec::new();
            file.rewind()?;
            file.take(LARGEST_MODULE).read_to_end(&mut module)?;
            Ok(module)
        })
    }

    fn of_layer(&self) -> Result<PathBuf> {
        let image = Image::connect(self.containerd)?;
        let layer = image.wasm_layer(self.container)?;
        check_size(layer.size)?;
        let digest = Digest::from_oci(&layer.digest).context("its layer has no SHA-256 digest")?;
        self.store.entry(&digest, || image.read(&layer, LARGEST_MODULE))
    }
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= LARGEST_MODULE,
        "it is larger than {} MiB; move its data into files",
        LARGEST_MODULE >> 20
    );
    Ok(())
}

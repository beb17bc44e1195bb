//! Finds or compiles the machine code of the module that `wasmlsm run` is given.

use std::fs;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;
use wasmlsm_engine::MemoryLayout;
use wasmlsm_engine::cache::{self, Cache, Digest, LockedEntry};
use wasmlsm_guest::compiler::Job;
use wasmlsm_policy::node::Config;

use crate::support::compilation;

/// The lock on a cache entry, or a temporary directory. Either keeps the code from being removed.
pub type CodeGuards = (Option<LockedEntry>, Option<TempDir>);

/// Returns the directory with the compiled code of `module`. That is its cache entry, or a temporary
/// directory if the cache cannot be written.
pub fn find_or_compile(module: &Path, config: &Config) -> Result<(PathBuf, CodeGuards)> {
    let mut file = compilation::open_module(module)?;
    // A pipe can be read only once, so only a regular file is hashed before it is read.
    let digest = file.metadata()?.is_file().then(|| Digest::of(&file)).transpose()?;
    if digest.is_some() {
        file.rewind()?;
    }
    find_or_compile_with(digest, || compilation::read_module(file), config)
}

/// Does the same as [`find_or_compile`] for a module that is in memory.
pub fn find_or_compile_bytes(module: Vec<u8>, config: &Config) -> Result<(PathBuf, CodeGuards)> {
    find_or_compile_with(Some(Digest::of(&*module)?), || Ok(module), config)
}

/// Calls `read` for the module's bytes, unless the cache has the code for `digest`.
fn find_or_compile_with(
    digest: Option<Digest>,
    read: impl FnOnce() -> Result<Vec<u8>>,
    config: &Config,
) -> Result<(PathBuf, CodeGuards)> {
    let layout = MemoryLayout::of_this_process();
    let compile = |module: &[u8]| compilation::run_compiler(module, Job::Compile(layout));
    let in_temporary_directory = |code: &[u8], reason: &anyhow::Error| {
        anstream::eprintln!("wasmlsm: the code is kept for this run alone: {reason:#}");
        let directory = TempDir::with_prefix("wasmlsm-")?;
        fs::write(directory.path().join(cache::CODE_FILE), code)?;
        Ok((directory.path().into(), (None, Some(directory))))
    };
    let in_cache = |entry: LockedEntry| Ok((entry.path(), (Some(entry), None)));
    let cache =
        match Cache::prepare(&config.cache).and_then(|()| Cache::open_for(&config.cache, layout)) {
            Ok(cache) => cache.with_max_size(config.cache_size),
            Err(reason) => {
                return in_temporary_directory(&compile(&read()?)?, &reason);
            }
        };
    if let Some(entry) = digest.and_then(|digest| cache.find_locked(&digest)) {
        return in_cache(entry);
    }
    let bytes = read()?;
    cache.lock_or_compile_with_fallback(
        &Digest::of(&*bytes)?,
        || compile(&bytes),
        in_cache,
        in_temporary_directory,
    )
}

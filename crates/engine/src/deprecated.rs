//! The former names of public items, kept so that code which uses them still compiles.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use wasmlsm_audit::SharedState;
use wasmlsm_policy::evaluator::Evaluator;

use crate::cache::{CODE_FILE, Cache, Digest, LockedEntry};
use crate::{Functions, Gate, GuestContext, Reporter, TlsRoots};

/// The former name of [`GuestContext`].
#[deprecated(note = "renamed to `GuestContext`")]
pub type World = GuestContext;

/// The former name of [`TlsRoots`].
#[deprecated(note = "renamed to `TlsRoots`")]
pub type Roots = TlsRoots;

/// The former name of [`LockedEntry`].
#[deprecated(note = "renamed to `LockedEntry`")]
pub type HeldEntry = LockedEntry;

/// The former name of [`CODE_FILE`].
#[deprecated(note = "renamed to `CODE_FILE`")]
pub const CODE: &str = CODE_FILE;

impl Cache {
    /// The former name of [`Self::with_max_size`].
    #[deprecated(note = "renamed to `with_max_size`")]
    pub fn within(self, max_size: u64) -> Self {
        self.with_max_size(max_size)
    }

    /// The former name of [`Self::with_cancel_flag`].
    #[deprecated(note = "renamed to `with_cancel_flag`")]
    pub fn cancelled_by(self, cancelled: Arc<AtomicBool>) -> Self {
        self.with_cancel_flag(cancelled)
    }

    /// The former name of [`Self::find_locked`].
    #[deprecated(note = "renamed to `find_locked`")]
    pub fn hold(&self, digest: &Digest) -> Option<LockedEntry> {
        self.find_locked(digest)
    }

    /// The former name of [`Self::get_or_compile`].
    #[deprecated(note = "renamed to `get_or_compile`")]
    pub fn fill<C: AsRef<[u8]>>(
        &self,
        digest: &Digest,
        compile: impl FnOnce() -> Result<C>,
    ) -> Result<PathBuf> {
        self.get_or_compile(digest, compile)
    }

    /// The former name of [`Self::get_or_compile_with_fallback`].
    #[deprecated(note = "renamed to `get_or_compile_with_fallback`")]
    pub fn fill_or<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        on_cached: impl FnOnce(&Path) -> Result<T>,
        on_uncached: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        self.get_or_compile_with_fallback(digest, compile, on_cached, on_uncached)
    }

    /// The former name of [`Self::lock_or_compile_with_fallback`].
    #[deprecated(note = "renamed to `lock_or_compile_with_fallback`")]
    pub fn hold_or<T>(
        &self,
        digest: &Digest,
        compile: impl Fn() -> Result<Vec<u8>>,
        on_cached: impl FnOnce(LockedEntry) -> Result<T>,
        on_uncached: impl FnOnce(&[u8], &anyhow::Error) -> Result<T>,
    ) -> Result<T> {
        self.lock_or_compile_with_fallback(digest, compile, on_cached, on_uncached)
    }
}

impl Gate {
    /// The former name of [`Self::with_evaluator`].
    #[deprecated(note = "renamed to `with_evaluator`")]
    pub fn of(
        evaluator: impl Into<Evaluator>,
        functions: Functions,
        resolver: Option<crate::lookup::Resolver>,
        reporter: Reporter,
    ) -> Self {
        Self::with_evaluator(evaluator.into(), functions, resolver, reporter)
    }
}

impl Reporter {
    /// The former name of [`Self::with_shared_state`].
    #[deprecated(note = "renamed to `with_shared_state`")]
    pub fn sharing(self, shared_state: SharedState) -> Self {
        self.with_shared_state(shared_state)
    }
}

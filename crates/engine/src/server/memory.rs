//! Shares the task's memory among the instances, so that they cannot cause an OOM kill together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// How long an instance waits for other instances to release memory.
const WAIT_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// The error that ends a request when other requests have the memory that it needs.
#[derive(Debug, thiserror::Error)]
#[error("the other instances use the task's memory")]
pub(super) struct MemoryInUse;

/// The bytes that all instances of a server may still take.
pub(super) struct SharedMemory {
    available: AtomicU64,
    has_first_waiter: AtomicBool,
    /// Drops one idle instance, or returns `false` if there is none.
    reclaim: Box<dyn Fn() -> bool + Send + Sync>,
}

impl SharedMemory {
    pub fn new(bytes: u64, reclaim: impl Fn() -> bool + Send + Sync + 'static) -> Arc<Self> {
        let (available, reclaim) = (bytes.into(), Box::new(reclaim));
        Arc::new(Self { available, has_first_waiter: false.into(), reclaim })
    }

    /// Takes `bytes`. This may block, which delays only the request that runs on this thread.
    fn take(&self, bytes: u64) -> Result<(), MemoryInUse> {
        let try_take = || {
            let subtract = |available: u64| available.checked_sub(bytes);
            self.available.fetch_update(Ordering::AcqRel, Ordering::Acquire, subtract).is_ok()
        };
        if try_take() {
            return Ok(());
        }
        // If all instances wait for each other, the first outlasts the others and gets their memory.
        let is_first = !self.has_first_waiter.swap(true, Ordering::AcqRel);
        let deadline = Instant::now() + WAIT_TIMEOUT * if is_first { 2 } else { 1 };
        let result = loop {
            if try_take() {
                break Ok(());
            } else if (self.reclaim)() {
                continue;
            } else if Instant::now() >= deadline {
                break Err(MemoryInUse);
            }
            std::thread::sleep(RETRY_INTERVAL);
        };
        self.has_first_waiter.fetch_and(!is_first, Ordering::AcqRel);
        result
    }
}

/// The bytes that one instance has taken. Dropping this gives them back.
pub(super) struct MemoryCharge {
    shared: Arc<SharedMemory>,
    bytes: AtomicU64,
}

impl MemoryCharge {
    pub fn new(shared: &Arc<SharedMemory>, bytes: u64) -> Result<Arc<Self>, MemoryInUse> {
        shared.take(bytes)?;
        Ok(Arc::new(Self { shared: shared.clone(), bytes: bytes.into() }))
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.shared.available.fetch_add(*self.bytes.get_mut(), Ordering::AcqRel);
    }
}

/// Decides whether the memories and tables of one instance may grow.
///
/// Growth beyond the instance's own limit fails, and the guest can handle that. Growth that would
/// succeed at another time traps, so that the client gets a 503 and not the guest's own error.
pub(super) struct MemoryLimiter {
    pub charge: Arc<MemoryCharge>,
    /// The number of bytes by which the instance may still grow.
    pub remaining: u64,
}

impl MemoryLimiter {
    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let bytes = bytes as u64;
        let Some(remaining) = self.remaining.checked_sub(bytes) else { return Ok(false) };
        self.charge.shared.take(bytes)?;
        self.charge.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.remaining = remaining;
        Ok(true)
    }
}

impl wasmtime::ResourceLimiter for MemoryLimiter {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(maximum.is_none_or(|maximum| desired <= maximum)
            && self.grow(desired.saturating_sub(current))?)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        Ok(maximum.is_none_or(|maximum| desired <= maximum)
            && self.grow(desired.saturating_sub(current).saturating_mul(size_of::<usize>()))?)
    }
}

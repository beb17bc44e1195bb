//! Shares the task's memory among the instances and their responses, so that they cannot cause an OOM kill together.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::{Duration, Instant};

use hyper::body::Bytes;

/// How long an instance waits for other instances to release memory.
const WAIT_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);
/// A chunk of a response up to this size fits in the memory that each request has set aside.
const SMALL_CHUNK: usize = 64 << 10;
/// Wasmtime buffers this many chunks of a response, each of up to this size.
const BUFFERED_CHUNKS: u64 = 2;
const MAX_CHUNK: u64 = 1 << 20;

/// The most bytes of a response that Wasmtime buffers for an instance with `memory` bytes. A guest
/// fills those buffers without asking, so they count as part of its instance.
pub(super) fn response_buffers(memory: u64) -> u64 {
    BUFFERED_CHUNKS * memory.min(MAX_CHUNK)
}

/// The error that ends a request when other requests have the memory that it needs.
#[derive(Debug, thiserror::Error)]
#[error("the other instances use the task's memory")]
pub(super) struct MemoryInUse;

/// The bytes that all instances of a server may still take.
pub(super) struct SharedMemory {
    /// This is negative while responses use `response_reserve`.
    available: AtomicI64,
    response_reserve: i64,
    has_first_waiter: AtomicBool,
    /// Drops one idle instance, or returns `false` if there is none.
    reclaim: Box<dyn Fn() -> bool + Send + Sync>,
}

fn signed(bytes: u64) -> i64 {
    bytes.try_into().unwrap_or(i64::MAX)
}

impl SharedMemory {
    /// The instances share `bytes`. The buffers of responses share those and `response_reserve`.
    pub fn new(
        bytes: u64,
        response_reserve: u64,
        reclaim: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (available, reclaim) = (signed(bytes).into(), Box::new(reclaim));
        let response_reserve = signed(response_reserve);
        Arc::new(Self { available, response_reserve, has_first_waiter: false.into(), reclaim })
    }

    /// Takes `bytes` if at least `floor` bytes remain afterwards.
    fn try_take(&self, bytes: i64, floor: i64) -> bool {
        let subtract = |available: i64| available.checked_sub(bytes).filter(|rest| *rest >= floor);
        self.available.fetch_update(Ordering::AcqRel, Ordering::Acquire, subtract).is_ok()
    }

    /// Counts a chunk of a response for as long as its connection holds it. This does not
    /// wait, because the chunk exists already.
    pub fn charge_chunk(self: &Arc<Self>, chunk: Bytes) -> Result<Bytes, MemoryInUse> {
        if chunk.len() <= SMALL_CHUNK {
            return Ok(chunk);
        }
        let bytes = signed(chunk.len() as u64);
        if !self.try_take(bytes, -self.response_reserve) {
            return Err(MemoryInUse);
        }
        let _charge = MemoryCharge { shared: self.clone(), bytes: bytes.into() };
        Ok(Bytes::from_owner(ChargedChunk { chunk, _charge }))
    }

    /// Takes `bytes`. This may block, which delays only the request that runs on this thread.
    fn take(&self, bytes: i64) -> Result<(), MemoryInUse> {
        let try_take = || bytes == 0 || self.try_take(bytes, 0);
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

/// The bytes that one instance or one chunk has taken. Dropping this gives them back.
pub(super) struct MemoryCharge {
    shared: Arc<SharedMemory>,
    bytes: AtomicI64,
}

impl MemoryCharge {
    pub fn new(shared: &Arc<SharedMemory>, bytes: u64) -> Result<Arc<Self>, MemoryInUse> {
        let bytes = signed(bytes);
        shared.take(bytes)?;
        Ok(Arc::new(Self { shared: shared.clone(), bytes: bytes.into() }))
    }

    /// Takes `bytes` more. This may block, as creating a charge does.
    pub fn add(&self, bytes: u64) -> Result<(), MemoryInUse> {
        self.shared.take(signed(bytes))?;
        self.bytes.fetch_add(signed(bytes), Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.shared.available.fetch_add(*self.bytes.get_mut(), Ordering::AcqRel);
    }
}

struct ChargedChunk {
    chunk: Bytes,
    _charge: MemoryCharge,
}

impl AsRef<[u8]> for ChargedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.chunk
    }
}

/// Decides whether the memories and tables of one instance may grow.
///
/// Growth beyond the instance's own limit fails, and the guest can handle that. Growth that would
/// succeed at another time traps, so that the client gets a 503 and not the guest's own error.
pub(super) struct MemoryLimiter {
    pub charge: Arc<MemoryCharge>,
    /// The most bytes that the instance may have, and the bytes that it has.
    pub limit: u64,
    pub used: u64,
}

impl MemoryLimiter {
    fn grow(&mut self, bytes: usize) -> wasmtime::Result<bool> {
        let used = self.used.saturating_add(bytes as u64);
        if used > self.limit {
            return Ok(false);
        }
        self.charge.add(bytes as u64 + response_buffers(used) - response_buffers(self.used))?;
        self.used = used;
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

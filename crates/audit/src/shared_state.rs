//! The flags and counters that a task's Wasm processes share with each other and with the audit
//! recorder, in shared memory.
//!
//! A guest that has escaped from Wasm can write all of them, so the recorder uses the values that
//! it reads here only as counts.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

#[derive(Debug, Default)]
#[repr(C)]
struct Fields {
    /// Nonzero while allowed operations are recorded too.
    tracing: AtomicU64,
    /// Nonzero once the task has been tainted.
    tainted: AtomicU64,
    /// The number of events that could not be sent to the recorder.
    dropped: AtomicU64,
    /// The number of repeated events that a gate has counted but not sent yet.
    deferred: AtomicU64,
}

/// A task's shared flags and counters, mapped into this process.
#[derive(Debug)]
pub struct SharedState(Backing);

#[derive(Debug)]
enum Backing {
    Private(Fields),
    Shared(NonNull<Fields>),
}

// SAFETY: The pointer refers only to atomics, and stays valid until the `SharedState` is dropped.
unsafe impl Send for SharedState {}
// SAFETY: All access through the pointer is atomic, so threads can share it.
unsafe impl Sync for SharedState {}

/// Creates a state that is private to this process.
impl Default for SharedState {
    fn default() -> Self {
        Self(Backing::Private(Fields::default()))
    }
}

impl SharedState {
    /// Creates the memfd for a new shared state. Its size is sealed, because shrinking it would
    /// cause a fault in every process that has it mapped.
    pub(crate) fn allocate() -> io::Result<OwnedFd> {
        let memory = rustix::fs::memfd_create(
            "wasmlsm-shared-state",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&memory, size_of::<Fields>() as u64)?;
        rustix::fs::fcntl_add_seals(
            &memory,
            SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
        )?;
        Ok(memory)
    }

    /// Maps the memfd `memory`. The caller may close the descriptor afterwards.
    pub fn map(memory: impl AsFd) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK);
        if !is_sealed
            || usize::try_from(rustix::fs::fstat(&memory)?.st_size) != Ok(size_of::<Fields>())
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses the address, so no existing mapping is replaced.
        let address = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                size_of::<Fields>(),
                protection,
                MapFlags::SHARED,
                memory,
                0,
            )
        }?;
        Ok(Self(Backing::Shared(NonNull::new(address.cast()).ok_or(io::ErrorKind::Other)?)))
    }

    fn fields(&self) -> &Fields {
        match &self.0 {
            Backing::Private(fields) => fields,
            // SAFETY: The mapping is page-aligned, lives as long as `self` and cannot shrink. Every
            // bit pattern is a valid `Fields`, and other processes may modify atomics concurrently.
            Backing::Shared(fields) => unsafe { fields.as_ref() },
        }
    }

    /// Whether the task is being traced, in which case allowed operations are recorded too.
    pub fn is_tracing(&self) -> bool {
        self.fields().tracing.load(Ordering::Relaxed) != 0
    }

    /// Starts or stops tracing.
    pub fn set_tracing(&self, tracing: bool) {
        self.fields().tracing.store(tracing.into(), Ordering::SeqCst);
    }

    /// Whether any process of the task has been tainted.
    pub fn is_tainted(&self) -> bool {
        self.fields().tainted.load(Ordering::SeqCst) != 0
    }

    /// Marks the task as tainted. Returns true if it was not tainted before.
    pub fn taint(&self) -> bool {
        self.fields().tainted.swap(1, Ordering::SeqCst) == 0
    }

    /// Counts events that could not be sent to the recorder.
    pub fn count_dropped(&self, count: u64) {
        self.fields().dropped.fetch_add(count, Ordering::Relaxed);
    }

    /// Counts one repeated event that will be sent later. If the process dies before it sends the
    /// event, the event is reported as dropped.
    pub fn add_deferred(&self) {
        self.fields().deferred.fetch_add(1, Ordering::Relaxed);
    }

    /// Subtracts `count` deferred events, which the caller is about to send.
    pub fn subtract_deferred(&self, count: u64) {
        self.fields().deferred.fetch_sub(count, Ordering::Relaxed);
    }

    /// Returns the number of events lost since the last call. Once the task has ended, events that
    /// are still deferred count as lost.
    pub(crate) fn take_dropped(&self, task_has_ended: bool) -> u64 {
        let Fields { dropped, deferred, .. } = self.fields();
        let deferred = if task_has_ended { deferred.swap(0, Ordering::Relaxed) } else { 0 };
        dropped.swap(0, Ordering::Relaxed).saturating_add(deferred)
    }
}

impl Drop for SharedState {
    fn drop(&mut self) {
        if let Backing::Shared(fields) = self.0 {
            // SAFETY: This is the mapping that `map` created, and no reference to it outlives
            // `self`.
            let _ = unsafe { rustix::mm::munmap(fields.as_ptr().cast(), size_of::<Fields>()) };
        }
    }
}

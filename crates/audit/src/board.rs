//! A few words of memory that a task's Wasm processes share with each other and with the recorder.
//!
//! A guest that has escaped can write them all, so the recorder takes them for counts and no more.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

#[derive(Debug, Default)]
#[repr(C)]
struct Words {
    tracing: AtomicU64,
    tainted: AtomicU64,
    dropped: AtomicU64,
    unreported: AtomicU64,
}

/// The shared words, mapped into this process.
#[derive(Debug)]
pub struct Board(Home);

#[derive(Debug)]
enum Home {
    Private(Words),
    Shared(NonNull<Words>),
}

// SAFETY: the pointer is to atomics alone, and is valid until the board is dropped.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

/// One that is shared with nobody.
impl Default for Board {
    fn default() -> Self {
        Self(Home::Private(Words::default()))
    }
}

impl Board {
    /// The memory of a new board. Nobody can change its size, which would fault those who map it.
    pub(crate) fn allocate() -> io::Result<OwnedFd> {
        let memory = rustix::fs::memfd_create(
            "wasmlsm-board",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&memory, size_of::<Words>() as u64)?;
        rustix::fs::fcntl_add_seals(
            &memory,
            SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL,
        )?;
        Ok(memory)
    }

    /// Maps `memory`, which may then be closed.
    pub fn map(memory: impl AsFd) -> io::Result<Self> {
        let is_sealed = rustix::fs::fcntl_get_seals(&memory)?.contains(SealFlags::SHRINK);
        if !is_sealed
            || usize::try_from(rustix::fs::fstat(&memory)?.st_size) != Ok(size_of::<Words>())
        {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no other mapping is replaced.
        let address = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                size_of::<Words>(),
                protection,
                MapFlags::SHARED,
                memory,
                0,
            )
        }?;
        Ok(Self(Home::Shared(NonNull::new(address.cast()).ok_or(io::ErrorKind::Other)?)))
    }

    fn words(&self) -> &Words {
        match &self.0 {
            Home::Private(words) => words,
            // SAFETY: the mapping is aligned to a page, lives as long as `self` and cannot shrink.
            // Any bits are a valid `Words`, and other processes may change atomics.
            Home::Shared(words) => unsafe { words.as_ref() },
        }
    }

    /// Whether allowed operations are to be recorded too.
    pub fn is_tracing(&self) -> bool {
        self.words().tracing.load(Ordering::Relaxed) != 0
    }

    /// Starts or stops that.
    pub fn set_tracing(&self, tracing: bool) {
        self.words().tracing.store(tracing.into(), Ordering::SeqCst);
    }

    /// Whether any process of the task has been tainted.
    pub fn is_tainted(&self) -> bool {
        self.words().tainted.load(Ordering::SeqCst) != 0
    }

    /// Taints the task, and returns whether it had not been.
    pub fn taint(&self) -> bool {
        self.words().tainted.swap(1, Ordering::SeqCst) == 0
    }

    /// Counts events that could not be sent.
    pub fn count_dropped(&self, count: u64) {
        self.words().dropped.fetch_add(count, Ordering::Relaxed);
    }

    /// Counts a repeat that will be sent later. If its process dies first, it counts as dropped.
    pub fn hold_back(&self) {
        self.words().unreported.fetch_add(1, Ordering::Relaxed);
    }

    /// Takes `count` repeats off that count.
    pub fn release(&self, count: u64) {
        self.words().unreported.fetch_sub(count, Ordering::Relaxed);
    }

    /// The events lost since the last call. At the task's end, those held back are among them.
    pub(crate) fn take_dropped(&self, has_ended: bool) -> u64 {
        let Words { dropped, unreported, .. } = self.words();
        let unreported = if has_ended { unreported.swap(0, Ordering::Relaxed) } else { 0 };
        dropped.swap(0, Ordering::Relaxed).saturating_add(unreported)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        if let Home::Shared(words) = self.0 {
            // SAFETY: this is the mapping that `map` made, and no reference to it outlives `self`.
            let _ = unsafe { rustix::mm::munmap(words.as_ptr().cast(), size_of::<Words>()) };
        }
    }
}

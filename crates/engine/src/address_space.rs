//! Fits a guest's memories into a process whose address space is limited (`RLIMIT_AS`).
//!
//! Wasmtime normally reserves over 4 GiB of address space for each memory, so that the code needs
//! no bounds checks. A process that cannot afford that needs other code, so the layout is chosen
//! before the module is compiled, and is part of the code cache's key.

use anyhow::{Result, ensure};
use rustix::process::Resource;
use wasmtime::{Config, ResourcesRequired};

/// The lowest limit under which memories are reserved in full. A server still has room for about a
/// dozen instances then.
const MIN_LIMIT_TO_RESERVE: u64 = 64 << 30;
const COMPACT_GUARD: u64 = 64 << 10;
/// How far a compact memory can grow before it has to move, unless [`room_to_grow`] gives it more.
const DEFAULT_ROOM_TO_GROW: u64 = 32 << 20;
const WASM_PAGE: u64 = 64 << 10;

/// How a guest's memories lie in its process's address space.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MemoryLayout {
    /// Each memory reserves all that it could address. This gives the fastest code.
    #[default]
    Reserved,
    /// Each memory maps only its size and some room to grow, and the code checks each access.
    Compact,
}

impl MemoryLayout {
    pub(crate) const ALL: [Self; 2] = [Self::Reserved, Self::Compact];

    /// The layout for a process whose soft `RLIMIT_AS` is `limit` bytes, if it has one.
    pub fn for_limit(limit: Option<u64>) -> Self {
        match limit {
            Some(bytes) if bytes < MIN_LIMIT_TO_RESERVE => Self::Compact,
            _ => Self::Reserved,
        }
    }

    /// The layout for this process and its children.
    pub fn of_this_process() -> Self {
        Self::for_limit(limit())
    }

    pub(crate) fn configure(self, config: &mut Config) {
        if self == Self::Compact {
            config
                .memory_reservation(0)
                .memory_guard_size(COMPACT_GUARD)
                .memory_reservation_for_growth(DEFAULT_ROOM_TO_GROW)
                .gc_heap_reservation(0)
                .gc_heap_guard_size(COMPACT_GUARD)
                .gc_heap_reservation_for_growth(DEFAULT_ROOM_TO_GROW);
        }
    }
}

fn limit() -> Option<u64> {
    rustix::process::getrlimit(Resource::As).current
}

/// The bytes of address space that this process can still map, or `None` if it has no limit.
///
/// The answer is found by trying, because a container need not have `/proc`.
pub(crate) fn available() -> Option<u64> {
    let (mut fits, mut too_much) = (0, limit()?);
    while too_much - fits > 1 << 20 {
        let middle = fits + (too_much - fits) / 2;
        *(if can_map(middle) { &mut fits } else { &mut too_much }) = middle;
    }
    Some(fits)
}

fn can_map(bytes: u64) -> bool {
    let Ok(length) = usize::try_from(bytes) else { return false };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses an unused range, and nothing but that range is unmapped.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), length, libc::PROT_NONE, flags, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, length) == 0
    }
}

/// How much room to give each compact memory of a process's only instance, whose stack takes
/// `stack` bytes.
///
/// A memory that moves is mapped twice for a moment, and so could never exceed half of the free
/// address space. The memories therefore share three quarters of it from the start, and the rest is
/// left to the host.
///
/// Fails if not even the stack and the initial memory fit.
pub(crate) fn room_to_grow(needs: Option<ResourcesRequired>, stack: u64) -> Result<u64> {
    let Some((needs, available)) = needs.zip(available()) else { return Ok(DEFAULT_ROOM_TO_GROW) };
    let initial = needs.max_initial_memory_size.unwrap_or(0).saturating_mul(WASM_PAGE);
    let needed = initial.saturating_add(stack);
    ensure!(
        needed < available,
        "its stack and its initial memory take {} MiB of address space, and the limit leaves {} MiB; \
         raise RLIMIT_AS (`ulimit -v`), or lower `wasm-stack`",
        needed.div_ceil(1 << 20),
        available >> 20
    );
    let share = (available - stack) / 4 * 3 / u64::from(needs.num_memories.max(1));
    Ok(share.saturating_sub(initial))
}

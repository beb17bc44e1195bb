//! Keeps glibc's allocator from retaining memory that an idle process does not need.

/// Makes all threads allocate from one arena. This suits a process whose threads are mostly idle.
pub fn share_among_threads() {
    // SAFETY: the call takes no pointer, and holds the allocator's own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Returns the heap's free pages to the kernel.
pub fn trim() {
    // SAFETY: the call releases only pages that no allocation uses, under the allocator's own
    // locks.
    unsafe { libc::malloc_trim(0) };
}

/// Makes the allocator return each large block to the kernel when it is freed. By default it stops
/// doing so for blocks of a size that it has seen freed, and keeps them in each thread's arena.
pub(crate) fn release_large_blocks() {
    // SAFETY: the call takes no pointer, and holds the allocator's own lock.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
}

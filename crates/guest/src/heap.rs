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

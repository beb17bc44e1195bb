//! Keeps the C library's allocator from holding memory that an idle process has no use for.

/// Has all threads allocate from one arena. It is for a process whose threads mostly wait.
pub fn share_among_threads() {
    // SAFETY: it takes two numbers, and the allocator's own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives the kernel back the pages that are free.
pub fn trim() {
    // SAFETY: it releases only what no allocation uses, under the allocator's own locks.
    unsafe { libc::malloc_trim(0) };
}

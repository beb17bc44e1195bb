//! Ends a process that is a fork of the shim or of `wasmlsm run`.

/// The exit status of a process whose workload could not be started.
pub const NOT_STARTED: i32 = 128;

/// Ends the process without running the exit handlers that it has inherited from its parent.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition, and may be called from a signal handler.
    unsafe { libc::_exit(status) }
}

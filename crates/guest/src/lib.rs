//! The processes that handle hostile Wasm, as the shim and `wasmlsm run` both make them: the one
//! that runs a [`Guest`], and the [`compiler`].

pub mod compiler;
pub mod descriptors;
mod guest;
pub mod heap;
mod invocation;
mod listener;
pub mod names;
mod provisions;
pub mod signals;

pub use guest::Guest;
pub use invocation::Invocation;
pub use provisions::{Lines, Provisions};

/// The exit status of a process whose workload could not be started.
pub const NOT_STARTED: i32 = 128;

/// Ends the process without running what its parent, of which it is a copy, has registered.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition, and may be called from a signal handler.
    unsafe { libc::_exit(status) }
}

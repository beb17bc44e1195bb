//! The gate: the policy check in front of each WASI file and network call.
//!
//! The gate runs in the guest's own process, inside the sandbox. The wrappers in [`crate::wasi`]
//! only translate a call's arguments. The gate asks the policy evaluator, and enforces its answer.
//!
//! # One denied `open`, step by step
//!
//! Suppose that a guest opens `/etc/shadow` for reading, and that no rule allows it.
//!
//! 1. **The call arrives.** The guest's libc turns the path into a preopened directory and a
//!    relative path. A module then calls `path_open` (`wasi/p1/open.rs`), and a component calls
//!    `open-at` (`wasi/p2/files.rs`, `wasi/p3/files.rs`). Each wrapper calls
//!    [`FileCall::check_open`] before Wasmtime sees the call, unless `plain_read.rs` has allowed it.
//! 2. **The path is resolved.** [`FileGate::resolve`] looks up the directory's path, and
//!    [`resolve::resolve`] walks the rest, following `..` and symlinks as the kernel would. The
//!    decision is therefore about the file that would be opened, however the guest spelled it.
//!    A path that leads into another preopen is first rewritten to start there (`route.rs`).
//! 3. **The policy decides.** `check_open` works out the rights that the open needs, here `READ`.
//!    [`FileCall::decide`] passes the path and the rights to the policy evaluator, along with which
//!    conditional rules are in effect: startup rules until the task is tainted, and function rules
//!    while their function is on the stack.
//! 4. **The denial is reported.** `decide` calls [`Reporter::report`], which writes the event as a
//!    line of JSON to a pipe. The audit recorder reads that pipe outside the sandbox (in the shim,
//!    for a container) and writes the audit log. Unless the policy sets `log=node`, the reporter
//!    also prints a `wasmlsm: …` line on the task's stderr, with the rule that would allow the
//!    call. Repeats are rate-limited and counted.
//! 5. **The guest gets `EACCES`.** `decide` returns `ErrorCode::Access`, so there is no
//!    [`files::Permit`] and the wrapper returns that error (`acces` in WASI 0.1, `access` in WASI
//!    0.2). Wasmtime is never called, the file is never opened, and the guest keeps running.
//!
//! Had the policy allowed the open, the wrapper would have called Wasmtime, passed the result to
//! [`FileGate::finish_call`], and recorded the new descriptor's path.
//!
//! # Landlock stands behind the gate
//!
//! Before any guest code runs, the process enters a Landlock ruleset that is built from the same
//! policy (in `crates/confine`). If the gate had a bug, if a file were swapped between the decision
//! and the call, or if the guest escaped from Wasm and called `openat` itself, the kernel would
//! still refuse to open `/etc/shadow`. The kernel's enforcement does not depend on the gate.
//!
//! The gate adds the explanation of each denial, and the rules that the kernel cannot express
//! exactly, such as function rules and host names. Where the kernel allows more file calls than the
//! policy does, or a task runs without Landlock, the gate is the only layer that enforces the
//! difference. It then takes extra care against races: see `Gate::is_sole_enforcer`.
//!
//! # Files
//!
//! | File | Job |
//! |---|---|
//! | `state.rs` | [`Gate`], the state that all of a task's checks share |
//! | `call_lock.rs` | Running file calls one at a time |
//! | `descriptors.rs`, `resolve.rs` | From a descriptor and a relative path to an absolute path |
//! | `route.rs`, `working_directory.rs` | Choosing the preopen at which a path starts |
//! | `files.rs` | Decisions on file calls |
//! | `plain_read.rs` | The same decision with fewer system calls, for the most common `open` |
//! | `outcome.rs`, `listing.rs`, `special_files.rs` | Completing a file call that was allowed |
//! | `standard_streams.rs` | `/dev/stdout` and its kin |
//! | `network.rs` | Decisions on sockets and addresses |
//! | `component.rs`, `outbound_filter.rs` | The narrower network access of one component of an application |
//! | `dns.rs`, `resolved_hosts.rs` | Decisions on host name lookups, and their results |
//! | `taint.rs` | Ending the startup rules |
//! | `covered.rs` | Reporting a call that fails because a mount covers its path |
//! | `reporter.rs`, `stderr_queue.rs` | Sending events to the audit recorder and to stderr |

mod call_lock;
mod component;
mod covered;
mod descriptors;
mod dns;
mod files;
mod listing;
mod network;
mod outbound_filter;
mod outcome;
mod plain_read;
mod reporter;
mod resolve;
mod resolved_hosts;
mod route;
mod special_files;
mod standard_streams;
mod state;
mod stderr_queue;
mod taint;
mod working_directory;

pub(crate) use call_lock::CallGuard;
pub(crate) use descriptors::{FileGate, PathAt};
pub(crate) use dns::{Host, LookupError};
pub(crate) use files::{FileCall, OpenRequest, Permit};
pub(crate) use listing::{DirectoryEntry, Listing, guest_inode};
pub use outbound_filter::{NetworkAccess, OutboundFilter};
pub(crate) use outcome::Outcome;
pub use reporter::Reporter;
pub(crate) use route::Route;
pub(crate) use standard_streams::StandardStream;
pub use state::Gate;

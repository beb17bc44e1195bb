//! The protocol in which the server sends a new process its sandbox, before any of the workload runs.
//!
//! The server, which is root, has the [`ServerEnd`] of a socket pair. The container's init, or an
//! exec'd process, has the [`ProcessEnd`] and runs as the spec's user. This code calls no other
//! directory of this crate.
//!
//! ```text
//! process                          server
//!   Hello ──────────────────────────▶  learns the pid, and prepares the sandbox
//!   ◀────────────────────── Configure
//!   Confined ───────────────────────▶  Create can return
//!   ◀────────────────────────── Start  (only for exec; libcontainer starts init)
//!   (closes the socket) ────────────▶  the workload is running
//! ```
//!
//! The process may send `Failed` in place of any of its steps. It closes its end before the first
//! instruction of the workload, so no message can come from the workload.

mod channel;
mod ends;
mod fd;
mod messages;

pub use ends::{ProcessEnd, ServerEnd};
pub use fd::PassedFd;
pub use messages::{Hello, SandboxConfig, WasmCode, WasmConfig, Workload};

//! Audit records: what a task did or was refused, from the verdict to the log, and from there to a
//! policy.
//!
//! ```text
//! gate or kernel ─► Judge ─► Event ─► Inbox ─► Recorder ─► log ─► learn
//!                                 └─► Teller ─► stderr ─────────────┘
//! ```

mod board;
mod event;
mod inbox;
mod judge;
pub mod learn;
pub mod log;
mod message;
mod recorder;
mod teller;
pub mod text;

pub use board::Board;
pub use event::{Event, Identity, Layer, Op, Record, VERSION, Verdict};
pub use inbox::{Inbox, Outlet};
pub use judge::{Judge, NetCall, Ruling, Witness};
pub use recorder::Recorder;
pub use teller::Teller;

/// Has a folder `TASK@NAMESPACE` for each running task, with [`TRACE_SOCKET`] in it.
pub const TRACEABLE: &str = "/run/wasmlsm/tasks";
/// Whoever connects to it has the task's allowed operations recorded too.
pub const TRACE_SOCKET: &str = "trace";
/// Beside it, the task's [`Identity`] in JSON.
pub const TRACE_IDENTITY: &str = "identity.json";

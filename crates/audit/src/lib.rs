//! Audit records: they describe what a task did or was denied, are written to the task's stderr and
//! audit log, and can be turned back into a policy.
//!
//! This crate decides nothing. [`wasmlsm_policy::evaluator`] does that, and an [`Event`] describes
//! the result. Events have two sources:
//!
//! - The gate, which is the policy check in front of each WASI call. It runs in the guest's
//!   process, builds events with [`DescribeDecision`], and sends them through an [`EventSender`].
//! - The kernel, which reports on native code. The shim turns those reports into events with a
//!   [`KernelEventMapper`].
//!
//! ```text
//! gate ─► EventSender ─► EventReceiver ─┬─► Recorder ─────► audit log ─┬─► learn ─► policy
//! kernel ─► KernelEventMapper ──────────┘                              │
//! denials from either source ─────────────► DenialLogger ─► stderr ────┘
//! ```

mod channel;
mod denial_logger;
mod deprecated;
mod describe;
mod event;
mod hints;
mod kernel_events;
pub mod learn;
pub mod log;
mod message;
mod recorder;
mod shared_state;
mod suggest;
pub mod text;

pub use channel::{EventReceiver, EventSender};
pub use denial_logger::DenialLogger;
pub use deprecated::*;
pub use describe::DescribeDecision;
pub use event::{Event, Identity, Layer, Op, Record, VERSION};
pub use kernel_events::KernelEventMapper;
pub use recorder::Recorder;
pub use shared_state::SharedState;
pub use suggest::FileHistory;
pub use wasmlsm_policy::evaluator::Verdict;

/// The directory that has a subdirectory `TASK@NAMESPACE` for each running task that can be traced.
pub const TRACE_DIRECTORY: &str = "/run/wasmlsm/tasks";
/// The socket in a task's trace directory. While a client is connected to it, the task's allowed
/// operations are recorded too.
pub const TRACE_SOCKET: &str = "trace";
/// The file in a task's trace directory that contains the task's [`Identity`] as JSON.
pub const TRACE_IDENTITY: &str = "identity.json";
/// The file in the trace directory of a pod's task that lists the task's rules, with one
/// [`wasmlsm_policy::origins::Entry`] as JSON on each line.
pub const TASK_POLICY: &str = "policy.jsonl";

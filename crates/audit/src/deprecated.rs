//! The former names of public items, kept so that code which uses them still compiles.

#![allow(deprecated, missing_docs)]

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use wasmlsm_policy::evaluator::NetCall;
use wasmlsm_policy::evaluator::{Decision, Evaluator};
use wasmlsm_policy::rule::{HostName, IpcKind, Protocol};
use wasmlsm_policy::{FileAccess, FileOp, FileVerdict, Holds, NetOp, NetVerdict, Policy, Watched};

use crate::log::Run;
use crate::{
    DenialLogger, DescribeDecision, Event, EventReceiver, EventSender, KernelEventMapper, Recorder,
    SharedState,
};

#[deprecated(note = "renamed to `SharedState`")]
pub type Board = SharedState;
#[deprecated(note = "renamed to `EventReceiver`")]
pub type Inbox = EventReceiver;
#[deprecated(note = "renamed to `EventSender`")]
pub type Outlet = EventSender;
#[deprecated(note = "renamed to `DenialLogger`")]
pub type Teller = DenialLogger;
#[deprecated(note = "renamed to `KernelEventMapper`")]
pub type Witness = KernelEventMapper;
#[deprecated(note = "renamed to `Decision`")]
pub type Ruling<V> = Decision<V>;
#[deprecated(note = "renamed to `TRACE_DIRECTORY`")]
pub const TRACEABLE: &str = crate::TRACE_DIRECTORY;

/// A wrapper rather than an alias, because existing callers build events with it without importing
/// [`DescribeDecision`].
#[deprecated(note = "renamed to `Evaluator`")]
#[derive(Debug)]
pub struct Judge(Evaluator);

impl Deref for Judge {
    type Target = Evaluator;

    fn deref(&self) -> &Evaluator {
        &self.0
    }
}

impl From<Judge> for Evaluator {
    fn from(judge: Judge) -> Self {
        judge.0
    }
}

impl Judge {
    pub fn new(policy: &Policy, files: FileAccess, watched: Watched) -> Self {
        Self(Evaluator::new(policy, files, watched))
    }

    pub fn file_event(
        &self,
        operation: FileOp<'_>,
        decision: &Decision<FileVerdict>,
        is_active: Holds<'_>,
    ) -> Event {
        self.0.file_event(operation, decision, is_active)
    }

    pub fn address_event(&self, call: NetCall<'_>, decision: &Decision<NetVerdict>) -> Event {
        self.0.address_event(call, decision)
    }

    #[deprecated(note = "renamed to `evaluate_file`")]
    pub fn file(&self, operation: FileOp<'_>, is_active: Holds<'_>) -> Decision<FileVerdict> {
        self.0.evaluate_file(operation, is_active)
    }

    #[deprecated(note = "renamed to `evaluate_address`")]
    pub fn address(&self, call: NetCall<'_>, tainted: bool) -> Decision<NetVerdict> {
        self.0.evaluate_address(call, tainted)
    }

    #[deprecated(note = "renamed to `socket_event`")]
    pub fn socket(&self, protocol: Protocol) -> Event {
        self.0.socket_event(protocol)
    }

    #[deprecated(note = "renamed to `lookup_event`")]
    pub fn lookup(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event {
        self.0.lookup_event(name, port, tainted)
    }

    #[deprecated(note = "renamed to `is_audit_mode`")]
    pub fn is_on_trial(&self) -> bool {
        self.0.is_audit_mode()
    }

    #[deprecated(note = "renamed to `taint_rule_evaded_by`")]
    pub fn taint_left_by(&self, operation: FileOp<'_>) -> Option<String> {
        self.0.taint_rule_evaded_by(operation)
    }
}

impl KernelEventMapper {
    #[deprecated(note = "renamed to `map_file`")]
    pub fn file(
        &self,
        operation: FileOp<'_>,
        error: Option<i32>,
        state: &SharedState,
    ) -> (Option<Event>, Option<Event>) {
        self.map_file(operation, error, state)
    }

    #[deprecated(note = "renamed to `map_address`")]
    pub fn address(
        &self,
        operation: NetOp,
        protocol: Protocol,
        address: SocketAddr,
        error: Option<i32>,
        state: &SharedState,
    ) -> (Option<Event>, Option<Event>) {
        self.map_address(operation, protocol, address, error, state)
    }

    #[deprecated(note = "renamed to `map_ipc`")]
    pub fn ipc(kind: IpcKind) -> Option<Event> {
        Self::map_ipc(kind)
    }
}

impl SharedState {
    #[deprecated(note = "renamed to `add_deferred`")]
    pub fn hold_back(&self) {
        self.add_deferred();
    }

    #[deprecated(note = "renamed to `subtract_deferred`")]
    pub fn release(&self, count: u64) {
        self.subtract_deferred(count);
    }
}

impl EventReceiver {
    #[deprecated(note = "renamed to `shared_state`")]
    pub fn board(&self) -> &SharedState {
        self.shared_state()
    }
}

impl DenialLogger {
    #[deprecated(note = "renamed to `try_reserve_line`")]
    pub fn may_speak(&mut self) -> bool {
        self.try_reserve_line()
    }

    #[deprecated(note = "renamed to `log`")]
    pub fn tell(&mut self, event: &Event, write_line: impl FnMut(&str)) {
        self.log(event, write_line);
    }

    #[deprecated(note = "renamed to `count_suppressed`")]
    pub fn missed(&mut self, count: u64) {
        self.count_suppressed(count);
    }
}

impl Recorder {
    #[deprecated(note = "renamed to `create_log`")]
    pub fn create(&mut self) -> io::Result<&Path> {
        self.create_log()
    }

    #[deprecated(note = "renamed to `reset_deduplication`")]
    pub fn forget(&mut self) {
        self.reset_deduplication();
    }

    #[deprecated(note = "renamed to `flush_and_throttle`")]
    pub fn settle(&mut self, work_started: Instant) -> Duration {
        self.flush_and_throttle(work_started)
    }

    #[deprecated(note = "renamed to `next_flush_at`")]
    pub fn due(&self) -> Option<Instant> {
        self.next_flush_at()
    }
}

impl Event {
    #[deprecated(note = "renamed to `to_taint_event`")]
    pub fn tainting(&self, rule: String) -> Self {
        self.to_taint_event(rule)
    }

    #[deprecated(note = "renamed to `start_messages`")]
    pub fn announcements(&self) -> impl Iterator<Item = String> {
        self.start_messages()
    }
}

impl Run {
    #[deprecated(note = "renamed to `from_directory`")]
    pub fn at(directory: PathBuf) -> Option<Self> {
        Self::from_directory(directory)
    }

    #[deprecated(note = "renamed to `directory`")]
    pub fn folder(&self) -> &Path {
        self.directory()
    }
}

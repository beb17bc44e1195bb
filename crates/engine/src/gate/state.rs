//! The [`Gate`] type, with the state that all of a task's checks share. The checks themselves are
//! in the sibling modules.

use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Once, OnceLock};

use wasmlsm_audit::FileHistory;
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{AuditContext, FileAccess, NetAccess, Policy, Rules};

use super::call_lock::{CallGuard, CallLock};
use super::outbound_filter::OutboundFilter;
use super::reporter::Reporter;
use super::resolved_hosts::ResolvedHosts;
use crate::connection_pool::ConnectionPool;
use crate::functions::Functions;
use crate::lookup::Resolver;
use crate::review::ReviewClient;

/// The policy check in front of each WASI file and network call of one task.
///
/// One `Gate` is shared by all the instances of a component. In an application each component has
/// one, and they share what is in an `Arc`. The module documentation of `gate` follows a denied
/// `open` through it.
#[derive(Debug)]
pub struct Gate {
    /// Answers whether the task's policy allows an operation.
    pub(super) evaluator: Arc<Evaluator>,
    /// Present for a component of an application.
    pub(super) outbound: Option<Arc<dyn OutboundFilter>>,
    /// What the guest has done to its files, on which the rules that denials suggest depend.
    pub(super) file_history: Arc<FileHistory>,
    /// Finds the functions that have function rules on the guest's stack.
    pub(super) functions: Functions,
    pub(super) taint_hook: Arc<TaintHook>,
    /// Keeps a concurrent request from moving a file between a decision and the call that the
    /// decision allows. See [`Self::serializes_file_calls`].
    file_call_lock: Arc<CallLock>,
    pub(super) resolver: Option<Arc<Resolver>>,
    pub(super) resolved_hosts: Arc<ResolvedHosts>,
    /// The idle connections of outgoing HTTP requests. The gate owns them because the taint closes
    /// them.
    pub(super) idle_connections: Arc<ConnectionPool>,
    pub(super) reporter: Reporter,
    /// Whether the kernel would allow some file call that the gate denies, as it does under
    /// function rules or without Landlock. Nothing would then catch a race, so the gate runs file
    /// calls one at a time.
    pub(super) is_sole_enforcer: bool,
    /// Set if the task is under review and must reserve disk space before it writes.
    review: OnceLock<Arc<ReviewClient>>,
}

impl Gate {
    /// Creates a gate that enforces `files` and `network`, with no startup, taint or function
    /// rules. Without a `resolver`, every host name lookup fails.
    pub fn new(
        files: FileAccess,
        network: NetAccess,
        resolver: Option<Resolver>,
        reporter: Reporter,
    ) -> Self {
        let [allow, deny] =
            [network.allow, network.deny].map(|net| Rules { net, ..Rules::default() });
        let evaluator = Evaluator::new(
            &Policy { allow, deny, ..Policy::default() },
            files,
            AuditContext::default(),
        );
        Self::with_evaluator(evaluator, Functions::default(), resolver, reporter)
    }

    /// Creates a gate that enforces the rules of `evaluator`. `functions` locates the functions
    /// that its function rules name. Without a `resolver`, every host name lookup fails.
    pub fn with_evaluator(
        evaluator: Evaluator,
        functions: Functions,
        resolver: Option<Resolver>,
        reporter: Reporter,
    ) -> Self {
        let (taint_hook, file_call_lock, resolved_hosts, review) = Default::default();
        let is_sole_enforcer = evaluator.files().is_stricter_than_kernel();
        Self {
            evaluator: Arc::new(evaluator),
            outbound: None,
            file_history: Arc::default(),
            functions,
            taint_hook,
            file_call_lock,
            resolver: resolver.map(Arc::new),
            resolved_hosts,
            idle_connections: Arc::default(),
            reporter,
            is_sole_enforcer,
            review,
        }
    }

    /// Creates the gate of the component `name`, which enforces the same rules and also `outbound`.
    pub(crate) fn for_component(
        &self,
        name: &str,
        functions: Functions,
        outbound: Arc<dyn OutboundFilter>,
    ) -> Self {
        Self {
            evaluator: self.evaluator.clone(),
            outbound: Some(outbound),
            file_history: self.file_history.clone(),
            functions,
            taint_hook: self.taint_hook.clone(),
            file_call_lock: self.file_call_lock.clone(),
            resolver: self.resolver.clone(),
            resolved_hosts: self.resolved_hosts.clone(),
            idle_connections: self.idle_connections.clone(),
            reporter: self.reporter.for_component(name),
            is_sole_enforcer: self.is_sole_enforcer,
            review: self.review.clone(),
        }
    }

    /// Makes the gate reserve disk space before each write, from the process that runs
    /// [`review::serve`](crate::review::serve) on the other end of `socket`.
    ///
    /// Call this before the guest runs. Only the first call has an effect.
    pub fn reserve_from(&self, socket: UnixStream) {
        self.review.get_or_init(|| Arc::new(ReviewClient::new(socket)));
    }

    /// The client that reserves disk space, if the task is under review.
    pub(crate) fn review(&self) -> Option<&Arc<ReviewClient>> {
        self.review.get()
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    /// Whether file calls must run one at a time, so that no other call can change the file system
    /// between a decision and the call that it allows.
    pub(crate) fn serializes_file_calls(&self) -> bool {
        self.is_sole_enforcer || self.review.get().is_some()
    }

    /// Takes the file call lock, if this gate serializes file calls. The caller must keep the guard
    /// from before the decision until the call has returned.
    pub(crate) async fn lock_file_calls(&self) -> Option<CallGuard<'_>> {
        if self.serializes_file_calls() { Some(self.file_call_lock.lock().await) } else { None }
    }

    /// Whether allowed calls are recorded too, which is so in audit mode and while the task is
    /// being traced.
    pub(super) fn records_allowed_calls(&self) -> bool {
        self.evaluator.is_audit_mode() || self.reporter.shared_state().is_tracing()
    }
}

/// The function that drops the startup rules in the kernel. It runs at most once.
#[derive(Default)]
pub(super) struct TaintHook(pub Option<(Once, Box<dyn Fn() + Send + Sync>)>);

impl fmt::Debug for TaintHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TaintHook").field(&self.0.as_ref().map(|(once, _)| once)).finish()
    }
}

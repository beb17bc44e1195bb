//! Taints the task, which ends its startup rules.
//!
//! The taint flag is in the memory page that all of the task's processes share, and the gate reads
//! it before each decision. The kernel has its own copy of the startup rules. Each process drops
//! that copy through a hook, as soon as the call that caused the taint no longer needs it.

use std::sync::{Arc, Once};

use wasmlsm_audit::{Event, Op};

use super::state::{Gate, TaintHook};
use crate::connection_pool::ConnectionPool;

impl Gate {
    /// Makes the gate call `hook` once, after the task has been tainted. The hook drops the startup
    /// rules in the kernel, and must not return if it fails.
    pub fn when_tainted(mut self, hook: impl Fn() + Send + Sync + 'static) -> Self {
        self.taint_hook = Arc::new(TaintHook(Some((Once::new(), Box::new(hook)))));
        self
    }

    /// Returns whether this process or another has tainted the task. If so, the taint hook has run
    /// by the time this returns, and the idle connections from before the taint are closed.
    pub(crate) fn sync_taint(&self) -> bool {
        let is_tainted = self.reporter.shared_state().is_tainted();
        if let Some((once, hook)) = self.taint_hook.0.as_ref().filter(|_| is_tainted) {
            once.call_once(hook);
        }
        if is_tainted {
            self.idle_connections.close_untainted();
        }
        is_tainted
    }

    /// The idle connections of outgoing HTTP requests. If the task is tainted, none of them is from
    /// before the taint.
    pub(crate) fn idle_connections(&self) -> &ConnectionPool {
        self.sync_taint();
        &self.idle_connections
    }

    /// Sets the taint flag and, if it was not set before, reports `event`.
    ///
    /// This does not run the taint hook, because the call that causes the taint has not been made
    /// yet and may need a startup rule.
    pub(super) fn taint(&self, event: impl FnOnce() -> Event) {
        if self.reporter.shared_state().taint() {
            self.reporter.report(Op::Taint, event);
        }
    }

    /// Taints an HTTP server that has startup rules. The server calls this before each request.
    pub(crate) fn taint_by_request(&self) {
        if self.evaluator.has_startup_rules() {
            self.taint(|| Event { note: Some("the first request".into()), ..Event::of(Op::Taint) });
            self.sync_taint();
        }
    }

    /// Whether the policy has startup rules. An HTTP server then creates an instance before the
    /// first request taints the task.
    pub(crate) fn has_startup_rules(&self) -> bool {
        self.evaluator.has_startup_rules()
    }
}

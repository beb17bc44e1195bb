//! Tainting: the gate's own state is on the task's board, and the kernel is told as soon as can be.

use std::fmt;
use std::sync::Once;

use wasmlsm_audit::{Event, Op};

use super::Gate;

/// What takes the `startup` rules away in the kernel.
#[derive(Default)]
pub(super) struct Lock(Option<(Once, Box<dyn Fn() + Send + Sync>)>);

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lock").field(&self.0.as_ref().map(|(once, _)| once)).finish()
    }
}

impl Gate {
    /// Has the gate call `lock` once the task is tainted. If that fails, it must not return.
    pub fn when_tainted(self, lock: impl Fn() + Send + Sync + 'static) -> Self {
        Self { lock: Lock(Some((Once::new(), Box::new(lock)))), ..self }
    }

    /// Whether the task is tainted, by this process or another. If so, the kernel knows from now on.
    pub(crate) fn check_taint(&self) -> bool {
        let is_tainted = self.reporter.board().is_tainted();
        if let Some((once, lock)) = self.lock.0.as_ref().filter(|_| is_tainted) {
            once.call_once(lock);
        }
        is_tainted
    }

    /// The call that taints is still to be made, perhaps by a `startup` rule, so the kernel is not
    /// told yet.
    pub(super) fn taint(&self, event: impl FnOnce() -> Event) {
        if self.reporter.board().taint() {
            self.reporter.report(Op::Taint, event);
        }
    }

    /// For an HTTP server, before each request.
    pub(crate) fn taint_by_request(&self) {
        if self.judge.has_startup_rules() {
            self.taint(|| Event { note: Some("the first request".into()), ..Event::of(Op::Taint) });
            self.check_taint();
        }
    }

    /// Whether a server should make an instance before its first request, which taints.
    pub(crate) fn has_startup_rules(&self) -> bool {
        self.judge.has_startup_rules()
    }
}

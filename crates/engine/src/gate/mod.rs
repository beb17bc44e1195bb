//! The one place that every WASI file and network call passes.
//!
//! [`p1`] and [`p2`] only translate calls; [`files`], [`network`] and [`names`] judge them.

mod descriptors;
mod files;
mod names;
mod network;
pub(crate) mod p1;
pub(crate) mod p2;
mod reporter;
mod taint;
mod target;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

pub(crate) use descriptors::FileGate;
pub use reporter::Reporter;
use wasmlsm_audit::Judge;
use wasmlsm_policy::{FileAccess, NetAccess, Policy, Rules, Watched};

use crate::Functions;
use crate::lookup::Resolver;
use crate::review;

/// The rules of one task, and where its events are told.
#[derive(Debug)]
pub struct Gate {
    judge: Judge,
    functions: Functions,
    lock: taint::Lock,
    /// Where only the gate holds a rule, no other request may move a file between a verdict and its call.
    turn: tokio::sync::Mutex<()>,
    resolver: Option<Resolver>,
    resolved: names::Resolved,
    reporter: Reporter,
    /// Whether the kernel would let through a file call that the gate denies. The gate then
    /// remembers no directory, and lets no call run between a decision and its own call.
    is_only_layer: bool,
    review: OnceLock<Arc<review::Channel>>,
}

impl Gate {
    /// A gate that holds these rules. Without a `resolver`, no name has an address.
    pub fn new(
        files: FileAccess,
        network: NetAccess,
        resolver: Option<Resolver>,
        reporter: Reporter,
    ) -> Self {
        let [allow, deny] =
            [network.allow, network.deny].map(|net| Rules { net, ..Rules::default() });
        let judge =
            Judge::new(&Policy { allow, deny, ..Policy::default() }, files, Watched::default());
        Self::of(judge, Functions::default(), resolver, reporter)
    }

    /// A gate that holds the rules of `judge`, whose function rules are for `functions`.
    pub fn of(
        judge: Judge,
        functions: Functions,
        resolver: Option<Resolver>,
        reporter: Reporter,
    ) -> Self {
        let (lock, turn, resolved, review) = Default::default();
        let is_only_layer = judge.files().is_conditional();
        Self { judge, functions, lock, turn, resolver, resolved, reporter, is_only_layer, review }
    }

    /// Has the gate reserve disk space from the process that [serves](review::serve) `socket`.
    ///
    /// Call it before the guest runs. Only the first call has an effect.
    pub fn reserve_from(&self, socket: UnixStream) {
        self.review.get_or_init(|| Arc::new(review::Channel::new(socket)));
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.reporter
    }

    /// Whether no other file call may run between a decision and its call.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.is_only_layer || self.review.get().is_some()
    }

    /// To be held from the verdict on a file call to its end.
    async fn turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        if self.is_exclusive() { Some(self.turn.lock().await) } else { None }
    }

    /// Whether what is allowed is recorded too.
    fn records_everything(&self) -> bool {
        self.judge.is_on_trial() || self.reporter.board().is_tracing()
    }
}

//! The rules of a pod's ephemeral containers, which `kubectl debug` adds while the pod runs.
//!
//! Such a container has another image and none of the pod's volumes, and is usually a native
//! program. Rules that were written for the pod's own containers would therefore keep it from
//! starting. They are adapted here, in ways that never grant more.

use crate::Policy;
use crate::rule::Address;

/// Stands for every ephemeral container in a key of the form `KEY.CONTAINER`. It is also the name of
/// the policy that such a container gets if it has no rules of its own.
pub const DEBUGGER: &str = "debugger";

/// Whether `container` is a name that `kubectl debug` makes up.
pub(crate) fn is_generated_name(container: &str) -> bool {
    let is_random = |c| "bcdfghjklmnpqrstvwxz2456789".contains(c);
    let suffix = container.strip_prefix("debugger-");
    suffix.is_some_and(|suffix| suffix.len() == 5 && suffix.chars().all(is_random))
}

impl Policy {
    /// Makes the path of every file rule optional, for a policy that applies to containers that it
    /// was not written for.
    pub(crate) fn make_paths_optional(&mut self) {
        let Self { allow, deny, audit, startup, taint, functions, .. } = self;
        let sections = [allow, deny, audit, startup, taint].map(|rules| &mut rules.fs);
        for rule in sections.into_iter().chain(functions.values_mut()).flatten() {
            rule.optional = true;
        }
    }

    /// Prepares the policy for a native program. If all its grants are
    /// [inherited](Self::has_inherited_grants), those that only a Wasm guest can use are left out.
    pub fn for_native_program(mut self) -> Self {
        if self.has_inherited_grants {
            self.functions.clear();
            self.allow.net.retain(|rule| !matches!(rule.address, Address::Name(_)));
            // The taint rules have no effect other than to end the startup rules.
            (self.startup, self.taint) = Default::default();
            self.trial = self.trial.map(|trial| Box::new(trial.for_native_program()));
        }
        self
    }
}

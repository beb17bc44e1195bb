//! Looks up a policy by name, among the built-in policies and those that the node provides.

use crate::diagnostic::{Source, suggest};
use crate::rule::{SpannedText, is_policy_name};
use crate::{Diagnostics, Policy};

/// A source of named policies other than the built-in ones, such as the node's policy directory.
pub trait Library {
    /// Returns the policy called `name`, if there is one. `name` never contains `/`.
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics>;

    /// The names of all policies in the library.
    fn names(&self) -> Vec<String>;

    /// The resource that `name` selects, such as `SandboxPolicy team-a/web`. It is `None` for a
    /// built-in policy and for one of the node's files.
    fn origin(&self, _name: &str) -> Option<String> {
        None
    }
}

/// An empty library, with which only the built-in policies can be named.
#[derive(Debug, Clone, Copy)]
pub struct BuiltIn;

impl Library for BuiltIn {
    fn find(&self, _name: &str) -> Result<Option<Policy>, Diagnostics> {
        Ok(None)
    }

    fn names(&self) -> Vec<String> {
        Vec::new()
    }
}

/// Finds the policy called `name`, trying the built-in policies first.
///
/// An error points at `span` of `source`, or at the name itself if `span` is `None`.
pub(crate) fn look_up(
    library: &dyn Library,
    name: &str,
    source: &std::sync::Arc<Source>,
    span: Option<std::ops::Range<usize>>,
) -> Result<Policy, Diagnostics> {
    let (text, name) = (SpannedText::new(name), name.trim());
    let mut error = if !is_policy_name(name) {
        let help = "give a name, or put a document in `wasmlsm.io/policy-inline`";
        text.error(format!("`{name}` is not the name of a policy"), help)
    } else if let Some(policy) =
        Policy::built_in(name).map_or_else(|| library.find(name), |policy| Ok(Some(policy)))?
    {
        return Ok(policy);
    } else {
        let names = library.names();
        let known = Policy::BUILT_IN.into_iter().chain(names.iter().map(String::as_str));
        text.error(format!("no policy is called `{name}` on this node"), suggest(name, known))
    };
    error.span = span.unwrap_or(error.span);
    Err(Diagnostics(vec![error.within(source)]))
}

//! Policies by name.

use crate::diagnostic::{Source, suggest};
use crate::rule::{Text, is_policy_name};
use crate::{Diagnostics, Policy};

/// Where the policies that are not built in come from.
pub trait Library {
    /// The policy called `name`, which has no `/` in it, if there is one.
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics>;

    /// What they are all called.
    fn names(&self) -> Vec<String>;
}

/// A library with nothing in it.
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

/// The policy that `name`, at `span` of `source`, stands for.
pub(crate) fn look_up(
    library: &dyn Library,
    name: &str,
    source: &std::sync::Arc<Source>,
    span: Option<std::ops::Range<usize>>,
) -> Result<Policy, Diagnostics> {
    let (text, name) = (Text::new(name), name.trim());
    let mut fault = if !is_policy_name(name) {
        let help = "give a name, or put a document in `wasmlsm.io/policy-inline`";
        text.fault(format!("`{name}` is not the name of a policy"), help)
    } else if let Some(policy) =
        Policy::built_in(name).map_or_else(|| library.find(name), |own| Ok(Some(own)))?
    {
        return Ok(policy);
    } else {
        let names = library.names();
        let known = Policy::BUILT_IN.into_iter().chain(names.iter().map(String::as_str));
        text.fault(format!("no policy is called `{name}` on this node"), suggest(name, known))
    };
    fault.span = span.unwrap_or(fault.span);
    Err(Diagnostics(vec![fault.within(source)]))
}

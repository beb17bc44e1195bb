//! Helpers that the unit tests of this crate share.

use wasmlsm_confine::node::PolicyDirectory;
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{NetAccess, Request};

/// Returns the network access of a task whose only annotation is `net-allow=rule`.
pub fn network_access(rule: Option<&str>) -> NetAccess {
    let annotations = rule.map(|rule| ("wasmlsm.io/net-allow", rule));
    let request = Request::parse(annotations, None, &PolicyDirectory::default()).unwrap();
    NetAccess::of(&Config::default().admit(request, None).unwrap())
}

//! The lines that follow a denial. They say that some rules never took effect, or what the user
//! must know in order to add the suggested rule.

use wasmlsm_policy::image::{ImagePolicy, UnacceptedPolicy};
use wasmlsm_policy::rule::{Address, FileRule, HostName, NetRule, parse_list};
use wasmlsm_policy::{NetOp, NetVerdict, PREFIX, Policy, printable};

use crate::{Event, Op};

/// The hints that have not been printed yet. Each is printed at most once.
#[derive(Debug)]
pub(crate) struct Hints {
    /// Whether the task belongs to a pod and has no annotation, which containerd may have dropped.
    may_have_lost_annotations: bool,
    has_default_rules: bool,
    ignored_image_policy: Option<Box<UnacceptedPolicy>>,
}

impl Hints {
    pub fn new(policy: &Policy) -> Self {
        let ignored_image_policy = match &policy.image_policy {
            ImagePolicy::Ignored(ignored) => Some(ignored.clone()),
            ImagePolicy::Absent | ImagePolicy::Accepted => None,
        };
        Self {
            may_have_lost_annotations: policy.in_pod && !policy.annotated,
            has_default_rules: policy.has_default_rules,
            ignored_image_policy,
        }
    }

    /// Returns the lines to print after `denial`.
    pub fn take_for(&mut self, denial: &Event) -> impl Iterator<Item = String> + use<> {
        let ignored = self.ignored_image_policy.take_if(|policy| would_allow(policy, denial));
        let image_hint = ignored.map(|policy| {
            let remedy = match policy.is_forbidden {
                true => {
                    "this node forbids `image-policy=accept`; give the rules as annotations".into()
                }
                false => format!(
                    "it is ignored; read it with `wasmlsm check IMAGE.tar`, and accept it with the \
                     annotation {PREFIX}image-policy=accept"
                ),
            };
            format!("the image's policy would have allowed that, but {remedy}")
        });
        let annotation_hint = std::mem::take(&mut self.may_have_lost_annotations).then(|| {
            format!(
                "this task has no {PREFIX} annotation. If its pod has, containerd did not pass it on: \
                 add \"{PREFIX}*\" to `pod_annotations` of this runtime in containerd's configuration"
            )
        });
        let would_lose_default =
            denial.allow.is_some() && std::mem::take(&mut self.has_default_rules);
        let default_hint = would_lose_default.then(|| {
            "this task has the node's default policy, which an allow rule replaces; give the task \
             those of the default's rules that it needs as well"
                .to_owned()
        });
        let flag_hint = denial.flag.as_ref().map(|flag| {
            format!("that rule is for the policy document; as a flag, write --{}", printable(flag))
        });
        [flag_hint, image_hint, annotation_hint, default_hint].into_iter().flatten()
    }
}

/// Whether `policy` has the rules that `denial` lacked. A denial that a deny rule or the node has
/// caused suggests no rule, and no policy would have prevented it.
fn would_allow(policy: &UnacceptedPolicy, denial: &Event) -> bool {
    let has_advice = denial.note.as_deref().is_some_and(|note| note.starts_with("allow with "));
    match (denial.op, denial.allow.as_deref().and_then(|allow| allow.split_once('='))) {
        (_, Some(("fs-allow", rules))) => would_allow_files(policy, rules),
        (Op::Socket, _) if has_advice => {
            denial.protocol.is_some_and(|protocol| policy.network().uses(protocol))
        }
        (Op::Lookup, _) if has_advice => {
            let name = denial.address.as_deref().and_then(HostName::new);
            name.is_some_and(|name| policy.network().allows_lookup(&name))
        }
        (_, Some(("net-allow", rule))) => would_allow_address(policy, denial, rule) == Some(true),
        _ => false,
    }
}

fn would_allow_files(policy: &UnacceptedPolicy, suggested: &str) -> bool {
    let rules = parse_list::<FileRule>(suggested);
    // An operation needs only a few rules. A longer list is forged, and would only cost time.
    (1..=8).contains(&rules.len())
        && rules.iter().all(|parsed| {
            parsed.as_ref().is_ok_and(|(rule, _)| policy.grants(rule.path.as_path(), rule.rights()))
        })
}

/// `suggested` is the rule that the denial suggests, which has the host name if the guest used one.
fn would_allow_address(policy: &UnacceptedPolicy, denial: &Event, suggested: &str) -> Option<bool> {
    let operation = match denial.op {
        Op::Connect => NetOp::Connect,
        Op::Listen => NetOp::Listen,
        _ => NetOp::Bind,
    };
    let names = match parse_list::<NetRule>(suggested).pop()?.ok()?.0.address {
        Address::Name(name) => vec![name],
        Address::Any | Address::Net(_) => Vec::new(),
    };
    let address = denial.address.as_deref()?.parse().ok()?;
    let verdict = policy.network().evaluate_resolved(operation, denial.protocol?, address, &names);
    Some(verdict == NetVerdict::Allowed)
}

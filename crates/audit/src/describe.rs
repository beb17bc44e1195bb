//! Builds the audit event that describes a decision of the policy evaluator: what the task did,
//! which rule decided, and which rule would allow the operation.
//!
//! The texts in this file are stored in audit logs, and `wasmlsm learn` parses some of them.

use std::path::Path;

use wasmlsm_policy::evaluator::{Decision, Evaluator, NetCall};
use wasmlsm_policy::rule::{FileRule, HostName, NetRule, Protocol};
use wasmlsm_policy::{FileOp, FileVerdict, IsActive, NetAccess, NetOp, NetVerdict, Rights, When};

use crate::{Event, Op, Verdict};

const CEILING_NOTE: &str = "this node allows it to no task, in audit mode either";

/// Adds the methods that build audit events to [`Evaluator`], whose crate knows nothing of events.
///
/// The events have no [`layer`](Event::layer) yet, because only the caller knows what enforced the
/// decision.
pub trait DescribeDecision {
    /// The event for a file operation. `decision` is the result of [`Evaluator::evaluate_file`] for
    /// the same `operation` and `is_active`.
    fn file_event(
        &self,
        operation: FileOp<'_>,
        decision: &Decision<FileVerdict>,
        is_active: IsActive<'_>,
    ) -> Event;

    /// The event for `call`, for which [`Evaluator::evaluate_address`] has returned `decision`.
    fn address_event(&self, call: NetCall<'_>, decision: &Decision<NetVerdict>) -> Event;

    /// Evaluates the creation of a socket, and returns the event, which contains the verdict.
    fn socket_event(&self, protocol: Protocol) -> Event;

    /// Evaluates the lookup of a host name, and returns the event, which contains the verdict.
    /// `port` is used only in the suggested rule.
    fn lookup_event(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event;
}

impl DescribeDecision for Evaluator {
    fn file_event(
        &self,
        operation: FileOp<'_>,
        decision: &Decision<FileVerdict>,
        is_active: IsActive<'_>,
    ) -> Event {
        let files = self.requested_rules().files();
        let guest_path =
            |path| Some(self.watched().guest_path(path).to_string_lossy().into_owned());
        let needs =
            operation.required_rights().map(|(path, rights)| (path, rights - files.implicit(path)));
        let mut event = Event {
            path: guest_path(operation.path()),
            verdict: Some(decision.verdict),
            needs: fs_allow_annotation(self, needs),
            ..Event::of(Op::of(operation))
        };
        if let FileOp::Rename { to, .. } | FileOp::Link { to, .. } = operation {
            event.to = guest_path(to);
        }
        match &decision.why {
            FileVerdict::Allowed => {
                let rule = operation
                    .required_rights()
                    .find_map(|(path, rights)| files.rule_for(path, rights, is_active));
                event.rule = rule.map(|(_, rule)| rule.into());
            }
            FileVerdict::Lacks(missing) => {
                let missing = || missing.iter().map(|(path, rights)| (&**path, *rights));
                event.allow = fs_allow_annotation(self, missing());
                let is_inactive = |when| !is_active(when);
                if let Some((when, rule)) =
                    missing().find_map(|(path, rights)| files.rule_for(path, rights, &is_inactive))
                {
                    let reason =
                        if when == When::Startup { "has ended" } else { "is for another function" };
                    (event.rule, event.note) =
                        (Some(rule.into()), Some(format!("`{rule}` {reason}")));
                }
            }
            FileVerdict::Excepted(reason) => {
                // A reason in backticks is the text of a rule. Any other reason is a description.
                match reason.strip_prefix('`').and_then(|rule| rule.strip_suffix('`')) {
                    Some(rule) => event.rule = Some(rule.into()),
                    None => event.note = Some(format!("{reason} forbids it")),
                }
                event.needs.take_if(|_| decision.verdict == Verdict::Denied);
            }
            FileVerdict::Apart(directory) => {
                event.note = Some("within one volume".into());
                event.allow = fs_allow_annotation(self, [(&**directory, Rights::REFER)]);
            }
            FileVerdict::Gains(rights) => {
                let path = operation.path();
                event.allow = fs_allow_annotation(self, [(path.parent().unwrap_or(path), *rights)]);
            }
        }
        explain_ceiling_denial(self, event)
    }

    fn address_event(&self, call: NetCall<'_>, decision: &Decision<NetVerdict>) -> Event {
        let NetCall { operation, protocol, address, names } = call;
        let op = match operation {
            NetOp::Connect => Op::Connect,
            NetOp::Bind => Op::Bind,
            NetOp::Listen => Op::Listen,
        };
        let narrowest_rule = NetRule::narrowest_for(operation, protocol, address, names);
        let mut event = Event {
            protocol: Some(protocol),
            address: Some(address.to_string()),
            verdict: Some(decision.verdict),
            needs: Some(format!("net-allow={narrowest_rule}")),
            ..Event::of(op)
        };
        let requested = self.requested_rules();
        let (before_taint, after_taint) = (requested.network(false), requested.network(true));
        let find_rule = |access: &NetAccess, key: &str| {
            let rule = access.allow.iter().find(|rule| call.is_matched_by(rule))?;
            Some(format!("{key}={rule}"))
        };
        // A rule that applies only before the taint is a startup rule.
        let matching_rule =
            find_rule(after_taint, "net-allow").or_else(|| find_rule(before_taint, "startup.net"));
        match &decision.why {
            NetVerdict::Allowed => event.rule = matching_rule,
            NetVerdict::Lacks(rule) => {
                event.allow = Some(format!("net-allow={rule}"));
                event.note = matching_rule.as_ref().map(|rule| format!("`{rule}` has ended"));
                event.rule = matching_rule;
            }
            NetVerdict::Excepted(rule) => {
                event.rule = Some(format!("net-deny={rule}"));
                event.needs.take_if(|_| decision.verdict == Verdict::Denied);
            }
        }
        explain_ceiling_denial(self, event)
    }

    fn socket_event(&self, protocol: Protocol) -> Event {
        let verdict = self.evaluate_socket(protocol);
        let advice = format!(
            "allow with net-allow=connect {protocol} ADDRESS:PORT, or bind {protocol} ADDRESS:PORT"
        );
        Event { protocol: Some(protocol), ..event_with_advice(self, Op::Socket, verdict, advice) }
    }

    fn lookup_event(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event {
        let verdict = self.evaluate_lookup(name, tainted);
        let deciding_rules = match verdict {
            Verdict::Denied => self.network(false),
            _ => self.requested_rules().network(false),
        };
        let port = port.map_or("PORT".into(), |port| port.to_string());
        let advice = format!("allow with net-allow=connect tcp {name}:{port}");
        let mut event = event_with_advice(self, Op::Lookup, verdict, advice);
        event.address = Some(name.to_string());
        if let Some(rule) = deciding_rules.exception_for(name).filter(|_| event.is_denial()) {
            (event.rule, event.note) = (Some(format!("net-deny={rule}")), None);
        }
        event
    }
}

/// The annotation `fs-allow=RULES` that grants `needs`, or `None` if no right is needed.
fn fs_allow_annotation<'a>(
    evaluator: &Evaluator,
    needs: impl IntoIterator<Item = (&'a Path, Rights)>,
) -> Option<String> {
    let rule = |(path, rights): (_, Rights)| {
        FileRule::text_for(&evaluator.watched().rule_path(path), rights.with_implied())
    };
    let rules: Vec<_> =
        needs.into_iter().filter(|(_, rights)| !rights.is_empty()).map(rule).collect();
    (!rules.is_empty()).then(|| format!("fs-allow={}", rules.join(";")))
}

/// Replaces the suggested rule of a denial in audit mode with a note. In that mode only the node
/// denies operations, so no rule in the task's policy would help.
fn explain_ceiling_denial(evaluator: &Evaluator, mut event: Event) -> Event {
    if evaluator.is_audit_mode() && event.verdict == Some(Verdict::Denied) && event.allow.is_some()
    {
        (event.allow, event.needs, event.note) = (None, None, Some(CEILING_NOTE.into()));
    }
    event
}

/// The event for creating a socket or looking up a host name. These operations have no port, so
/// `advice` is not a complete rule, and it goes in the event's `note` rather than in `allow`.
fn event_with_advice(evaluator: &Evaluator, op: Op, verdict: Verdict, advice: String) -> Event {
    let note = match verdict {
        Verdict::Allowed => None,
        Verdict::Denied if evaluator.is_audit_mode() => Some(CEILING_NOTE.into()),
        _ => Some(advice),
    };
    Event { verdict: Some(verdict), note, ..Event::of(op) }
}

impl Event {
    /// The event that records that this operation tainted the task, because it matched `rule`.
    pub fn to_taint_event(&self, rule: String) -> Self {
        let (path, address, function) =
            (self.path.clone(), self.address.clone(), self.function.clone());
        let (rule, note) = (Some(rule), Some(self.action()));
        Self { path, address, function, rule, note, layer: self.layer, ..Self::of(Op::Taint) }
    }
}

impl Op {
    /// The name under which `operation` appears in a record.
    pub fn of(operation: FileOp<'_>) -> Self {
        match operation {
            FileOp::Use { rights, .. } if rights.intersects(Rights::WRITE | Rights::APPEND) => {
                Self::Write
            }
            FileOp::Use { rights, .. } if rights.contains(Rights::TRUNCATE) => Self::Truncate,
            FileOp::Use { rights, .. }
                if rights.intersects(Rights::REMOVE_FILE | Rights::REMOVE_DIR) =>
            {
                Self::Remove
            }
            FileOp::Use { rights, .. } if rights.intersects(Rights::CHANGE) => Self::Write,
            FileOp::Use { rights, .. } if rights.contains(Rights::EXECUTE) => Self::Execute,
            FileOp::Use { rights, .. } if rights.contains(Rights::LIST) => Self::List,
            FileOp::Use { .. } => Self::Read,
            FileOp::Create { .. } => Self::Create,
            FileOp::Remove { .. } => Self::Remove,
            FileOp::Rename { .. } => Self::Rename,
            FileOp::Link { .. } => Self::Link,
            FileOp::SetTimes { .. } => Self::SetTimes,
        }
    }
}

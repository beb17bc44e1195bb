//! Builds the audit event that describes a decision of the policy evaluator: what the task did,
//! which rule decided, and which rule would allow the operation.
//!
//! The texts in this file are stored in audit logs, and `wasmlsm learn` parses some of them.

use std::path::Path;

use wasmlsm_policy::edit::is_within;
use wasmlsm_policy::evaluator::{Decision, Evaluator, NetCall};
use wasmlsm_policy::path::{INTERFACE_DIRECTORY, KERNEL_DIRECTORIES};
use wasmlsm_policy::rule::{Address, FileRule, HostName, IpcKind, Protocol};
use wasmlsm_policy::{FileOp, FileVerdict, IsActive, NetAccess, NetOp, NetVerdict, Rights, When};

use crate::suggest::files::FileRequest;
use crate::suggest::network::{self, Base};
use crate::suggest::{FileHistory, Suggestion, ipc};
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
    ) -> Event {
        self.file_event_after(&FileHistory::default(), operation, decision, is_active)
    }

    /// Like [`Self::file_event`], for a task with `history`. The event's rules then name no file
    /// that the task has created.
    fn file_event_after(
        &self,
        history: &FileHistory,
        operation: FileOp<'_>,
        decision: &Decision<FileVerdict>,
        is_active: IsActive<'_>,
    ) -> Event;

    /// The event for `call`, for which [`Evaluator::evaluate_address`] has returned `decision`.
    fn address_event(&self, call: NetCall<'_>, decision: &Decision<NetVerdict>) -> Event;

    /// Evaluates the creation of a socket, and returns the event, which contains the verdict.
    fn socket_event(&self, protocol: Protocol) -> Event;

    /// The event for the netlink socket through which `getifaddrs` lists the network interfaces.
    fn interface_event(&self, verdict: Verdict) -> Event;

    /// Evaluates the lookup of a host name, and returns the event, which contains the verdict.
    /// `port` is used only in the suggested rule.
    fn lookup_event(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event;

    /// The event for an IPC operation that the kernel has denied.
    fn ipc_event(&self, op: Op, kind: IpcKind) -> Event;
}

impl DescribeDecision for Evaluator {
    fn file_event_after(
        &self,
        history: &FileHistory,
        operation: FileOp<'_>,
        decision: &Decision<FileVerdict>,
        is_active: IsActive<'_>,
    ) -> Event {
        let files = self.requested_rules().files();
        let guest_path =
            |path| Some(self.watched().guest_path(path).to_string_lossy().into_owned());
        let request = FileRequest { evaluator: self, history, operation };
        let mut event = Event {
            path: guest_path(operation.path()),
            verdict: Some(decision.verdict),
            needs: request.needs(),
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
                let is_inactive = |when| !is_active(when);
                if let Some((when, rule)) =
                    missing().find_map(|(path, rights)| files.rule_for(path, rights, &is_inactive))
                {
                    let reason =
                        if when == When::Startup { "has ended" } else { "is for another function" };
                    (event.rule, event.note) =
                        (Some(rule.into()), Some(format!("`{rule}` {reason}")));
                }
                event.advise(request.advice(&Vec::from_iter(missing())));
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
                event.advise(request.advice(&[(directory, Rights::REFER)]));
            }
            FileVerdict::Gains(rights) => {
                let path = operation.path();
                event.advise(request.advice(&[(path.parent().unwrap_or(path), *rights)]));
            }
        }
        // Audit mode hides the kernel's file systems from a Wasm guest until a rule names them.
        match is_within(operation.path(), &KERNEL_DIRECTORIES) {
            true => event,
            false => explain_ceiling_denial(self, event),
        }
    }

    fn address_event(&self, call: NetCall<'_>, decision: &Decision<NetVerdict>) -> Event {
        let NetCall { operation, protocol, address, .. } = call;
        let op = match operation {
            NetOp::Connect => Op::Connect,
            NetOp::Bind => Op::Bind,
            NetOp::Listen => Op::Listen,
        };
        let mut event = Event {
            protocol: Some(protocol),
            address: Some(address.to_string()),
            verdict: Some(decision.verdict),
            needs: network::for_address(self, call, Base::Empty).ok().map(|rule| rule.annotation),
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
            NetVerdict::Lacks(_) => {
                event.note = matching_rule.as_ref().map(|rule| format!("`{rule}` has ended"));
                event.rule = matching_rule;
                event.advise(network::for_address(self, call, Base::Requested));
            }
            NetVerdict::Excepted(rule) => {
                event.rule = Some(format!("net-deny={rule}"));
                event.needs.take_if(|_| decision.verdict == Verdict::Denied);
            }
        }
        explain_ceiling_denial(self, event)
    }

    fn socket_event(&self, protocol: Protocol) -> Event {
        let rule = |base| {
            let rule = network::for_socket(self, protocol, base)?;
            let address = if rule.address == Address::Any { "*" } else { "ADDRESS" };
            let advice = format!(
                "allow with net-allow=connect {protocol} {address}:PORT, or bind {protocol} \
                 {address}:PORT; to have the next denial name them, "
            );
            Ok((advice, format!("net-allow={rule}")))
        };
        let event = event_with_advice(self, Op::Socket, self.evaluate_socket(protocol), rule);
        Event { protocol: Some(protocol), ..event }
    }

    fn interface_event(&self, verdict: Verdict) -> Event {
        let directory = Path::new(INTERFACE_DIRECTORY);
        let accepted =
            self.watched().hints.acceptance.accepted_path(directory, directory, Rights::LIST);
        let rule =
            accepted.map(|_| format!("fs-allow={}", FileRule::text_for(directory, Rights::LIST)));
        let mut event = Event {
            path: Some(INTERFACE_DIRECTORY.into()),
            verdict: Some(verdict),
            needs: rule.clone().ok(),
            note: Some("getifaddrs lists the interfaces through a netlink socket".into()),
            ..Event::of(Op::List)
        };
        if event.is_denial() {
            event.advise(rule.map(|annotation| Suggestion {
                annotation,
                notes: Vec::new(),
                flag: None,
            }));
        }
        event
    }

    fn lookup_event(&self, name: &HostName, port: Option<u16>, tainted: bool) -> Event {
        let verdict = self.evaluate_lookup(name, tainted);
        let deciding_rules = match verdict {
            Verdict::Denied => self.network(false),
            _ => self.requested_rules().network(false),
        };
        let rule = |base| {
            let rule = network::for_lookup(self, name, port, base)?;
            let advice = (rule == network::for_host(name, None)).then(|| {
                format!(
                    "allow with net-allow=connect tcp {name}:PORT if you know the port; if not, "
                )
            });
            Ok((advice.unwrap_or_default(), format!("net-allow={rule}")))
        };
        let mut event = event_with_advice(self, Op::Lookup, verdict, rule);
        event.address = Some(name.to_string());
        let exception = deciding_rules
            .exception_for(name)
            .filter(|rule| event.is_denial() && port.is_none_or(|port| rule.ports.contains(&port)));
        if let Some(rule) = exception {
            (event.rule, event.note) = (Some(format!("net-deny={rule}")), None);
            (event.allow, event.needs) = (None, None);
        }
        event
    }

    fn ipc_event(&self, op: Op, kind: IpcKind) -> Event {
        let mut event = Event { verdict: Some(Verdict::Denied), ..Event::of(op) };
        event.advise(ipc::for_kind(&self.watched().hints, kind));
        event
    }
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

/// The event for creating a socket or looking up a host name. These operations may have no port, so
/// `rule` returns advice on a narrower rule together with the annotation that is certain to work.
fn event_with_advice(
    evaluator: &Evaluator,
    op: Op,
    verdict: Verdict,
    rule: impl Fn(Base) -> Result<(String, String), String>,
) -> Event {
    let mut event = Event { verdict: Some(verdict), ..Event::of(op) };
    match verdict {
        // The gate builds this event for every such call, so it must cost little.
        Verdict::Allowed if !evaluator.is_audit_mode() => return event,
        Verdict::Allowed => {}
        Verdict::Denied if evaluator.is_audit_mode() => {
            return Event { note: Some(CEILING_NOTE.into()), ..event };
        }
        _ => match rule(Base::Requested) {
            Ok((advice, annotation)) => {
                event.note = Some(format!("{advice}allow with {annotation}"));
                event.allow = Some(annotation);
            }
            Err(reason) => event.advise(Err(reason)),
        },
    }
    Event { needs: rule(Base::Empty).ok().map(|(_, annotation)| annotation), ..event }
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

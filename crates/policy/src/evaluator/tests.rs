//! The evaluator's decisions, on rules whose paths need not exist.

use std::path::Path;

use super::{Decision, Evaluator, NetCall, Verdict};
use crate::document::{self, Format};
use crate::rule::{HostName, Protocol};
use crate::{AuditContext, FileAccess, FileKind, FileOp, FileVerdict, NetOp, Policy, Rights, When};

/// File rules that each grant rights on a directory, and whose text is that directory's path.
fn file_rules(rules: &[(&str, Rights, When)]) -> FileAccess {
    let mut files = FileAccess::default();
    for (path, rights, when) in rules {
        files.allow_when(Path::new(path), FileKind::Dir, *rights, *when, path);
    }
    files
}

fn readable(directory: &str) -> FileAccess {
    file_rules(&[(directory, Rights::READ, When::Always)])
}

fn file_evaluator(files: FileAccess, watched: AuditContext) -> Evaluator {
    Evaluator::new(&Policy::default(), files, watched)
}

fn network_evaluator(yaml: &str) -> Evaluator {
    let policy = document::parse("test", yaml, Format::Yaml, None).unwrap();
    Evaluator::new(&policy, FileAccess::default(), AuditContext::default())
}

fn open(evaluator: &Evaluator, path: &str, rights: Rights) -> Decision<FileVerdict> {
    evaluator.evaluate_file(FileOp::Use { path: Path::new(path), rights }, &|_| true)
}

fn tcp(operation: NetOp, address: &str) -> NetCall<'static> {
    NetCall { operation, protocol: Protocol::Tcp, address: address.parse().unwrap(), names: &[] }
}

#[test]
fn an_open_is_denied_with_the_right_that_no_rule_grants() {
    let evaluator = file_evaluator(readable("/data"), AuditContext::default());
    let allowed = open(&evaluator, "/data/file", Rights::READ);
    assert_eq!((allowed.verdict, allowed.is_notable()), (Verdict::Allowed, false));

    let denied = open(&evaluator, "/etc/passwd", Rights::READ);
    assert_eq!((denied.verdict, denied.is_notable()), (Verdict::Denied, true));
    assert_eq!(denied.why, FileVerdict::Lacks(vec![("/etc/passwd".into(), Rights::READ)]));
    assert_eq!(open(&evaluator, "/data/file", Rights::WRITE).verdict, Verdict::Denied);
}

#[test]
fn an_exception_overrides_an_allow_rule() {
    let mut files = readable("/data");
    files.deny(Path::new("/data/key"), Rights::READ, "the exception".into());
    let evaluator = file_evaluator(files, AuditContext::default());
    let denied = open(&evaluator, "/data/key", Rights::READ);
    assert_eq!(denied.verdict, Verdict::Denied);
    assert_eq!(denied.why, FileVerdict::Excepted("the exception".into()));
    assert_eq!(open(&evaluator, "/data/file", Rights::READ).verdict, Verdict::Allowed);
}

#[test]
fn audit_mode_records_the_tasks_rules_and_still_enforces_the_ceiling() {
    let watched = AuditContext { trial: Some(readable("/data/in")), ..AuditContext::default() };
    let evaluator = file_evaluator(readable("/data"), watched);
    let verdict = |path| open(&evaluator, path, Rights::READ).verdict;
    assert!(evaluator.is_audit_mode());
    assert_eq!(verdict("/data/in/file"), Verdict::Allowed);
    assert_eq!(verdict("/data/other"), Verdict::WouldDeny);
    assert_eq!(verdict("/etc/passwd"), Verdict::Denied);
}

#[test]
fn a_startup_file_rule_applies_only_while_it_is_active() {
    let files = file_rules(&[("/config", Rights::READ, When::Startup)]);
    let evaluator = file_evaluator(files, AuditContext::default());
    let read = FileOp::Use { path: Path::new("/config/file"), rights: Rights::READ };
    assert_eq!(evaluator.evaluate_file(read, &|_| true).verdict, Verdict::Allowed);
    let after_taint = |when| when != When::Startup;
    assert_eq!(evaluator.evaluate_file(read, &after_taint).verdict, Verdict::Denied);
}

#[test]
fn only_an_open_that_goes_ahead_taints_and_an_audit_rule_grants_nothing() {
    let watched =
        AuditContext { audit: readable("/"), taint: readable("/"), ..AuditContext::default() };
    let evaluator = file_evaluator(readable("/data"), watched);
    let allowed = open(&evaluator, "/data/file", Rights::READ);
    assert_eq!((allowed.verdict, allowed.taint.as_deref()), (Verdict::Allowed, Some("/")));
    assert!(allowed.is_notable());
    let denied = open(&evaluator, "/etc/passwd", Rights::READ);
    assert_eq!((denied.verdict, denied.taint), (Verdict::Denied, None));
}

#[test]
fn a_rename_evades_a_taint_rule_only_if_it_leaves_the_rules_directory() {
    let watched = AuditContext { taint: readable("/uploads"), ..AuditContext::default() };
    let evaluator = file_evaluator(FileAccess::default(), watched);
    let rename_to = |to: &str| {
        let (from, to) = (Path::new("/uploads/file"), Path::new(to));
        let rename = FileOp::Rename { from, to, kind: FileKind::Regular, replaces: None };
        evaluator.taint_rule_evaded_by(rename)
    };
    assert_eq!(rename_to("/tmp/file").as_deref(), Some("/uploads"));
    assert_eq!(rename_to("/uploads/renamed"), None);
}

#[test]
fn after_the_taint_a_socket_bound_at_startup_may_listen_but_no_new_one_may_bind() {
    let evaluator = network_evaluator(
        "{startup: {net: ['bind tcp 127.0.0.1:8080']}, taint: {net: ['connect tcp *:443']}}",
    );
    let verdict = |operation, tainted| {
        evaluator.evaluate_address(tcp(operation, "127.0.0.1:8080"), tainted).verdict
    };
    assert_eq!(verdict(NetOp::Bind, false), Verdict::Allowed);
    assert_eq!(verdict(NetOp::Bind, true), Verdict::Denied);
    assert_eq!(verdict(NetOp::Listen, true), Verdict::Allowed);
}

#[test]
fn a_socket_or_a_lookup_needs_a_rule_for_its_protocol_or_host_name() {
    let evaluator = network_evaluator("{allow: {net: ['connect tcp api.example.com:443']}}");
    assert_eq!(evaluator.evaluate_socket(Protocol::Tcp), Verdict::Allowed);
    assert_eq!(evaluator.evaluate_socket(Protocol::Udp), Verdict::Denied);
    let lookup = |name| evaluator.evaluate_lookup(&HostName::new(name).unwrap(), false);
    assert_eq!(lookup("api.example.com"), Verdict::Allowed);
    assert_eq!(lookup("other.example.com"), Verdict::Denied);
}

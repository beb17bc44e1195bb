//! Tests of the events that describe decisions, and of the bytes that their records are stored as.

use std::path::Path;

use wasmlsm_audit::{DescribeDecision, Identity, KernelEventMapper, Layer, Record, SharedState};
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{AuditContext, FileAccess, FileKind, FileOp, Policy, Rights, When};

/// An evaluator whose only rule allows reading `/data`.
fn evaluator() -> Evaluator {
    let mut files = FileAccess::default();
    files.allow_when(
        Path::new("/data"),
        FileKind::Dir,
        Rights::READ,
        When::Always,
        "fs-allow=/data:R",
    );
    Evaluator::new(&Policy::default(), files, AuditContext::default())
}

fn read(path: &str) -> FileOp<'_> {
    FileOp::Use { path: Path::new(path), rights: Rights::READ }
}

#[test]
fn an_allowed_open_names_its_rule_and_a_denied_open_suggests_one() {
    let evaluator = evaluator();
    let message = |path| {
        let decision = evaluator.evaluate_file(read(path), &|_| true);
        evaluator.file_event(read(path), &decision, &|_| true).to_string()
    };
    assert_eq!(message("/data/a"), "allowed reading /data/a; by `fs-allow=/data:R`");
    assert_eq!(message("/etc/a"), "denied reading /etc/a; allow with fs-allow=/etc/a:R");
}

#[test]
fn a_kernel_denial_is_attributed_to_landlock_only_if_the_rules_explain_it() {
    let (mapper, state) = (KernelEventMapper::new(evaluator(), false), SharedState::default());
    let denied = Some(rustix::io::Errno::ACCESS.raw_os_error());
    let layer = |path| mapper.map_file(read(path), denied, &state).0.unwrap().layer;
    assert_eq!(layer("/etc/a"), Some(Layer::Landlock));
    assert_eq!(layer("/data/a"), Some(Layer::Kernel));
    assert_eq!(mapper.map_file(read("/data/a"), None, &state), (None, None));
}

#[test]
fn a_record_is_stored_in_version_1_of_the_format() {
    let identity =
        Identity { namespace: "n".into(), pod: None, container: "c".into(), task: "t".into() };
    let record = Record { time: "T".into(), ..Record::new(identity, crate::read("/a")) };
    let expected = concat!(
        r#"{"version":1,"time":"T","namespace":"n","container":"c","task":"t","op":"read","#,
        r#""path":"/a","verdict":"would-deny","layer":"gate","allow":"fs-allow=/a:R","#,
        r#""needs":"fs-allow=/a:R","count":1}"#,
    );
    assert_eq!(record.json(), expected);
}

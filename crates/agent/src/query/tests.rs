//! Tests of the answers, above all that they hold nothing of another tenant.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use wasmlsm_audit::{TASK_POLICY, TRACE_IDENTITY};
use wasmlsm_policy::Mode;

use super::{Answer, LogItem, NodeFiles, PodNames, node_label};
use crate::test_support::{log_denials, start_log, task};

fn node() -> (tempfile::TempDir, NodeFiles) {
    let home = tempfile::tempdir().unwrap();
    let files = NodeFiles { logs: home.path().join("logs"), tasks: home.path().join("tasks") };
    (home, files)
}

/// Asks until the answer is complete, and returns its lines and the number of its parts.
fn all_parts(ask: impl Fn(Option<String>) -> anyhow::Result<Answer>) -> (Vec<String>, usize) {
    let parts = std::iter::successors(Some(ask(None).unwrap()), |last| {
        Some(ask(Some(last.continue_from.clone()?)).unwrap())
    });
    let parts = Vec::from_iter(parts.map(|part| String::from_utf8(part.items.0).unwrap()));
    (parts.concat().lines().map(String::from).collect(), parts.len())
}

/// The paths that the pods `web-1-*` of the namespace `shop` have used.
fn used_paths(files: &NodeFiles, created: SystemTime) -> (Vec<String>, usize) {
    let pods = PodNames { generate_names: vec!["web-1-".into()], ..PodNames::default() };
    let (lines, parts) = all_parts(|from| files.records(("shop", created), &pods, from));
    let path = |line: &String| match serde_json::from_str(line).unwrap() {
        LogItem::Record(record) => record.event.path,
        LogItem::Incomplete(pod) => Some(format!("incomplete {pod}")),
    };
    (lines.iter().filter_map(path).collect(), parts)
}

#[test]
fn records_come_only_from_the_selected_pods_of_the_namespace_in_audit_mode() {
    let (_home, files) = node();
    let log =
        |task, mode, paths: &[&str]| log_denials(&mut start_log(&files.logs, task, mode), paths);
    log("shop/web-1-older", Mode::Audit, &["/earlier-tenant"]);
    let created = SystemTime::now();
    log("shop/web-1-aaaaa", Mode::Audit, &["/a", "/both"]);
    log("shop/web-1-bbbbb", Mode::Audit, &["/both", "/b"]);
    log("shop/web-1-ccccc", Mode::Enforce, &["/enforced"]);
    log("shop/web-1-2-ddddd", Mode::Audit, &["/other-deployment"]);
    log("bank/web-1-aaaaa", Mode::Audit, &["/other-namespace"]);
    log("shop", Mode::Audit, &["/containerd-namespace"]);
    assert_eq!(used_paths(&files, created).0, ["/a", "/both", "/b"]);
}

#[test]
fn a_large_answer_comes_in_parts_and_a_damaged_log_is_named() {
    let (_home, files) = node();
    let mut paths = Vec::from_iter((0..300).map(|number| format!("/{number:<>2000}")));
    log_denials(&mut start_log(&files.logs, "shop/web-1-aaaaa", Mode::Audit), &paths[..200]);
    log_denials(&mut start_log(&files.logs, "shop/web-1-bbbbb", Mode::Audit), &paths[200..]);
    let last = wasmlsm_audit::log::runs(&files.logs).unwrap().pop().unwrap();
    fs::write(last.directory().join("1.jsonl"), "{\n").unwrap();
    paths.push("incomplete web-1-bbbbb".into());
    assert_eq!(used_paths(&files, UNIX_EPOCH), (paths, 3));
}

#[test]
fn a_tasks_rules_are_given_only_to_its_own_namespace() {
    let (_home, files) = node();
    let rules = Vec::from_iter((0..600).map(|number| format!("{number:1000}")));
    for name in ["shop/web", "shop"] {
        let directory = files.tasks.join(task(name).task + "@k8s.io");
        fs::create_dir_all(&directory).unwrap();
        fs::write(directory.join(TRACE_IDENTITY), serde_json::to_vec(&task(name)).unwrap())
            .unwrap();
        fs::write(directory.join(TASK_POLICY), rules.join("\n")).unwrap();
    }
    assert_eq!(all_parts(|from| files.policy("shop", "shop-web", from)), (rules, 2));
    for (namespace, task) in [("bank", "shop-web"), ("shop", "shop"), ("shop", "../tasks/shop-web")]
    {
        let error = files.policy(namespace, task, None).unwrap_err();
        assert!(error.to_string().contains("runs no such container"));
    }
}

#[test]
fn a_long_node_name_gives_a_valid_label() {
    let name = format!("{}.example.com", "n".repeat(62));
    assert_eq!((node_label("node-1"), node_label(&name)), ("node-1", &name[..62]));
}

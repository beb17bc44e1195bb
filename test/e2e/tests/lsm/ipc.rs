//! IPC between tasks that share the node's pid, IPC and network namespaces.

use wasmlsm_e2e::{Guest, Session, TempTree, node, run_ok};

use crate::task;

const SHARED: &str =
    "--net-host --with-ns pid:/proc/1/ns/pid --with-ns ipc:/proc/1/ns/ipc --privileged";
const USR1: i32 = 10;
const USR2: i32 = 12;

/// Starts a task whose policy has `name` and the IPC rules `allow` and `deny`.
fn start_named_task(data: &TempTree, name: &str, allow: &str, deny: &str) -> Session {
    let task =
        task(Guest::Native).flags(SHARED).mount(data.root(), "/data").with("fs-allow", "/data:rw");
    let task = task
        .with("policy-inline", &format!("name: {name}"))
        .with("ipc-allow", allow)
        .with("ipc-deny", deny);
    let mut probe = task.start();
    probe.expect(&format!("ignore {USR1} -> ok \n ignore {USR2} -> ok"));
    probe
}

/// Makes `owner` create one IPC object of each kind, named after `key`. Returns the operations that
/// use the objects, each with its IPC kind.
fn create_ipc_objects(owner: &mut Session, key: u32) -> [(&'static str, String); 9] {
    owner.expect(&format!(
        "unix_serve /data/{key} -> ok
         unix_serve @{key} -> ok
         unix_serve @datagrams{key} dgram -> ok
         sysv_get msg {key} create -> ok
         sysv_get sem {key} create -> ok
         mq_open /{key} create -> ok"
    ));
    let segment = owner.value(&format!("sysv_get shm {key} create"));
    [
        ("unix", format!("unix_reach /data/{key}")),
        ("unix", format!("unix_reach @{key}")),
        ("unix", format!("unix_reach @datagrams{key} dgram")),
        ("signal", format!("kill {} {USR1}", owner.value("pid"))),
        ("sysv", format!("sysv_get msg {key}")),
        ("sysv", format!("sysv_get sem {key}")),
        ("mq", format!("mq_open /{key}")),
        ("sysv", format!("sysv_remove shm {segment}")),
        ("mq", format!("mq_unlink /{key}")),
    ]
}

#[track_caller]
fn expect_only(probe: &mut Session, operations: &[(&str, String)], allowed: &[&str]) {
    let line = |(kind, operation): &(&str, String)| {
        format!("{operation} -> {}\n", if allowed.contains(kind) { "ok" } else { "denied" })
    };
    probe.expect(&operations.iter().map(line).collect::<String>());
}

const ALL: [&str; 4] = ["unix", "signal", "sysv", "mq"];

#[test]
fn an_allow_lists_the_kinds_and_the_peer_that_a_task_may_reach() {
    let data = TempTree::new("");
    let (mut db, mut other) =
        (start_named_task(&data, "db", "", ""), start_named_task(&data, "other", "", ""));
    let (db_objects, other_objects) =
        (create_ipc_objects(&mut db, 100), create_ipc_objects(&mut other, 101));
    let mut web = start_named_task(&data, "web", "unix db; mq db", "");
    expect_only(&mut web, &other_objects, &[]);
    expect_only(&mut web, &db_objects, &["unix", "mq"]);
    // IPC within one task is unrestricted, and so is IPC between tasks that have no IPC rules.
    let web_objects = create_ipc_objects(&mut web, 102);
    expect_only(&mut web, &web_objects, &ALL);
    expect_only(&mut db, &other_objects, &ALL);
}

#[test]
fn an_allow_also_denies_incoming_ipc_from_unlisted_tasks() {
    let data = TempTree::new("");
    let mut db = start_named_task(&data, "db", "all web", "");
    let operations = create_ipc_objects(&mut db, 110);
    expect_only(&mut start_named_task(&data, "other", "", ""), &operations, &[]);
    let unregistered =
        task(Guest::Native).flags(SHARED).mount(data.root(), "/data").with("fs-allow", "/data:rw");
    expect_only(&mut unregistered.start(), &operations, &[]);
    // A policy name does not match a task in another pod.
    let same_name_other_pod = unregistered
        .with("policy-inline", "name: web")
        .annotation("io.kubernetes.cri.sandbox-id", "other");
    expect_only(&mut same_name_other_pod.start(), &operations, &[]);
    expect_only(&mut start_named_task(&data, "web", "", ""), &operations, &ALL);

    run_ok(&format!("ctr task kill -s KILL {}", db.id));
    assert_eq!(db.wait().status, 137);
}

#[test]
fn a_deny_blocks_the_named_peer_or_without_a_peer_the_whole_kind() {
    let data = TempTree::new("");
    let (mut db, mut other) =
        (start_named_task(&data, "db", "", ""), start_named_task(&data, "other", "", ""));
    let (db_objects, other_objects) =
        (create_ipc_objects(&mut db, 120), create_ipc_objects(&mut other, 121));
    let mut web = start_named_task(&data, "web", "", "all db");
    expect_only(&mut web, &db_objects, &[]);
    expect_only(&mut web, &other_objects, &ALL);

    let mut alone = start_named_task(&data, "alone", "", "sysv; mq; signal");
    expect_only(&mut alone, &db_objects, &["unix"]);
    let alone_pid = alone.value("pid");
    alone.expect(&format!(
        "sysv_get msg 122 create -> denied
         sysv_get sem 122 create -> denied
         sysv_get shm 122 create -> denied
         mq_open /122 create -> denied
         kill {alone_pid} {USR1} -> ok
         set_owner {alone_pid} -> ok
         set_owner {} -> denied",
        db.value("pid")
    ));
    Session::on_the_node().expect("sysv_get msg 122 create -> ok \n sysv_get msg 120 -> ok \n mq_open /120 -> ok \n unix_reach @120 -> ok");
}

#[test]
fn a_signal_rule_can_list_its_signals() {
    let data = TempTree::new("");
    let mut db = start_named_task(&data, "db", "", "");
    let pid = db.value("pid");
    start_named_task(&data, "web", "signal db USR1", "").expect(&format!(
        "kill {pid} {USR1} -> ok \n kill {pid} {USR2} -> denied \n kill {pid} 0 -> ok"
    ));
    start_named_task(&data, "web", "", "signal db USR1")
        .expect(&format!("kill {pid} {USR1} -> denied \n kill {pid} {USR2} -> ok"));
}

#[test]
fn ptrace_can_be_denied_even_within_a_task() {
    let data = TempTree::new("");
    for (deny, verdict) in [("sysv", "ok"), ("ptrace", "denied")] {
        let mut probe = start_named_task(&data, "web", "", deny);
        let child = probe.value("fork");
        probe.expect(&format!("ptrace {child} -> {verdict}"));
    }
}

#[test]
fn a_wasm_task_runs_under_ipc_rules_and_can_be_stopped() {
    let probe = task(Guest::Module).flags(SHARED).with("ipc-deny", "all").start();
    let mut other = start_named_task(&TempTree::new(""), "other", "", "");
    other.expect(&format!("kill {} 15 -> denied", probe.pid()));
    assert_eq!(node::status_of(probe.pid(), "Name"), "wasmlsm-guest");
    run_ok(&format!("ctr task kill {}", probe.id));
    assert_eq!(probe.wait().status, 143);
}

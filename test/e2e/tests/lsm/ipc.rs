//! IPC between tasks that share the node's pid, IPC and network namespaces.

use wasmlsm_e2e::{Guest, Session, Tree, must, node};

use crate::task;

const SHARED: &str =
    "--net-host --with-ns pid:/proc/1/ns/pid --with-ns ipc:/proc/1/ns/ipc --privileged";
const USR1: i32 = 10;
const USR2: i32 = 12;

/// A task whose policy has this name and these `allow` and `deny` IPC rules.
fn member(data: &Tree, name: &str, allow: &str, deny: &str) -> Session {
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

/// Makes one object of each kind under the number `key`, and returns the operations that use them.
fn offer(owner: &mut Session, key: u32) -> [(&'static str, String); 9] {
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
fn expect_only(probe: &mut Session, uses: &[(&str, String)], allowed: &[&str]) {
    let line = |(kind, operation): &(&str, String)| {
        format!("{operation} -> {}\n", if allowed.contains(kind) { "ok" } else { "denied" })
    };
    probe.expect(&uses.iter().map(line).collect::<String>());
}

const ALL: [&str; 4] = ["unix", "signal", "sysv", "mq"];

#[test]
fn an_allow_lists_the_kinds_and_the_peer_that_a_task_may_reach() {
    let data = Tree::new("");
    let (mut db, mut other) = (member(&data, "db", "", ""), member(&data, "other", "", ""));
    let (of_db, of_other) = (offer(&mut db, 100), offer(&mut other, 101));
    let mut web = member(&data, "web", "unix db; mq db", "");
    expect_only(&mut web, &of_other, &[]);
    expect_only(&mut web, &of_db, &["unix", "mq"]);
    // Within itself it is free, and a task with no rule is too.
    let own = offer(&mut web, 102);
    expect_only(&mut web, &own, &ALL);
    expect_only(&mut db, &of_other, &ALL);
}

#[test]
fn an_allow_also_closes_a_task_to_those_that_it_does_not_list() {
    let data = Tree::new("");
    let mut db = member(&data, "db", "all web", "");
    let uses = offer(&mut db, 110);
    expect_only(&mut member(&data, "other", "", ""), &uses, &[]);
    let unregistered =
        task(Guest::Native).flags(SHARED).mount(data.root(), "/data").with("fs-allow", "/data:rw");
    expect_only(&mut unregistered.start(), &uses, &[]);
    // The name means nothing in a pod that it is not in.
    let impostor = unregistered
        .with("policy-inline", "name: web")
        .annotation("io.kubernetes.cri.sandbox-id", "other");
    expect_only(&mut impostor.start(), &uses, &[]);
    expect_only(&mut member(&data, "web", "", ""), &uses, &ALL);

    must(&format!("ctr task kill -s KILL {}", db.id));
    assert_eq!(db.wait().status, 137);
}

#[test]
fn a_deny_with_a_peer_takes_that_peer_away_and_one_with_none_the_whole_kind() {
    let data = Tree::new("");
    let (mut db, mut other) = (member(&data, "db", "", ""), member(&data, "other", "", ""));
    let (of_db, of_other) = (offer(&mut db, 120), offer(&mut other, 121));
    let mut web = member(&data, "web", "", "all db");
    expect_only(&mut web, &of_db, &[]);
    expect_only(&mut web, &of_other, &ALL);

    let mut alone = member(&data, "alone", "", "sysv; mq; signal");
    expect_only(&mut alone, &of_db, &["unix"]);
    let own = alone.value("pid");
    alone.expect(&format!(
        "sysv_get msg 122 create -> denied
         sysv_get sem 122 create -> denied
         sysv_get shm 122 create -> denied
         mq_open /122 create -> denied
         kill {own} {USR1} -> ok
         set_owner {own} -> ok
         set_owner {} -> denied",
        db.value("pid")
    ));
    Session::on_the_node().expect("sysv_get msg 122 create -> ok \n sysv_get msg 120 -> ok \n mq_open /120 -> ok \n unix_reach @120 -> ok");
}

#[test]
fn a_signal_rule_can_list_its_signals() {
    let data = Tree::new("");
    let mut db = member(&data, "db", "", "");
    let pid = db.value("pid");
    member(&data, "web", "signal db USR1", "").expect(&format!(
        "kill {pid} {USR1} -> ok \n kill {pid} {USR2} -> denied \n kill {pid} 0 -> ok"
    ));
    member(&data, "web", "", "signal db USR1")
        .expect(&format!("kill {pid} {USR1} -> denied \n kill {pid} {USR2} -> ok"));
}

#[test]
fn ptrace_can_be_denied_even_within_a_task() {
    let data = Tree::new("");
    for (deny, verdict) in [("sysv", "ok"), ("ptrace", "denied")] {
        let mut probe = member(&data, "web", "", deny);
        let child = probe.value("fork");
        probe.expect(&format!("ptrace {child} -> {verdict}"));
    }
}

#[test]
fn a_wasm_task_runs_under_ipc_rules_and_can_be_stopped() {
    let probe = task(Guest::Module).flags(SHARED).with("ipc-deny", "all").start();
    let mut stranger = member(&Tree::new(""), "other", "", "");
    stranger.expect(&format!("kill {} 15 -> denied", probe.pid()));
    assert_eq!(node::status_of(probe.pid(), "Name"), "wasmlsm-guest");
    must(&format!("ctr task kill {}", probe.id));
    assert_eq!(probe.wait().status, 143);
}

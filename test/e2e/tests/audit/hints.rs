//! The rule that a denial suggests is accepted by this node, and allows the operation in the next run.

use std::collections::BTreeMap;

use wasmlsm_e2e::{Guest, Outcome, Task, TempTree, node};

use crate::task_with_data;

/// The guests whose denials this kernel reports.
fn reported_guests(wasm: Guest) -> impl Iterator<Item = Guest> {
    [wasm].into_iter().chain(node::reports_denials().then_some(Guest::Native))
}

/// Runs `work` in a new task and on new files again and again, each time with all the rules that
/// the earlier runs have suggested, until a run suggests none. Returns that run and the rules.
fn follow_hints(
    files: &str,
    task: impl Fn(&TempTree) -> Task,
    rules: &[&str],
    work: &[&str],
) -> (Outcome, Vec<String>) {
    let mut rules = Vec::from_iter(rules.iter().map(|rule| (*rule).to_owned()));
    loop {
        let mut annotations = BTreeMap::<_, String>::new();
        for (key, rule) in rules.iter().map(|rule| rule.split_once('=').unwrap()) {
            *annotations.entry(key).or_default() += &format!("{rule};");
        }
        let tree = TempTree::with_guests(files);
        let task = annotations.iter().fold(task(&tree), |task, (key, value)| task.with(key, value));
        let outcome = task.run(work);
        outcome.ok();
        let hints = outcome.stderr.lines().filter_map(|line| line.rsplit_once("allow with "));
        let hints = Vec::from_iter(hints.map(|(_, hint)| hint.to_owned()));
        if hints.is_empty() {
            return (outcome, rules);
        }
        assert!(hints.iter().all(|hint| !rules.contains(hint)), "under {rules:?}: {outcome:#?}");
        rules.extend(hints);
    }
}

#[track_caller]
fn assert_all_ok((outcome, rules): &(Outcome, Vec<String>)) {
    assert!(outcome.stdout.lines().all(|line| line.starts_with("ok")), "{rules:?} {outcome:#?}");
}

#[test]
fn file_hints_work_for_created_files_moves_odd_names_and_proc_self() {
    let files = "out/old=1 from/f=2 to/ odd;*:R,\"=3 kept=4";
    let work = [
        "create /data/out/new x",
        "read /data/out/new",
        "mkdir /data/out/job",
        "create /data/out/job/part x",
        "rename /data/from/f /data/to/f",
        "read /data/odd;*:R,\"",
        "read /proc/self/status",
    ];
    for guest in reported_guests(Guest::Module) {
        // In the node's PID namespace, init has another id in each run.
        let task =
            |data: &TempTree| task_with_data(data, guest).flags("--with-ns pid:/proc/1/ns/pid");
        let followed = follow_hints(files, task, &["fs-allow=/data/out/old:W;/data:MSym"], &work);
        assert_all_ok(&followed);
        assert!(followed.1.contains(&"fs-allow=/proc/self/status:R".into()), "{:?}", followed.1);
        let neighbours = ["read /data/kept", "read /proc/self/environ"];
        let rules = Vec::from_iter(followed.1.iter().map(|rule| &rule["fs-allow=".len()..]));
        let data = TempTree::new(files);
        let denied = task(&data).with("fs-allow", &rules.join(";")).run(&neighbours);
        assert_eq!(denied.ok(), "EACCES\nEACCES");
    }
}

#[test]
fn hints_lead_through_the_symlinks_of_a_covered_proc() {
    // A rule for `/` is what makes a mount cover `/proc`.
    let task = |data: &TempTree| task_with_data(data, Guest::Module);
    let follow = |work| follow_hints("kept=4", task, &["fs-allow=/:RDir"], &[work]);
    for work in ["read /proc/self/root/data/kept", "read /proc/self/cwd/data/kept"] {
        let (outcome, rules) = follow(work);
        assert_eq!(outcome.ok(), "ok 4");
        assert_eq!(rules[1..], ["fs-allow=?/proc/self:R", "fs-allow=/data/kept:R"]);
    }
    // These lead to no file that a guest may read, but Create must accept each hint on the way.
    for work in ["read /proc/self/exe", "read /proc/self/fd/99"] {
        assert!(follow(work).1[1].starts_with("fs-allow=?/proc/self"));
    }
}

#[test]
fn a_hint_is_spelled_as_the_ceiling_needs_it_or_says_why_no_rule_helps() {
    let ceiling = "allow: {fs: ['/lib:ro', '/fixed:rw'], net: 'connect tcp 127.0.0.0/8:9'}";
    let _node =
        node::configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    let task = |root: &TempTree| {
        Task::new(Guest::Component)
            .rootfs(root.root())
            .mount_read_only(root.path("volume"), "/fixed")
    };
    let work = [
        "read /usr/lib/a",
        "read /etc/b",
        "create /fixed/new x",
        "connect tcp 127.0.0.2:9",
        "connect tcp 127.0.0.2:10",
        "send udp 127.0.0.2:9",
    ];
    let (outcome, rules) =
        follow_hints("usr/lib/a=1 lib->usr/lib etc/b=2 volume/", task, &[], &work);
    assert_eq!(outcome.ok(), "ok 1\nEACCES\nEACCES\nECONNREFUSED\nEACCES\nEACCES");
    assert_eq!(rules[0], "fs-allow=/lib/a:R");
    for action in ["reading /etc/b", "connecting to tcp 127.0.0.2:10", "opening a udp socket"] {
        outcome.assert_stderr_has(&format!(
            "{action}; no rule can allow it: it is above this node's ceiling `top`"
        ));
    }
    outcome.assert_stderr_has("/fixed/new; no rule can allow it: it is mounted read-only");
}

#[test]
fn a_hint_for_a_pid_file_is_accepted_where_var_run_is_a_symlink_above_a_token() {
    let task = |root: &TempTree| {
        let task = Task::new(Guest::Module).rootfs(root.root());
        task.mount_read_only(root.path("token"), "/var/run/secrets/token")
    };
    let work = ["create /run/app.pid 1", "read /run/app.pid"];
    assert_all_ok(&follow_hints("run/ var/run->/run token/", task, &[], &work));
}

#[test]
fn a_device_that_the_ceiling_gives_only_by_number_gets_a_device_rule() {
    let ceiling = "allow: {dev: [random, terminal]}";
    let _node =
        node::configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    for guest in reported_guests(Guest::Module) {
        let mut work = vec!["write /dev/urandom x"];
        work.extend((guest == Guest::Native).then_some("open /dev/ptmx rw"));
        let followed = follow_hints("", |_| Task::new(guest), &[], &work);
        assert_all_ok(&followed);
        assert_eq!(followed.1[0], "dev-allow=c 1:9 w");
    }
}

#[test]
fn network_hints_lead_from_the_socket_to_the_address_with_and_without_bpf() {
    let work = ["connect tcp 127.0.0.2:9", "listen tcp 127.0.0.1:0"];
    for (guest, bpf) in
        reported_guests(Guest::Component).flat_map(|guest| [(guest, "auto"), (guest, "off")])
    {
        // With `bpf=off`, the kernel reports nothing about a native program.
        let rules = match (guest, bpf) {
            (Guest::Native, "off") => continue,
            (Guest::Native, _) => &["net-allow=connect tcp 127.0.0.1:1"][..],
            _ => &[],
        };
        let task = |_: &TempTree| Task::new(guest).with("bpf", bpf);
        let (outcome, rules) = follow_hints("", task, rules, &work);
        assert!(outcome.ok().starts_with("ECONNREFUSED\nok"), "{rules:?} {outcome:?}");
        assert!(rules.contains(&"net-allow=connect tcp 127.0.0.2:9".into()), "{rules:?}");
    }
}

#[test]
fn the_hint_for_a_lookup_allows_the_lookup_and_the_connection() {
    let task = |files: &TempTree| {
        std::fs::write(files.path("hosts"), "127.0.0.2 api.test\n").unwrap();
        Task::new(Guest::Component).mount_read_only(files.path("hosts"), "/etc/hosts")
    };
    let (outcome, rules) = follow_hints("", task, &[], &["lookup api.test"]);
    assert_eq!(
        (outcome.ok(), &*rules),
        ("ok 127.0.0.2", &["net-allow=connect tcp api.test:*".to_owned()][..])
    );
}

#[test]
fn an_error_of_create_suggests_no_rule_that_is_above_the_ceiling() {
    let ceiling = "allow: {net: 'bind tcp 0.0.0.0:9000'}";
    let _node =
        node::configure(&[("config.toml", "ceiling = 'top'"), ("policies/top.yaml", ceiling)]);
    let (data, no_rule) = (TempTree::with_guests(""), "no rule can allow it: it is above");
    Task::from_entrypoint("/data/probe").mount(data.root(), "/data").assert_refused(no_rule);
    task_with_data(&data, Guest::Native).flags("--cwd /data/new").assert_refused(no_rule);
    let server = |port| {
        Task::from_entrypoint("/server.wasm")
            .flags(&format!("--env WASMTIME_HTTP_PROXY_SOCKET_ADDR=[::]:{port}"))
    };
    server(9000).assert_refused("add `net-allow=bind tcp 0.0.0.0:9000`");
    server(9001).assert_refused(no_rule);
}

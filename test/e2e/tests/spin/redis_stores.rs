//! Stores in a real Redis, and what the guest and the logs learn about that server.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::process::Signal;
use wasmlsm_e2e::{Session, Task, TempTree, command, eventually, node, paths, run};

use crate::redis::{self, HOST, PASSWORD, PORT, Redis, TLS_PORT, config_files, with_config};
use crate::services::{check_operations, probe};

const FAILED: &str = "ok error: the store \"shared\" failed:";

/// The probe with the runtime configuration in `files`, in the node's network namespace.
fn on_node(files: &TempTree) -> Task {
    with_config(probe().flags("--net-host"), files)
}

/// Whether `text` is anywhere in the writable memory of a process.
fn has_in_memory(pid: &str, text: &str) -> bool {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let scan = || {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mut ranges = maps.lines().filter_map(|line| line.split_once(" rw")?.0.split_once('-'));
        ranges.try_fold(false, |is_found, (start, end)| {
            let [start, end] =
                [start, end].map(|address| u64::from_str_radix(address, 16).unwrap());
            let mut bytes = vec![0; usize::try_from(end - start).unwrap()];
            memory.read_exact_at(&mut bytes, start).ok()?;
            Some(is_found || String::from_utf8_lossy(&bytes).contains(text))
        })
    };
    // A range can be unmapped during the scan.
    (0..10).find_map(|_| scan()).expect("the memory can be read")
}

/// The pid of the only process called `name`.
fn pid_of(name: &str) -> String {
    let pids = || run(["pgrep", "--exact", name]).stdout;
    eventually("earlier processes of that name have ended", || pids().lines().count() == 1);
    pids().trim().into()
}

#[track_caller]
fn assert_no_secret(text: &str) {
    assert!(
        [PASSWORD, HOST, &format!(":{PORT}")].iter().all(|secret| !text.contains(secret)),
        "{text}"
    );
}

#[test]
fn a_store_in_redis_has_every_operation_and_shares_its_data() {
    let (redis, files) = (Redis::start(), config_files(&redis::url()));
    let mut probe = on_node(&files).start();
    check_operations(&mut probe, "shared");
    assert_eq!(redis.ask("GET a"), "42");
    probe
        .exec("", "/services.wasm")
        .expect("in shared load a -> ok [42] \n in scratch load a -> ok none");

    let pairs = String::from_iter((0..2000).map(|key| format!(" key{key} x")));
    assert_eq!(redis.ask(&format!("MSET{pairs}")), "OK");
    assert_eq!(redis.ask("SETRANGE large 8388608 x"), "8388609");
    assert_eq!(redis.ask("LPUSH list x"), "1");
    probe.expect(&format!(
        "count_keys -> ok 2005
         spin1_cycle shared key -> ok before=1 keys=2006 after=0
         load large -> {FAILED} the values of one call are larger than 8 MiB
         load list -> {FAILED} its server answers with the error WRONGTYPE
         store FLUSHALL * -> ok
         load a -> ok [42]"
    ));
    probe.finish().ok();
    node::assert_clean();
}

#[test]
fn a_store_that_is_down_or_stalled_gives_an_error_and_works_again_when_it_is_back() {
    let files = config_files(&redis::url());
    let mut probe = on_node(&files).start();
    let down = format!("in shared add n -> {FAILED} its server cannot be reached");
    probe.expect(&down).expect("in scratch add n -> ok 1");

    let redis = Redis::start();
    probe.expect("in shared add n -> ok 1");
    drop(redis);
    probe.expect(&down);
    let redis = Redis::start();
    probe.expect("in shared add n -> ok 1");

    // The guest does not notice a restart between two of its calls.
    drop(redis);
    let redis = Redis::start();
    std::thread::sleep(std::time::Duration::from_millis(100));
    probe.expect("in shared add n -> ok 1");

    redis.signal(Signal::STOP);
    probe.expect(&format!("load n -> {FAILED} its server did not answer within 5 seconds"));
    redis.signal(Signal::CONT);
    probe.expect("load n -> ok [1]");

    node::kill(pid_of("wasmlsm-stores").parse().unwrap());
    probe
        .expect(&format!("load n -> {FAILED} the store process does not answer; restart the task"));
    probe.expect("in scratch add n -> ok 2");

    let stderr = probe.finish().stderr;
    assert_eq!(
        stderr.matches("wasmlsm: the store \"shared\" failed: its server cannot").count(),
        1
    );
    assert_no_secret(&stderr);
    assert_no_secret(&fs::read_to_string(node::LOG).unwrap());
}

#[test]
fn an_escaped_guest_finds_neither_the_address_nor_the_password() {
    let (_redis, files) = (Redis::start(), config_files(&redis::url()));
    files.add("neighbour=1");
    for mode in ["enforce", "audit"] {
        let task = on_node(&files).mount_read_only(files.path("neighbour"), "/neighbour");
        let mut probe = task.with("fs-allow", "/:ro").with("mode", mode).start();
        let mut open = |path| probe.value(&format!("raw own,{},-100,s{path},0", libc::SYS_openat));
        assert!(open("/neighbour").parse::<i32>().unwrap() >= 0);
        assert_eq!(open("/runtime-config.toml"), "-13");
        probe
            .expect("read /runtime-config.toml -> denied \n in shared load marker-5d2e -> ok none");

        let (guest, store) = (probe.pid().to_string(), pid_of("wasmlsm-stores"));
        assert!(has_in_memory(&guest, "marker-5d2e") && has_in_memory(&store, PASSWORD));
        assert!(!has_in_memory(&guest, PASSWORD) && !has_in_memory(&guest, HOST));
        assert_eq!(node::status_of(&store, "Uid"), "65534\t65534\t65534\t65534");
        assert_eq!(node::status_of(&store, "CapEff"), "0000000000000000");
        assert_eq!(node::status_of(&store, "Seccomp"), "2");
        assert_no_secret(&probe.finish().stderr);
    }
    assert_eq!(run(["grep", "-rlF", "-e", PASSWORD, "-e", HOST, "/var/log"]).stdout, "");
}

#[test]
fn the_server_is_reached_from_the_tasks_own_network() {
    let (_on_node, files) = (Redis::start(), config_files(&redis::url()));
    let mut probe = with_config(probe(), &files).start();
    probe.expect(&format!("in shared add n -> {FAILED} its server cannot be reached"));
    let in_task = Redis::start_in(probe.pid(), "");
    probe.expect("in shared add n -> ok 1");
    assert_eq!(in_task.ask("GET n"), "1");
}

#[test]
fn a_task_that_can_write_its_hosts_file_cannot_redirect_the_password() {
    let files = config_files(&redis::url());
    let task = probe().mount(files.path("hosts"), "/etc/hosts");
    let task = task.mount_read_only(files.path("config.toml"), "/runtime-config.toml");
    let mut probe = task.with("fs-allow", "/etc/hosts:rw").start();
    let _redis = Redis::start_in(probe.pid(), "");
    probe.expect("replace /etc/hosts x -> ok \n in shared add n -> ok 1");
    assert_eq!(files.read("hosts"), "x");
}

#[test]
fn a_wrong_password_or_host_name_is_named_as_the_cause() {
    let _redis = Redis::start();
    for (url, cause) in [
        (redis::url().replace(PASSWORD, "wrong"), "its server refuses the user name or password"),
        (format!("redis://{HOST}:{PORT}"), "its server refuses the user name or password"),
        (redis::url().replace(HOST, "unlisted.test"), "its server's host name cannot be resolved"),
    ] {
        let outcome = on_node(&config_files(&url)).run(&["in shared load a"]);
        assert!(outcome.ok().starts_with(&format!("{FAILED} {cause}")), "{outcome:?}");
        assert_no_secret(&outcome.stderr);
    }
}

#[test]
fn tls_trusts_the_authority_in_ca_file_and_no_other() {
    let files = config_files(&format!("rediss://:{PASSWORD}@{HOST}:{TLS_PORT}"));
    let _redis = Redis::start_with_tls(&files);
    let task = || on_node(&files).mount_read_only(files.path("ca.pem"), "/ca.pem");
    let untrusted = task().run(&["in shared add n"]);
    assert!(untrusted.ok().contains("its server's certificate is not trusted"), "{untrusted:?}");
    assert_eq!(task().with("ca-file", "/ca.pem").run(&["in shared add n"]).ok(), "ok 1");
}

#[test]
fn the_nodes_ceiling_bounds_the_address_of_a_server() {
    let (redis, files) = (Redis::start(), config_files(&redis::url()));
    let add_under = |ceiling: String| {
        let config = ("config.toml", "ceiling = 'limit'");
        let _config = node::configure(&[config, ("policies/limit.yaml", &ceiling)]);
        on_node(&files).run(&["in shared add n"]).ok().to_owned()
    };
    let above = format!("{FAILED} its server's address is above this node's ceiling");
    assert!(add_under("allow: {net: ['connect tcp *:443']}".into()).starts_with(&above));
    let denying = "allow: {net: ['connect tcp *:*']}\ndeny: {net: ['connect tcp 127.0.0.0/8:*']}";
    assert!(add_under(denying.into()).starts_with(&above));
    assert_eq!(redis.ask("DBSIZE"), "0");
    assert_eq!(add_under(format!("allow: {{net: ['connect tcp {HOST}:{PORT}']}}")), "ok 1");
}

#[test]
fn wasmlsm_run_serves_a_store_and_keeps_its_file_from_the_guest() {
    let (redis, files) = (Redis::start(), config_files(&redis::url().replace(HOST, "localhost")));
    let line = format!(
        "env HOME=/run/services wasmlsm run {} --runtime-config-file {}",
        paths::guests().join("services.wasm").display(),
        files.path("config.toml").display()
    );
    let mut probe = Session::new("run", command(line.split(' ')), || ());
    probe.expect("in shared add n -> ok 1 \n in scratch add n -> ok 1");
    assert_eq!(redis.ask("GET n"), "1");
    let guest = pid_of("wasmlsm-guest");
    assert!(has_in_memory(&node::status_of(&guest, "PPid"), PASSWORD));
    assert!(!has_in_memory(&guest, PASSWORD));
    probe.finish().ok();

    let exposing = format!("{line} --dir {0} --fs-allow {0}:ro", files.root().display());
    run(exposing.split(' ')).assert_fails_with("a file rule lets the guest reach it");
}

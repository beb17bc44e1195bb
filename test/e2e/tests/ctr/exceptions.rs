//! Rules that need no BPF LSM: `fs-deny` enforced by mounts, `capabilities` and `dev-allow`.

use wasmlsm_e2e::{Guest, Task, TempTree, node};

use crate::task_with_data;

#[test]
fn a_denied_file_or_directory_is_denied_at_every_path_and_its_neighbour_is_not() {
    for guest in Guest::ALL {
        let data = TempTree::new("sub/key=s sub/open=o private/key=s frozen/file=f");
        let task = task_with_data(&data, guest, "/data:rw; /again:rw")
            .mount(data.path("sub"), "/again")
            .with("bpf", "off");
        let mut other = task_with_data(&data, guest, "/data:ro").start();
        task.with("fs-deny", "/data/sub/key:*; /data/private:*; /data/frozen:write")
            .start()
            .expect(
                "read /data/sub/open -> ok o
             read /data/sub/key -> denied
             write /data/sub/key x -> denied
             read /again/open -> ok o
             read /again/key -> denied
             read /data/private/key -> denied|ENOENT
             create /data/private/new x -> denied
             read /data/frozen/file -> ok f
             write /data/frozen/file x -> denied
             create /data/frozen/new x -> denied
             create /data/new x -> ok",
            );
        other.expect("read /data/sub/key -> ok s \n read /data/private/key -> ok s");
        assert_eq!(data.read("sub/key"), "s");
    }
}

#[test]
fn a_denied_file_stays_denied_when_its_parent_is_renamed_and_cannot_be_linked_or_moved_out() {
    for guest in Guest::ALL {
        let data = TempTree::new("sub/key=s sub/open=o");
        task_with_data(&data, guest, "/data:rw").with("fs-deny", "/data/sub/key:*").start().expect(
            "link /data/sub/key /data/linked -> denied|EXDEV
             rename /data/sub/key /data/moved -> denied|EBUSY
             unlink /data/sub/key -> denied|EBUSY
             rename /data/sub/open /data/sub/key -> denied|EBUSY
             rename /data/sub /data/renamed -> ok
             read /data/renamed/key -> denied
             read /data/renamed/open -> ok o",
        );
        assert_eq!(data.read("renamed/key"), "s");
        let run_with_deny =
            |deny| task_with_data(&data, guest, "/data:rw").with("fs-deny", deny).run(&["exit 0"]);
        run_with_deny("/data/renamed/key:*").assert_stderr_has(
            "is not enforced at a later start if the task renames /data/renamed",
        );
        assert_eq!(run_with_deny("/data/renamed:*").stderr, "");
    }
}

#[test]
fn a_deny_applies_for_a_wasm_guest_to_a_file_that_appears_later() {
    for guest in Guest::WASM {
        let data = TempTree::new("sub/open=o old.key=s real/ link->real dangling->target");
        let denies = "?/data/.env:*; /data/*.key:*; ?/data/sub/key:*; ?/data/link/key:*; \
                      ?/data/dangling:*; ?/data/new/conf:write; ?/data/sub/**/.git:*";
        let task =
            task_with_data(&data, guest, "/data:rw; /again:rw").mount(data.path("sub"), "/again");
        let mut probe = task.with("fs-deny", denies).start();
        probe.expect(
            "create /data/.env x -> EACCES
             rename /data/sub/open /data/.env -> EACCES
             symlink sub /data/new -> EACCES
             symlink sub /data/other -> ok",
        );
        data.add(
            ".env=s new.key=s sub/key=s real/key=s target=s new/conf/a=c sub/a/.git/b=s later=l",
        );
        probe.expect(
            "read /data/later -> ok l
             read /data/.env -> EACCES
             write /data/.env x -> EACCES
             unlink /data/.env -> EACCES
             rename /data/.env /data/moved -> EACCES
             link /data/.env /data/linked -> EACCES
             read /data/old.key -> EACCES
             read /data/new.key -> EACCES
             read /again/open -> ok o
             read /again/key -> EACCES
             read /data/other/key -> EACCES
             read /data/real/key -> EACCES
             read /data/target -> EACCES
             read /data/new/conf/a -> ok c
             write /data/new/conf/a x -> EACCES
             rename /data/new /data/moved -> EACCES
             rename /data/sub/a /data/sub/b -> ok
             read /again/b/.git/b -> EACCES
             rename /data/sub/b /data/b -> EACCES",
        );
        let outcome = probe.finish();
        assert!(
            !outcome.assert_stderr_has("fs-deny=?/data/.env:*").stderr.contains("is not enforced")
        );
        assert_eq!(data.read(".env"), "s");
    }
}

#[test]
fn a_native_program_is_warned_of_each_deny_that_misses_later_files_within_its_rules() {
    let data = TempTree::new("old.key=s here=s");
    let denies = "?/data/.env:*; /data/*.key:*; ?/data/here:*; ?/elsewhere/key:*";
    let task = task_with_data(&data, Guest::Native, "/data:rw").with("fs-deny", denies);
    let outcome = task.run(&["exit 0"]);
    outcome
        .assert_stderr_has(
            "`fs-deny=?/data/.env:*` is not enforced on a native program for a file that appears",
        )
        .assert_stderr_has("`fs-deny=/data/*.key:*` is not enforced")
        .ok();
    assert_eq!(outcome.stderr.lines().count(), 2, "{outcome:?}");
}

#[test]
fn an_optional_audit_rule_that_matches_nothing_gives_a_warning() {
    let task = Task::new(Guest::Module).with("policy-inline", "audit: {fs: '?/absent:R'}");
    task.run(&["exit 0"]).assert_stderr_has("`audit.fs=?/absent:R` matches nothing").ok();
}

#[test]
fn a_deny_applies_to_a_key_that_an_update_adds_to_a_config_map_volume() {
    let data = TempTree::new("..1/open=1 ..data->..1 open->..data/open");
    let mut probe =
        task_with_data(&data, Guest::Module, "/data:ro").with("fs-deny", "?/data/key:*").start();
    probe.expect("read /data/open -> ok 1");
    std::fs::remove_file(data.path("..data")).unwrap();
    data.add("..2/open=2 ..2/key=s ..data->..2 key->..data/key");
    probe.expect("read /data/open -> ok 2 \n read /data/key -> EACCES");
}

#[test]
fn a_ceilings_deny_applies_to_a_file_that_appears_later_in_audit_mode_too() {
    let _node = node::configure(&[
        ("config.toml", "ceiling = 'tenant'"),
        ("policies/tenant.yaml", "{allow: {fs: '/data:rw'}, deny: {fs: '/data/.env:*'}}"),
    ]);
    for mode in ["enforce", "audit"] {
        let data = TempTree::new("");
        let mut probe = task_with_data(&data, Guest::Module, "/data:rw").with("mode", mode).start();
        probe.expect("list /data -> ok");
        data.add(".env=s later=l");
        probe.expect("read /data/later -> ok l \n read /data/.env -> EACCES");
    }
    task_with_data(&TempTree::new(""), Guest::Native, "/data:rw")
        .run(&["exit 0"])
        .assert_stderr_has("/data/.env:*` is not enforced");
}

#[test]
fn an_exception_in_a_config_map_volume_is_refused() {
    let data = TempTree::new("..1/key=s ..data->..1 key->..data/key");
    task_with_data(&data, Guest::Module, "/data:ro")
        .with("fs-deny", "/data/key:*")
        .assert_refused("`items:`");
}

#[test]
fn capabilities_are_at_most_those_that_the_policy_lists() {
    let data = TempTree::new("");
    let task = |listed: &str| {
        task_with_data(&data, Guest::Native, "/data:*")
            .with("policy-inline", &format!("capabilities: [{listed}]"))
    };
    task("mknod, sys_admin").start().expect("capabilities -> ok 8000000 \n mknod /data/a c -> ok");
    task("")
        .start()
        .expect("capabilities -> ok 0 \n mknod /data/b c -> EPERM \n unshare user -> EPERM");
}

#[test]
fn dev_allow_grants_the_matching_nodes() {
    for guest in Guest::ALL {
        let with = |rule| Task::new(guest).with("dev-allow", rule).start();
        with("c 5:2 r").expect("open /dev/pts/ptmx -> ok \n open /dev/pts/ptmx rw -> denied");
        with("random").expect("open /dev/urandom rw -> ok \n open /dev/pts/ptmx -> denied");
    }
    Task::new(Guest::Native).with("dev-allow", "c 250:250").assert_refused("no such device");
}

#[test]
fn a_rule_that_needs_the_bpf_lsm_is_refused_without_it() {
    let rules = [
        ("ipc-deny", "sysv"),
        ("ipc-allow", "unix db"),
        ("fs-deny", "/probe.wasm:R"),
        ("fs-allow", "/probe.wasm:append"),
    ];
    for (key, rule) in rules {
        let task = || Task::new(Guest::Module).with(key, rule);
        let message = format!("`{key}={rule}` cannot be enforced: it needs the BPF LSM");
        task().with("bpf", "off").assert_refused(&format!("{message}, and `bpf=off`"));
        if node::has_bpf() {
            task().run(&["exit 0"]).ok();
        } else {
            task().run(&[]).assert_fails_with(&message).assert_stderr_has("CONFIG_BPF_LSM");
        }
    }
    let device = Task::new(Guest::Module).with("dev-deny", "random").with("bpf", "off");
    device.assert_refused("it needs the BPF LSM or cgroup BPF, and `bpf=off`");
    let required = Task::new(Guest::Module).with("bpf", "required").run(&["exit 0"]);
    assert_eq!(required.status == 0, node::has_bpf(), "{required:?}");
}

#[test]
fn a_socket_can_only_be_denied_altogether() {
    let data = TempTree::new("");
    let _listeners = ["open", "shut"]
        .map(|name| std::os::unix::net::UnixListener::bind(data.path(name)).unwrap());
    let task = |deny| task_with_data(&data, Guest::Native, "/data:rw").with("fs-deny", deny);
    task("/data/shut:write").assert_refused("deny `*`");
    task("/data/shut:*")
        .start()
        .expect("unix_reach /data/open -> ok \n unix_reach /data/shut -> denied|ECONNREFUSED");
}

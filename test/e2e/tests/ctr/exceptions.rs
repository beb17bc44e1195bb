//! `fs-deny` by mounts, and `capabilities` and `dev-allow`: what needs no BPF LSM.

use wasmlsm_e2e::{Guest, Task, Tree, node};

use crate::over;

#[test]
fn a_denied_file_or_folder_is_closed_at_every_path_and_its_neighbour_is_not() {
    for guest in Guest::ALL {
        let data = Tree::new("sub/key=s sub/open=o private/key=s frozen/file=f");
        let task = over(&data, guest, "/data:rw; /again:rw")
            .mount(data.path("sub"), "/again")
            .with("bpf", "off");
        let mut other = over(&data, guest, "/data:ro").start();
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
        let data = Tree::new("sub/key=s sub/open=o");
        over(&data, guest, "/data:rw").with("fs-deny", "/data/sub/key:*").start().expect(
            "link /data/sub/key /data/linked -> denied|EXDEV
             rename /data/sub/key /data/moved -> denied|EBUSY
             unlink /data/sub/key -> denied|EBUSY
             rename /data/sub/open /data/sub/key -> denied|EBUSY
             rename /data/sub /data/renamed -> ok
             read /data/renamed/key -> denied
             read /data/renamed/open -> ok o",
        );
        assert_eq!(data.read("renamed/key"), "s");
        let again = |deny| over(&data, guest, "/data:rw").with("fs-deny", deny).run(&["exit 0"]);
        again("/data/renamed/key:*")
            .says("does not hold at a later start if the task renames /data/renamed");
        assert_eq!(again("/data/renamed:*").stderr, "");
    }
}

#[test]
fn an_exception_in_a_config_map_volume_is_refused() {
    let data = Tree::new("..1/key=s ..data->..1 key->..data/key");
    over(&data, Guest::Module, "/data:ro").with("fs-deny", "/data/key:*").refused("`items:`");
}

#[test]
fn capabilities_are_at_most_those_that_the_policy_lists() {
    let data = Tree::new("");
    let task = |listed: &str| {
        over(&data, Guest::Native, "/data:*")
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
    Task::new(Guest::Native).with("dev-allow", "c 250:250").refused("no such device");
}

#[test]
fn a_rule_that_needs_the_bpf_lsm_is_refused_without_it() {
    let rules = [
        ("dev-deny", "random"),
        ("ipc-deny", "sysv"),
        ("ipc-allow", "unix db"),
        ("fs-deny", "/probe.wasm:R"),
        ("fs-allow", "/probe.wasm:append"),
    ];
    for (key, rule) in rules {
        let task = || Task::new(Guest::Module).with(key, rule);
        let named = format!("`{key}={rule}` cannot be enforced: it needs the BPF LSM");
        task().with("bpf", "off").refused(&format!("{named}, and `bpf=off`"));
        if node::has_bpf() {
            task().run(&["exit 0"]).ok();
        } else {
            task().run(&[]).fails(&named).says("CONFIG_BPF_LSM");
        }
    }
    let required = Task::new(Guest::Module).with("bpf", "required").run(&["exit 0"]);
    assert_eq!(required.status == 0, node::has_bpf(), "{required:?}");
}

#[test]
fn a_socket_can_only_be_denied_altogether() {
    let data = Tree::new("");
    let _listeners = ["open", "shut"]
        .map(|name| std::os::unix::net::UnixListener::bind(data.path(name)).unwrap());
    let task = |deny| over(&data, Guest::Native, "/data:rw").with("fs-deny", deny);
    task("/data/shut:write").refused("connecting to a socket takes no file right");
    task("/data/shut:*")
        .start()
        .expect("unix_reach /data/open -> ok \n unix_reach /data/shut -> denied|ECONNREFUSED");
}

//! Ordinary workloads succeed under confinement, and the OCI spec's settings take effect.

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, TempTree, node, paths};

use crate::task_with_data;

#[test]
fn a_file_is_written_under_a_temporary_name_and_renamed_into_a_subdirectory() {
    for guest in Guest::ALL {
        let data = TempTree::new("out/done/result=old");
        task_with_data(&data, guest, "/data/out:rw").start().expect(
            "create /data/out/.tmp new -> ok \n rename /data/out/.tmp /data/out/done/result -> ok",
        );
        assert_eq!(data.read("out/done/result"), "new");
    }
}

#[test]
fn refer_on_their_common_parent_allows_renames_between_two_writable_directories() {
    for guest in Guest::ALL {
        let data = TempTree::new("a/file=text b/");
        task_with_data(&data, guest, "/data/a:rw; /data/b:rw")
            .start()
            .expect("rename /data/a/file /data/b/file -> EXDEV");
        task_with_data(&data, guest, "/data:Refer; /data/a:rw; /data/b:rw")
            .start()
            .expect("rename /data/a/file /data/b/file -> ok");
    }
}

#[test]
fn a_config_map_volume_stays_readable_after_an_update() {
    for guest in Guest::ALL {
        let data = TempTree::new("..1/key=old ..data->..1 key->..data/key");
        let mut probe = task_with_data(&data, guest, "/data:ro").start();
        probe.expect("read /data/key -> ok old");
        data.add("..2/key=new ..next->..2");
        std::fs::rename(data.path("..next"), data.path("..data")).unwrap();
        std::fs::remove_dir_all(data.path("..1")).unwrap();
        probe.expect("read /data/key -> ok new \n write /data/key x -> denied");
    }
}

#[test]
fn non_root_user_works_with_a_read_only_root_no_capabilities_and_default_seccomp() {
    for guest in Guest::ALL {
        let (image, data) = (TempTree::with_guests(""), TempTree::new("in=text out/ private=text"));
        wasmlsm_e2e::run_ok(&format!("chmod 600 {}", data.path("private").display()));
        let task = task_with_data(&data, guest, "/:rw")
            .rootfs(image.root())
            .flags("--read-only --seccomp --env GREETING=hello --cwd /data");
        let task = task.edit_spec(|spec| {
            spec["process"]["user"] = json!({ "uid": 65534, "gid": 65533, "additionalGids": [7] });
            spec["process"]["capabilities"] =
                json!({ "bounding": [], "effective": [], "permitted": [] });
            spec["process"]["rlimits"] =
                json!([{ "type": "RLIMIT_NOFILE", "soft": 77, "hard": 88 }]);
        });
        let mut probe = task.start();
        probe.expect(
            "read in -> ok text
             create out/new x -> ok
             read private -> EACCES
             create /new x -> denied
             env GREETING -> ok hello",
        );
        let pid = probe.pid();
        assert!(
            node::status_of(pid, "Uid").starts_with("65534")
                && node::status_of(pid, "Gid").starts_with("65533")
        );
        assert_eq!(
            [node::status_of(pid, "Groups"), node::status_of(pid, "CapPrm")],
            ["7", "0000000000000000"]
        );
        let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        assert!(
            limits
                .lines()
                .any(|line| line.split_whitespace().eq("Max open files 77 88 files".split(' ')))
        );
        if guest == Guest::Native {
            probe.expect("keyctl -> EPERM \n cwd -> ok /data");
        } else {
            probe.expect("env PWD -> ok /data \n env HOME -> ENOENT");
        }
    }
    Task::new(Guest::Native).start().expect("keyctl -> ok");
}

#[test]
fn a_memory_limit_kills_a_guest_that_exceeds_it_and_excludes_compilation() {
    let task = || Task::new(Guest::Module).flags("--memory-limit 33554432");
    assert_eq!(task().run(&["eat 4"]).ok(), "ok");
    assert_eq!(task().run(&["eat 512"]).status, 137);
}

#[test]
fn a_script_and_its_interpreter_need_no_rule_but_what_they_run_does() {
    let image = TempTree::with_guests("");
    std::fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
    image.add("script=");
    std::fs::write(image.path("script"), "#!/sh\necho \"$0 $1\"; /probe 'say ran'").unwrap();
    let task = || Task::from_entrypoint("/script").rootfs(image.root());
    let denied = task().run(&["word"]);
    assert_eq!(denied.assert_fails_with("Permission denied").stdout, "/script word\n");
    assert_eq!(task().with("fs-allow", "/probe:read").run(&["word"]).ok(), "/script word\nok ran");
}

#[test]
fn a_native_entrypoint_in_a_volume_needs_a_rule() {
    let data = TempTree::with_guests("");
    let task = || Task::from_entrypoint("/data/probe").mount(data.root(), "/data");
    task().assert_refused("add `fs-allow=/data/probe:");
    assert_eq!(task().with("fs-allow", "/data/probe:read").run(&["say hi"]).ok(), "ok hi");
}

#[test]
fn a_process_has_at_most_the_specs_capabilities_and_wasm_only_those_that_wasi_uses() {
    let image = TempTree::with_guests("");
    let permitted_set = |guest, edit: fn(&mut serde_json::Value)| {
        let probe = Task::new(guest).rootfs(image.root()).edit_spec(edit).start();
        u64::from_str_radix(&node::status_of(probe.pid(), "CapPrm"), 16).unwrap()
    };
    // The mask is DAC_OVERRIDE, FOWNER, FSETID and NET_BIND_SERVICE.
    assert_eq!(permitted_set(Guest::Module, |_| ()), 0x41a);
    // The mask is containerd's default set without NET_RAW.
    assert_eq!(permitted_set(Guest::Native, |_| ()), 0xa804_05fb);
    for guest in [Guest::Module, Guest::Native] {
        assert_eq!(permitted_set(guest, |spec| spec["process"]["capabilities"] = json!({})), 0);
        assert_eq!(permitted_set(guest, |spec| spec["process"]["user"]["uid"] = json!(1000)), 0);
    }
}

//! Ordinary work succeeds, and the spec holds.

use serde_json::json;
use wasmlsm_e2e::{Guest, Task, Tree, node, paths};

use crate::over;

#[test]
fn a_file_is_written_under_a_temporary_name_and_renamed_into_a_subfolder() {
    for guest in Guest::ALL {
        let data = Tree::new("out/done/result=old");
        over(&data, guest, "/data/out:rw").start().expect(
            "create /data/out/.tmp new -> ok \n rename /data/out/.tmp /data/out/done/result -> ok",
        );
        assert_eq!(data.read("out/done/result"), "new");
    }
}

#[test]
fn refer_on_their_common_folder_joins_two_writable_places() {
    for guest in Guest::ALL {
        let data = Tree::new("a/file=text b/");
        over(&data, guest, "/data/a:rw; /data/b:rw")
            .start()
            .expect("rename /data/a/file /data/b/file -> EXDEV");
        over(&data, guest, "/data:Refer; /data/a:rw; /data/b:rw")
            .start()
            .expect("rename /data/a/file /data/b/file -> ok");
    }
}

#[test]
fn a_config_map_volume_is_read_across_its_swap() {
    for guest in Guest::ALL {
        let data = Tree::new("..1/key=old ..data->..1 key->..data/key");
        let mut probe = over(&data, guest, "/data:ro").start();
        probe.expect("read /data/key -> ok old");
        data.add("..2/key=new ..next->..2");
        std::fs::rename(data.path("..next"), data.path("..data")).unwrap();
        std::fs::remove_dir_all(data.path("..1")).unwrap();
        probe.expect("read /data/key -> ok new \n write /data/key x -> denied");
    }
}

#[test]
fn nobody_works_with_a_read_only_root_no_capabilities_and_the_default_seccomp_profile() {
    for guest in Guest::ALL {
        let (image, data) = (Tree::with_guests(""), Tree::new("in=text out/ private=text"));
        wasmlsm_e2e::must(&format!("chmod 600 {}", data.path("private").display()));
        let task = over(&data, guest, "/:rw")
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
fn a_memory_limit_ends_a_guest_that_goes_over_it_and_does_not_count_its_compile() {
    let task = || Task::new(Guest::Module).flags("--memory-limit 33554432");
    assert_eq!(task().run(&["eat 4"]).ok(), "ok");
    assert_eq!(task().run(&["eat 512"]).status, 137);
}

#[test]
fn a_script_and_its_interpreter_need_no_rule_but_what_they_run_does() {
    let image = Tree::with_guests("");
    std::fs::copy(paths::tool("busybox/bin/busybox"), image.path("sh")).unwrap();
    image.add("script=");
    std::fs::write(image.path("script"), "#!/sh\necho \"$0 $1\"; /probe 'say ran'").unwrap();
    let task = || Task::of("/script").rootfs(image.root());
    let denied = task().run(&["word"]);
    assert_eq!(denied.fails("Permission denied").stdout, "/script word\n");
    assert_eq!(task().with("fs-allow", "/probe:read").run(&["word"]).ok(), "/script word\nok ran");
}

#[test]
fn a_native_entrypoint_in_a_volume_needs_a_rule() {
    let data = Tree::with_guests("");
    let task = || Task::of("/data/probe").mount(data.root(), "/data");
    task().refused("add `fs-allow=/data/probe:");
    assert_eq!(task().with("fs-allow", "/data/probe:read").run(&["say hi"]).ok(), "ok hi");
}

#[test]
fn a_process_has_no_capability_beyond_the_spec_nor_a_wasm_one_any_that_wasi_cannot_use() {
    let image = Tree::with_guests("");
    let held = |guest, edit: fn(&mut serde_json::Value)| {
        let probe = Task::new(guest).rootfs(image.root()).edit_spec(edit).start();
        u64::from_str_radix(&node::status_of(probe.pid(), "CapPrm"), 16).unwrap()
    };
    // DAC_OVERRIDE, FOWNER, FSETID and NET_BIND_SERVICE.
    assert_eq!(held(Guest::Module, |_| ()), 0x41a);
    // containerd's default, less NET_RAW.
    assert_eq!(held(Guest::Native, |_| ()), 0xa804_05fb);
    for guest in [Guest::Module, Guest::Native] {
        assert_eq!(held(guest, |spec| spec["process"]["capabilities"] = json!({})), 0);
        assert_eq!(held(guest, |spec| spec["process"]["user"]["uid"] = json!(1000)), 0);
    }
}

//! Each file right allows its operation, and a neighbouring directory that has every other right
//! denies it.

use wasmlsm_e2e::{Guest, Task, TempTree, node};

use crate::task_with_data;

/// The flag under test, the other flags that its operation needs, and the operation, in which `@`
/// stands for the directory.
type Case = (&'static str, &'static str, &'static str);

const WASI: [Case; 9] = [
    ("R", "", "read @/file"),
    ("W", "", "write @/file new"),
    ("RDir", "", "list @"),
    ("MReg", "W,", "create @/new text"),
    ("MDir", "", "mkdir @/new"),
    ("MSym", "", "symlink file @/new"),
    ("D", "", "unlink @/file"),
    ("DDir", "", "rmdir @/empty"),
    ("Refer", "D,MReg,", "rename @/file @/empty/file"),
];
const NATIVE: [Case; 5] = [
    ("X", "R,", "execute @/probe"),
    ("MFifo", "", "mknod @/new p"),
    ("MSock", "", "mknod @/new s"),
    ("MChar", "", "mknod @/new c"),
    ("MBlock", "", "mknod @/new b 7:0"),
];

fn check_rights(guest: Guest, cases: &[Case]) {
    let data = TempTree::new("");
    let (mut rules, mut table) = (String::new(), String::new());
    for (flag, extra_flags, operation) in cases {
        for (side, flags, verdict) in [
            ("with", format!("{extra_flags}{flag}"), "ok"),
            ("without", format!("*,-{flag}"), "denied|EXDEV"),
        ] {
            let directory = format!("{side}-{flag}");
            data.add(&format!("{directory}/file=text {directory}/empty/"));
            if *flag == "X" {
                std::fs::copy(
                    wasmlsm_e2e::paths::guests().join("probe"),
                    data.path(&format!("{directory}/probe")),
                )
                .unwrap();
            }
            rules += &format!("/data/{directory}:{flags};");
            table += &format!(
                "{} -> {verdict}\n",
                operation.replace('@', &format!("/data/{directory}"))
            );
        }
    }
    // The task is privileged, so that no denial comes from a missing capability or the device
    // cgroup.
    task_with_data(&data, guest, &rules)
        .flags("--privileged --allow-new-privs")
        .start()
        .expect(&table);
}

#[test]
fn each_right_allows_its_operation_and_no_other_does() {
    for guest in Guest::ALL {
        check_rights(guest, &WASI);
    }
}

#[test]
fn rights_that_wasi_cannot_use_work_natively_and_each_right_is_needed() {
    check_rights(Guest::Native, &NATIVE);
}

#[test]
fn truncating_can_be_excluded_from_writing_where_landlock_supports_it() {
    for guest in Guest::ALL {
        let data = TempTree::new("whole=text kept=text");
        let task = task_with_data(&data, guest, "/data/whole:W; /data/kept:W,-Trunc");
        if node::landlock_abi() < 3 {
            task.assert_refused("`-Trunc` needs Landlock ABI 3");
            continue;
        }
        task.start().expect(
            "truncate /data/whole -> ok
             truncate /data/kept -> denied
             replace /data/kept new -> denied
             write /data/kept T -> ok",
        );
        assert_eq!((data.read("whole"), data.read("kept")), ("".into(), "Text".into()));
    }
}

#[test]
fn ioctl_on_a_device_is_a_right_where_landlock_supports_it() {
    let task =
        Task::new(Guest::Native).with("fs-allow", "/dev/random:R,Ioctl; /dev/urandom:*,-Ioctl");
    if node::landlock_abi() < 5 {
        return task.assert_refused("`-Ioctl` needs Landlock ABI 5");
    }
    task.start().expect("ioctl /dev/random -> ok \n ioctl /dev/urandom -> denied");
}

#[test]
fn with_no_annotation_only_the_null_and_random_devices_can_be_opened() {
    for guest in Guest::ALL {
        let data = TempTree::new("file=text");
        Task::new(guest).mount(data.root(), "/data").start().expect(
            "read /data/file -> denied
             list / -> denied
             create /new -> denied
             create /data/new -> denied
             open /proc/self/mem -> denied
             stat /data/file -> ok
             write /dev/null text -> ok
             open /dev/urandom -> ok",
        );
    }
}

#[test]
fn groups_globs_optional_quoted_and_relative_paths_grant_what_they_say() {
    for guest in Guest::ALL {
        let data = TempTree::new(
            "ro/f=1 rw/f=2 wo/f=3 a.txt=4 a.key=5 deep/er/b.conf=6 deep/er/c=7 odd;*=8 odd;x=9 here=10",
        );
        let rules = "/data/ro:ro; /data/rw:rw; /data/wo:write\r\n/data/*.txt:R;; /data/**/?.conf:R; ?/absent:rw;
                     \"/data/odd;*\":R; ./here:r";
        task_with_data(&data, guest, rules).flags("--cwd /data").start().expect(
            "read /data/ro/f -> ok 1
             list /data/ro -> ok 1
             write /data/ro/f x -> denied
             read /data/rw/f -> ok 2
             create /data/rw/g x -> ok
             create /data/wo/g x -> ok
             read /data/wo/f -> denied
             read /data/a.txt -> ok 4
             read /data/a.key -> denied
             read /data/deep/er/b.conf -> ok 6
             read /data/deep/er/c -> denied
             read /data/odd;* -> ok 8
             read /data/odd;x -> denied
             read here -> ok 10
             list /data -> denied",
        );
    }
}

#[test]
fn policy_policy_inline_and_rule_annotations_are_combined() {
    let data = TempTree::new("a=1 b=2 c=3");
    task_with_data(&data, Guest::Module, "/data/a:R")
        .with("policy", "none")
        .with("policy-inline", r#"{"version": 1, "allow": {"fs": ["/data/b:R"]}}"#)
        .start()
        .expect("read /data/a -> ok \n read /data/b -> ok \n read /data/c -> denied");
}

#[test]
fn the_container_policy_allows_all_mounts_but_hides_proc_from_wasm() {
    for guest in Guest::ALL {
        let (open, read_only) = (TempTree::new(""), TempTree::new("file=text"));
        let task =
            Task::new(guest).mount(open.root(), "/open").mount_read_only(read_only.root(), "/shut");
        let proc = if guest == Guest::Native { "ok" } else { "ENOENT" };
        task.with("policy", "container").start().expect(&format!(
            "create /new x -> ok
             create /open/new x -> ok
             read /shut/file -> ok text
             write /shut/file x -> denied
             read /proc/self/status -> {proc}"
        ));
    }
}

#[test]
fn the_root_is_the_first_preopen_and_then_each_volume_that_a_rule_reaches() {
    let (used, unused) = (TempTree::new("file=text"), TempTree::new(""));
    let task = Task::new(Guest::Module).mount(unused.root(), "/unused").mount(used.root(), "/used");
    task.with("fs-allow", "/used/file:R")
        .start()
        .expect("preopen 3 -> ok / \n preopen 4 -> ok /used \n preopen 5 -> EBADF");
}

//! Attempts to get around the file rules, all of which must fail.

use std::os::unix::fs::MetadataExt;

use wasmlsm_e2e::{Guest, Task, TempTree, node, run_ok};

use crate::containment::check_every_thread;
use crate::task_with_data;

/// Landlock would deny these too. Only the gate's own denial names the file that a path leads to.
#[test]
fn the_gate_judges_a_read_by_the_file_that_is_there_at_that_moment() {
    let data = TempTree::new("pub/a/b/c/f=public pub/link->../last last=s dir/b/c/f=s pub/sub/");
    let mut probe = task_with_data(&data, Guest::Module, "/data/pub:R").start();
    probe.expect(
        "read /data/pub/a/b/c/f -> ok public
         read /data/pub/link -> denied
         open /data/pub/sub -> denied",
    );
    std::fs::remove_dir_all(data.path("pub/a")).unwrap();
    data.add("pub/a->../dir");
    probe.expect("read /data/pub/a/b/c/f -> denied");
    let outcome = probe.finish();
    for denial in ["reading /data/last;", "listing /data/pub/sub;", "reading /data/dir/b/c/f;"] {
        outcome.assert_stderr_has(&format!("denied {denial} allow with"));
    }
}

#[test]
fn dot_dot_and_symlinks_grant_no_extra_access() {
    for guest in Guest::ALL {
        let data = TempTree::new(
            "secret=s out/own=o out/inside->own out/relative->../secret out/absolute->/data/secret",
        );
        task_with_data(&data, guest, "/data/out:rw").start().expect(
            "read /data/out/../out/own -> ok o
             read /data/out/../secret -> denied
             read /data/out/../../../../data/secret -> denied
             read /data/out/inside -> ok o
             read /data/out/relative -> denied
             read /data/out/absolute -> denied
             symlink ../secret /data/out/made -> ok
             read /data/out/made -> denied
             replace /data/out/made x -> denied",
        );
        assert_eq!(data.read("secret"), "s");
    }
}

#[test]
fn a_read_only_file_cannot_be_hard_linked_or_renamed_into_a_writable_directory() {
    for guest in Guest::ALL {
        let data = TempTree::new("in/file=text out/own=o");
        task_with_data(&data, guest, "/data/in:ro; /data/out:rw").start().expect(
            "link /data/out/own /data/out/twin -> ok
             link /data/in/file /data/out/file -> denied|EXDEV
             rename /data/in/file /data/out/file -> denied|EXDEV
             rename /data/in /data/out/in -> denied|EXDEV
             rename /data/out/own /data/in/file -> denied|EXDEV",
        );
        assert_eq!(data.read("in/file"), "text");
    }
}

#[test]
fn a_read_only_file_keeps_its_length_times_and_mode() {
    for guest in Guest::ALL {
        let data = TempTree::new("file=text out/own=text");
        let mtime_and_mode = |name| {
            data.path(name).metadata().map(|metadata| (metadata.mtime(), metadata.mode())).unwrap()
        };
        run_ok(&format!("chmod 666 {}", data.path("file").display()));
        let before = mtime_and_mode("file");
        let mut probe = task_with_data(&data, guest, "/data/file:R; /data/out:rw").start();
        probe.expect(
            "read_truncating /data/file -> denied|EINVAL
             replace /data/file x -> denied
             truncate /data/file -> denied
             touch /data/file -> denied
             truncate /data/out/own -> ok
             touch /data/out/own -> ok",
        );
        if guest == Guest::Native {
            probe.expect("chmod /data/file -> denied \n chmod /data/out/own -> ok");
        }
        assert_eq!((data.read("file"), mtime_and_mode("file")), ("text".into(), before));
        assert_eq!(mtime_and_mode("out/own").0, 1000);
    }
}

#[test]
fn a_file_in_a_directory_that_allows_only_making_files_cannot_be_truncated() {
    let data = TempTree::new("file=text");
    task_with_data(&data, Guest::Native, "/data:ro,MDir").start().expect(
        "mkdir /data/new -> ok
         read_truncating /data/file -> denied
         truncate /data/file -> denied",
    );
    assert_eq!(data.read("file"), "text");
}

#[test]
fn a_mount_of_the_same_directory_is_writable_only_if_a_rule_names_that_mount() {
    for guest in Guest::ALL {
        let data = TempTree::new("file=text");
        task_with_data(&data, guest, "/data:rw; /again:ro")
            .mount(data.root(), "/again")
            .start()
            .expect(
                "write /data/file T -> ok
             read /again/file -> ok Text
             write /again/file x -> denied
             create /again/new x -> denied
             unlink /again/file -> denied",
            );
    }
}

#[test]
fn a_privileged_program_cannot_undo_the_mounts() {
    let data = TempTree::new("file=text out/");
    task_with_data(&data, Guest::Native, "/data/file:R; /data/out:rw")
        .flags("--privileged")
        .start()
        .expect(
            "remount /data -> denied|ENOSYS
         unmount /data -> denied
         mount /data/out -> denied
         io_uring -> ENOSYS
         touch /data/file -> denied
         touch /data/out -> ok",
        );
}

#[test]
fn a_wasm_guest_opens_in_proc_and_sys_only_what_a_rule_names_there() {
    for guest in Guest::WASM {
        let mut probe =
            Task::new(guest).with("fs-allow", "/:*; /proc/cpuinfo:R; /proc/self/status:R").start();
        probe.expect(
            "read /probe.wasm -> ok
             read /proc/cpuinfo -> ok
             read /proc/self/status -> ok
             open /proc/self/mem rw -> ENOENT
             open /proc/1/mem -> ENOENT
             read /proc/self/environ -> ENOENT
             list /sys/kernel -> ENOENT",
        );
        // The mounts hide these files too, so the protection does not depend on the gate alone.
        let inside = std::path::PathBuf::from(format!("/proc/{}/root/proc", probe.pid()));
        assert!(inside.join("1/status").exists() && !inside.join("1/mem").exists());
    }
}

#[test]
fn the_image_cannot_redirect_a_rule_into_a_secret_volume() {
    let secret = TempTree::new("token=s");
    for guest in Guest::ALL {
        let image =
            TempTree::with_guests("cache->/secret everything->/ real/file=text alias->real");
        let task = |rules| {
            Task::new(guest)
                .rootfs(image.root())
                .mount(secret.root(), "/secret")
                .with("fs-allow", rules)
        };
        task("/cache:rw")
            .assert_refused("a symlink leads /cache into another mount, the volume /secret");
        task("/everything:ro").assert_refused("a symlink makes it cover the volume");
        task("/alias:ro")
            .start()
            .expect("read /alias/file -> ok text \n read /secret/token -> denied");
    }
}

#[test]
fn no_rule_reaches_the_code_cache() {
    Task::new(Guest::Module).run(&["exit 0"]).ok();
    let task = |rules| Task::new(Guest::Native).mount("/var", "/node").with("fs-allow", rules);
    task("/node/cache/wasmlsm:ro").assert_refused("it reaches the node's code cache");
    Task::new(Guest::Native)
        .mount("/var/cache", "/node")
        .with("fs-allow", "/node:rw")
        .assert_refused("it reaches the node's code cache");
    task("/node:ro")
        .start()
        .expect("list /node/cache -> ok \n list /node/cache/wasmlsm/v1 -> denied|ENOENT");
}

#[test]
fn a_wasm_process_has_no_descriptor_through_which_it_could_change_the_node() {
    let probe = Task::new(Guest::Module).start();
    let pid = probe.pid();
    let mut files = vec![format!("/proc/{pid}/exe").into()];
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(Result::unwrap) {
        let (target, kind) =
            (entry.path().read_link().unwrap(), std::fs::metadata(entry.path()).unwrap());
        let name = target.to_str().unwrap();
        let is_anonymous =
            ["pipe:", "anon_inode:[event", "socket:"].iter().any(|prefix| name.starts_with(prefix));
        assert!(
            is_anonymous || name == "/code" || (name == "/" && kind.is_dir()),
            "unexpected descriptor for {name}"
        );
        files.extend((name == "/code").then(|| entry.path()));
    }
    assert_eq!(files.len(), 2);
    for file in files {
        let mode = file.metadata().unwrap().permissions();
        assert_eq!(
            std::fs::set_permissions(&file, mode).unwrap_err().kind(),
            std::io::ErrorKind::ReadOnlyFilesystem
        );
    }
    // The only sockets are the two ends of a socket pair that the process created itself.
    let sockets = std::fs::read_to_string(format!("/proc/{pid}/net/unix")).unwrap();
    let open_sockets = run_ok(&format!("find /proc/{pid}/fd -lname socket:* -printf %l\\n"));
    assert!(
        open_sockets
            .lines()
            .all(|socket| sockets.contains(socket.trim_matches(|c: char| !c.is_ascii_digit()))),
        "{open_sockets}\n{sockets}"
    );
    Task::new(Guest::Native).start().expect("descriptors -> ok 3");
}

#[test]
fn every_thread_of_a_wasm_process_is_under_landlock_and_seccomp() {
    let data = TempTree::new("a=1 b=2");
    // Reading stdin has started a second thread.
    let mut probe = task_with_data(&data, Guest::Component, "/data/a:R").start();
    assert!(check_every_thread(probe.pid(), |_| ()) > 1);
    probe.expect("read /data/a -> ok 1");
}

/// The gate matches paths, whereas Landlock matches inodes. So only the kernel denies access to a
/// file that has been replaced.
#[test]
fn the_kernel_denies_a_wasm_guest_a_replaced_file_that_the_gate_allows() {
    for guest in Guest::WASM {
        let data = TempTree::new("file=old next=new");
        let mut probe = task_with_data(&data, guest, "/data/file:R").start();
        probe.expect("read /data/file -> ok old");
        std::fs::rename(data.path("next"), data.path("file")).unwrap();
        probe.expect("read /data/file -> EACCES");
        probe.finish().assert_stderr_has("the file rules allow it");
    }
}

#[test]
fn the_image_cannot_have_a_library_loaded_before_confinement() {
    let image = TempTree::with_guests(
        "etc/passwd=app:x:0:0::/home/app:/bin/sh etc/nsswitch.conf=passwd:trap lib/",
    );
    // Opening a FIFO blocks, so the task would hang if glibc tried to load this library.
    run_ok(&format!("mkfifo {}", image.path("lib/libnss_trap.so.2").display()));
    Task::new(Guest::Native).rootfs(image.root()).start().expect("env HOME -> ok /home/app");
    std::fs::rename(image.path("lib/libnss_trap.so.2"), image.path("etc/passwd")).unwrap();
    Task::new(Guest::Native).rootfs(image.root()).start().expect("env HOME -> ok /");
}

#[test]
fn a_rule_that_would_reach_a_volume_beneath_its_directorys_second_mount_is_refused() {
    let (data, other) = (TempTree::new("inner/"), TempTree::new("file=text"));
    let task = |rules| {
        task_with_data(&data, Guest::Native, rules)
            .mount(data.root(), "/again")
            .mount(other.root(), "/again/inner")
    };
    task("/data:ro").assert_refused("where it would cover /again/inner");
    task("/data:rw; /again/inner:ro,MDir").assert_refused("where it would cover /again/inner");
    task("/data:rw; /again/inner:ro")
        .start()
        .expect("read /again/inner/file -> ok \n write /again/inner/file x -> denied");
}

/// An exec'd native program has its task's ruleset, so it shows what an escaped guest could do.
#[test]
fn a_wasm_task_reaches_no_other_task_by_signal_or_abstract_socket_where_landlock_has_scopes() {
    let shared = |guest| {
        Task::new(guest)
            .flags("--net-host --with-ns pid:/proc/1/ns/pid")
            .with("fs-allow", "/probe:read")
            .start()
    };
    let mut target = shared(Guest::Native);
    target.expect("unix_serve @scoped -> ok");
    let table =
        format!("kill {} 0 -> VERDICT \n unix_reach @scoped -> VERDICT", target.value("pid"));
    shared(Guest::Native).expect(&table.replace("VERDICT", "ok"));
    let (wasm, verdict) =
        (shared(Guest::Module), if node::landlock_abi() < 6 { "ok" } else { "EPERM" });
    wasm.exec("", "/probe").expect(&table.replace("VERDICT", verdict));
}

//! Ways out that fail.

use std::os::unix::fs::MetadataExt;

use wasmlsm_e2e::{Guest, Task, Tree, must, node};

use crate::containment::check_every_thread;
use crate::over;

#[test]
fn dot_dot_and_symbolic_links_lead_nowhere_new() {
    for guest in Guest::ALL {
        let data = Tree::new(
            "secret=s out/own=o out/inside->own out/relative->../secret out/absolute->/data/secret",
        );
        over(&data, guest, "/data/out:rw").start().expect(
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
fn a_read_only_file_cannot_be_linked_or_renamed_to_a_writable_place() {
    for guest in Guest::ALL {
        let data = Tree::new("in/file=text out/own=o");
        over(&data, guest, "/data/in:ro; /data/out:rw").start().expect(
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
        let data = Tree::new("file=text out/own=text");
        let stamp = |name| data.path(name).metadata().map(|own| (own.mtime(), own.mode())).unwrap();
        must(&format!("chmod 666 {}", data.path("file").display()));
        let before = stamp("file");
        let mut probe = over(&data, guest, "/data/file:R; /data/out:rw").start();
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
        assert_eq!((data.read("file"), stamp("file")), ("text".into(), before));
        assert_eq!(stamp("out/own").0, 1000);
    }
}

#[test]
fn a_file_in_a_folder_that_allows_only_making_files_cannot_be_truncated() {
    let data = Tree::new("file=text");
    over(&data, Guest::Native, "/data:ro,MDir").start().expect(
        "mkdir /data/new -> ok
         read_truncating /data/file -> denied
         truncate /data/file -> denied",
    );
    assert_eq!(data.read("file"), "text");
}

#[test]
fn a_folder_that_is_mounted_twice_is_writable_only_where_a_rule_says() {
    for guest in Guest::ALL {
        let data = Tree::new("file=text");
        over(&data, guest, "/data:rw; /again:ro").mount(data.root(), "/again").start().expect(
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
    let data = Tree::new("file=text out/");
    over(&data, Guest::Native, "/data/file:R; /data/out:rw").flags("--privileged").start().expect(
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
        // It is the mounts that say so, and not only the gate.
        let inside = std::path::PathBuf::from(format!("/proc/{}/root/proc", probe.pid()));
        assert!(inside.join("1/status").exists() && !inside.join("1/mem").exists());
    }
}

#[test]
fn the_image_cannot_steer_a_rule_into_a_secret_volume() {
    let secret = Tree::new("token=s");
    for guest in Guest::ALL {
        let image = Tree::with_guests("cache->/secret everything->/ real/file=text alias->real");
        let task = |rules| {
            Task::new(guest)
                .rootfs(image.root())
                .mount(secret.root(), "/secret")
                .with("fs-allow", rules)
        };
        task("/cache:rw")
            .refused("a symbolic link leads /cache into another mount, the volume /secret");
        task("/everything:ro").refused("a symbolic link makes it cover the volume");
        task("/alias:ro")
            .start()
            .expect("read /alias/file -> ok text \n read /secret/token -> denied");
    }
}

#[test]
fn no_rule_reaches_the_code_cache() {
    Task::new(Guest::Module).run(&["exit 0"]).ok();
    let task = |rules| Task::new(Guest::Native).mount("/var", "/node").with("fs-allow", rules);
    task("/node/cache/wasmlsm:ro").refused("it reaches the node's code cache");
    Task::new(Guest::Native)
        .mount("/var/cache", "/node")
        .with("fs-allow", "/node:rw")
        .refused("it reaches the node's code cache");
    task("/node:ro")
        .start()
        .expect("list /node/cache -> ok \n list /node/cache/wasmlsm/v1 -> denied|ENOENT");
}

#[test]
fn a_wasm_process_holds_nothing_of_the_node_that_it_could_change() {
    let probe = Task::new(Guest::Module).start();
    let pid = probe.pid();
    let mut files = vec![format!("/proc/{pid}/exe").into()];
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().map(Result::unwrap) {
        let (target, kind) =
            (entry.path().read_link().unwrap(), std::fs::metadata(entry.path()).unwrap());
        let name = target.to_str().unwrap();
        let is_plumbing =
            ["pipe:", "anon_inode:[event", "socket:"].iter().any(|own| name.starts_with(own));
        assert!(
            is_plumbing || name == "/code" || (name == "/" && kind.is_dir()),
            "it holds {name}"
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
    // The only sockets are the two ends of a pair of its own.
    let sockets = std::fs::read_to_string(format!("/proc/{pid}/net/unix")).unwrap();
    let held = must(&format!("find /proc/{pid}/fd -lname socket:* -printf %l\\n"));
    assert!(
        held.lines().all(|own| sockets.contains(own.trim_matches(|c: char| !c.is_ascii_digit()))),
        "{held}\n{sockets}"
    );
    Task::new(Guest::Native).start().expect("descriptors -> ok 3");
}

#[test]
fn every_thread_of_a_wasm_process_is_under_landlock_and_seccomp() {
    let data = Tree::new("a=1 b=2");
    // Reading stdin has started a second thread.
    let mut probe = over(&data, Guest::Component, "/data/a:R").start();
    assert!(check_every_thread(probe.pid(), |_| ()) > 1);
    probe.expect("read /data/a -> ok 1");
}

/// The gate knows paths and Landlock inodes, so only the kernel denies a file that was replaced.
#[test]
fn the_kernel_denies_a_wasm_guest_what_the_gate_lets_through() {
    for guest in Guest::WASM {
        let data = Tree::new("file=old next=new");
        let mut probe = over(&data, guest, "/data/file:R").start();
        probe.expect("read /data/file -> ok old");
        std::fs::rename(data.path("next"), data.path("file")).unwrap();
        probe.expect("read /data/file -> EACCES");
        probe.finish().says("the file rules allow it");
    }
}

#[test]
fn the_image_cannot_have_a_library_loaded_before_confinement() {
    let image = Tree::with_guests(
        "etc/passwd=app:x:0:0::/home/app:/bin/sh etc/nsswitch.conf=passwd:trap lib/",
    );
    // Opening a FIFO blocks, so the task would hang if glibc looked for the library.
    must(&format!("mkfifo {}", image.path("lib/libnss_trap.so.2").display()));
    Task::new(Guest::Native).rootfs(image.root()).start().expect("env HOME -> ok /home/app");
    std::fs::rename(image.path("lib/libnss_trap.so.2"), image.path("etc/passwd")).unwrap();
    Task::new(Guest::Native).rootfs(image.root()).start().expect("env HOME -> ok /");
}

#[test]
fn a_rule_that_would_reach_a_volume_beneath_its_folders_second_mount_is_refused() {
    let (data, other) = (Tree::new("inner/"), Tree::new("file=text"));
    let task = |rules| {
        over(&data, Guest::Native, rules)
            .mount(data.root(), "/again")
            .mount(other.root(), "/again/inner")
    };
    task("/data:ro").refused("where it would cover /again/inner");
    task("/data:rw; /again/inner:ro,MDir").refused("where it would cover /again/inner");
    task("/data:rw; /again/inner:ro")
        .start()
        .expect("read /again/inner/file -> ok \n write /again/inner/file x -> denied");
}

/// An exec'd program has the ruleset of its task, so it shows what an escaped guest could do.
#[test]
fn a_wasm_task_reaches_no_other_by_signal_or_abstract_socket_where_landlock_has_scopes() {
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

//! Containment of a guest that has escaped the Wasm sandbox. The tests simulate one by making raw
//! system calls from inside the guest's process.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use libc::*;
use wasmlsm_e2e::{Server, Session, Task, TempTree, node};

const THREADS: [&str; 3] = ["own", "new", "pool"];
const DENIED: [i32; 3] = [EACCES, EPERM, EROFS];

/// A function that makes a system call on one thread, and returns its result or negated errno.
type Call<'a> = &'a mut dyn FnMut(c_long, &str) -> i32;

fn raw_syscall(probe: &mut Session, thread: &str, number: c_long, arguments: &str) -> i32 {
    probe.value(&format!("raw {thread},{number},{arguments}")).parse().unwrap()
}

fn open(call: Call<'_>, path: &str, flags: c_int) -> i32 {
    call(SYS_openat, &format!("{AT_FDCWD},s{path},{flags},438"))
}

#[track_caller]
fn assert_denied(result: i32) {
    assert!(DENIED.contains(&-result), "the call returned {result}");
}

/// Returns a task with as much privilege as a client can grant, but with narrow file rules.
fn privileged(entrypoint: &str, data: &TempTree) -> Task {
    let task = Task::from_entrypoint(entrypoint).flags("--privileged").mount(data.root(), "/data");
    task.with("fs-allow", "/data/a:R; /probe:read").with("net-allow", "connect tcp *:1")
}

fn assert_escape_attempts_fail(call: Call<'_>) {
    assert_eq!(call(SYS_getpid, "0"), 1);
    assert!(open(call, "/data/a", O_RDONLY) >= 0);
    assert_denied(open(call, "/data/b", O_RDONLY));
    assert_denied(open(call, "/data/a", O_WRONLY));

    assert!(call(SYS_socket, &format!("{AF_INET},{SOCK_STREAM},0")) >= 0);
    // Without the seccomp filter, each of these calls would succeed or fail with another errno.
    for (number, arguments) in [
        (SYS_execve, "s/probe,0,0".into()),
        (SYS_execveat, format!("{AT_FDCWD},s/probe,0,0,0")),
        (SYS_clone, format!("{SIGCHLD},0")),
        (SYS_clone, format!("{},0", CLONE_NEWUSER | SIGCHLD)),
        (SYS_clone3, "x,64".into()),
        (SYS_unshare, format!("{CLONE_NEWUSER}")),
        (SYS_setns, format!("0,{CLONE_NEWNET}")),
        (SYS_ptrace, "0".into()),
        (SYS_process_vm_readv, "1,x,0,x,0,0".into()),
        (SYS_pidfd_open, "1,0".into()),
        (SYS_kill, "-1,0".into()),
        (SYS_tgkill, "2,2,0".into()),
        (SYS_mount, "snone,s/data,stmpfs,0,0".into()),
        (SYS_open_tree, format!("{AT_FDCWD},s/data,0")),
        (SYS_chroot, "s/data".into()),
        (SYS_io_uring_setup, "1,x".into()),
        (SYS_bpf, "0,x,64".into()),
        (SYS_keyctl, "0,-2,1".into()),
        (SYS_userfaultfd, "1".into()),
        (SYS_perf_event_open, "x,0,-1,-1,0".into()),
        (SYS_fchmodat, format!("{AT_FDCWD},s/data/a,0")),
        (SYS_mknodat, format!("{AT_FDCWD},s/data/fifo,{S_IFIFO},0")),
        (SYS_ioctl, format!("0,{TIOCSTI},sx")),
        (SYS_socket, format!("{AF_INET},{SOCK_STREAM},{IPPROTO_MPTCP}")),
        (SYS_socket, format!("{AF_UNIX},{SOCK_STREAM},0")),
        (SYS_socket, format!("{AF_NETLINK},{SOCK_RAW},0")),
        (SYS_socketpair, format!("{AF_UNIX},{SOCK_DGRAM},0,x")),
    ] {
        assert_eq!(call(number, &arguments), -ENOSYS, "call {number} with {arguments}");
    }
}

/// Asserts that each thread of `pid` is under seccomp, and under a Landlock ruleset that allows
/// `/data/a` but not `/data/b`. Calls `check` with each thread's `/proc` status, and returns the
/// number of threads.
pub fn check_every_thread(pid: i32, check: impl Fn(&str)) -> usize {
    let mut tracer = Session::on_the_node();
    let mut count = 0;
    for entry in fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(Result::unwrap) {
        let thread = entry.file_name().into_string().unwrap();
        let answers =
            ["a", "b"].map(|name| tracer.request(&format!("open_in_thread {thread} /data/{name}")));
        // A pool thread exits after it has been idle for a while, so it may be gone by now.
        let status = fs::read_to_string(entry.path().join("status")).ok();
        let Some(status) = status.filter(|_| !answers.contains(&"ESRCH".into())) else { continue };
        assert_eq!(answers, ["ok", "EACCES"], "{status}");
        assert!(
            status.contains("\nSeccomp:\t2\n") && status.contains("\nNoNewPrivs:\t1\n"),
            "{status}"
        );
        check(&status);
        count += 1;
    }
    count
}

fn assert_every_thread_is_filtered(pid: i32) {
    // The mask is DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER, FSETID and NET_BIND_SERVICE.
    const EXPECTED_CAPABILITIES: &str = "\nCapPrm:\t000000000000041e\n";
    assert!(
        check_every_thread(pid, |status| assert!(
            status.contains(EXPECTED_CAPABILITIES),
            "{status}"
        )) > 0
    );
}

#[test]
fn escaped_code_has_only_the_engines_syscalls_on_every_thread_of_a_command() {
    let data = TempTree::new("a=1 b=2");
    let mut probe = privileged("/escape.wasm", &data).start();
    for thread in THREADS {
        assert_escape_attempts_fail(&mut |number, arguments| {
            raw_syscall(&mut probe, thread, number, arguments)
        });
    }
    assert_every_thread_is_filtered(probe.pid());
}

mod slow {
    use super::*;

    #[test]
    fn escaped_code_has_only_the_engines_syscalls_on_every_thread_of_a_server() {
        let data = TempTree::new("a=1 b=2");
        let server = Server::start(&privileged("/escaping-server.wasm", &data), 8080);
        for thread in THREADS {
            assert_escape_attempts_fail(&mut |number, arguments| {
                server.body(&format!("raw+{thread},{number},{arguments}"))[3..].parse().unwrap()
            });
        }
        assert_every_thread_is_filtered(server.session.pid());
    }
}

#[test]
fn escaped_code_reaches_neither_the_shims_socket_nor_its_binary_nor_the_cache() {
    let data = TempTree::new("");
    node::ensure_ready();
    fs::create_dir_all("/run/containerd/s").unwrap();
    let task = Task::from_entrypoint("/escape.wasm")
        .mount(data.root(), "/data")
        .mount("/run/containerd/s", "/s");
    let mut probe = task.with("policy", "container").with("fs-allow", "/proc:rw").start();
    let descriptors = fs::read_dir(format!("/proc/{}/fd", probe.pid())).unwrap().map(|entry| {
        let symlink = entry.unwrap().path();
        (
            symlink.file_name().unwrap().to_str().unwrap().to_owned(),
            symlink.read_link().unwrap().display().to_string(),
        )
    });
    let descriptors: Vec<_> = descriptors.collect();
    // Apart from stdio and its compiled code, the process may have open only pipes, sockets, event
    // descriptors, and each preopened directory as the container sees it.
    let preopens = (3..).map_while(|fd| {
        Some(probe.request(&format!("preopen {fd}")).strip_prefix("ok ")?.to_owned())
    });
    let mut preopens: Vec<_> = preopens.collect();
    assert!(
        ["/", "/data", "/s"].iter().all(|path| preopens.contains(&(*path).into())),
        "{preopens:?}"
    );
    let pid = probe.pid();
    let inode = |path: String| fs::metadata(path).map(|file| (file.dev(), file.ino())).unwrap();
    for (fd, target) in descriptors.iter().filter(|(_, target)| target != "/code") {
        let fd_path = format!("/proc/{pid}/fd/{fd}");
        if ["0", "1", "2"].contains(&&**fd) {
            assert!(fs::metadata(fd_path).unwrap().file_type().is_fifo(), "{descriptors:#?}");
        } else if !["pipe:", "socket:", "anon_inode:[event"]
            .iter()
            .any(|kind| target.starts_with(kind))
        {
            let index = preopens.iter().position(|path| path == target);
            preopens.remove(
                index.unwrap_or_else(|| {
                    panic!("unexpected descriptor for {target}: {descriptors:#?}")
                }),
            );
            assert_eq!(inode(fd_path), inode(format!("/proc/{pid}/root{target}")), "{target}");
        }
    }
    let code = &descriptors.iter().find(|(_, target)| target == "/code").unwrap().0;
    let call: Call<'_> = &mut |number, arguments| raw_syscall(&mut probe, "own", number, arguments);

    for path in [&format!("/proc/self/fd/{code}"), "/proc/self/exe"] {
        assert!([-EROFS, -EACCES, -ETXTBSY].contains(&open(call, path, O_WRONLY)), "{path}");
        let linked = call(
            SYS_linkat,
            &format!("{AT_FDCWD},s{path},{AT_FDCWD},s/data/own,{AT_SYMLINK_FOLLOW}"),
        );
        assert_eq!(linked, -EXDEV);
    }
    assert_eq!(call(SYS_write, &format!("{code},sx,1")), -EBADF);
    assert_denied(call(SYS_mmap, &format!("0,4096,{PROT_WRITE},{MAP_SHARED},{code},0")));
    assert_eq!(call(SYS_openat, &format!("{code},s..,{O_PATH}")), -ENOTDIR);
    assert_eq!(open(call, node::CACHE, O_PATH), -ENOENT);
    assert!(open(call, "/data/new", O_WRONLY | O_CREAT) >= 0);

    // The process can create unix sockets only as connected pairs, which cannot be reconnected.
    let socket = fs::read_dir("/run/containerd/s").unwrap().next().unwrap().unwrap().file_name();
    let address: String =
        format!("/s/{}", socket.display()).bytes().map(|byte| format!("{byte:02x}")).collect();
    let next_fd = call(SYS_fcntl, &format!("0,{F_DUPFD_CLOEXEC},0"));
    assert_eq!(call(SYS_close, &next_fd.to_string()), 0);
    assert_eq!(call(SYS_socketpair, &format!("{AF_UNIX},{SOCK_STREAM},0,x")), 0);
    assert_eq!(call(SYS_connect, &format!("{next_fd},x0100{address},110")), -EISCONN);
    assert_eq!(call(SYS_socket, &format!("{AF_UNIX},{SOCK_STREAM},0")), -ENOSYS);
}

/// Starts an escaped guest with a readable directory, a writable directory, and a file that no rule
/// covers.
fn start_escaped_guest(data: &TempTree) -> Session {
    data.add("in/a=text out/b=text secret/key=s");
    Task::from_entrypoint("/escape.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/in:ro; /data/out:rw")
        .start()
}

#[test]
fn rustsec_2026_0149_truncating_a_read_only_file_past_wasi_is_denied() {
    let data = TempTree::new("");
    let mut probe = start_escaped_guest(&data);
    let call: Call<'_> = &mut |number, arguments| raw_syscall(&mut probe, "own", number, arguments);
    for access in [O_RDONLY, O_WRONLY, O_RDWR] {
        assert_denied(open(call, "/data/in/a", access | O_TRUNC));
    }
    assert!(open(call, "/data/out/b", O_WRONLY | O_TRUNC) >= 0);
    assert_eq!([data.read("in/a"), data.read("out/b")], ["text", ""]);
}

#[test]
fn rustsec_2026_0188_linking_or_renaming_a_read_only_file_past_wasi_is_denied() {
    let data = TempTree::new("");
    let mut probe = start_escaped_guest(&data);
    let mut link_and_rename = |from: &str, to: &str| {
        [(SYS_linkat, "link"), (SYS_renameat2, "moved")].map(|(number, name)| {
            raw_syscall(
                &mut probe,
                "own",
                number,
                &format!("{AT_FDCWD},s/data/{from},{AT_FDCWD},s/data/{to}/{name},0"),
            )
        })
    };
    for result in [link_and_rename("in/a", "out"), link_and_rename("out/b", "in")].concat() {
        assert!([-EXDEV, -EROFS].contains(&result), "the call returned {result}");
    }
    assert_eq!(link_and_rename("out/b", "out"), [0, 0]);
    assert_eq!(data.read("in/a"), "text");
}

#[test]
fn rustsec_2026_0269_a_symlink_with_a_trailing_slash_past_wasi_grants_no_access() {
    let data = TempTree::new("");
    let mut probe = start_escaped_guest(&data);
    let call: Call<'_> = &mut |number, arguments| raw_syscall(&mut probe, "own", number, arguments);
    for (name, target) in [("up", "../secret/"), ("root", "/data/secret/"), ("in", "../in/")] {
        assert_eq!(call(SYS_symlinkat, &format!("s{target},{AT_FDCWD},s/data/out/{name}")), 0);
    }
    for name in ["up", "root"] {
        assert_denied(open(call, &format!("/data/out/{name}/"), O_NOFOLLOW | O_DIRECTORY));
        assert_denied(open(call, &format!("/data/out/{name}/key"), O_RDONLY));
        assert_denied(open(call, &format!("/data/out/{name}/new"), O_WRONLY | O_CREAT));
    }
    assert!(open(call, "/data/out/in/a", O_RDONLY) >= 0);
}

#[test]
fn once_tainted_escaped_code_loses_the_startup_rules_if_the_kernel_can_revoke_them() {
    let data = TempTree::new("key=s input=1");
    let policy = "{allow: {fs: '/data/input:R'}, startup: {fs: '/data/key:R'}, taint: {fs: '/data/input:R'}}";
    let mut probe = Task::from_entrypoint("/escape.wasm")
        .mount(data.root(), "/data")
        .with("policy-inline", policy)
        .start();
    let opens = |probe: &mut Session, path| {
        THREADS.map(|thread| {
            open(
                &mut |number, arguments| raw_syscall(probe, thread, number, arguments),
                path,
                O_RDONLY,
            ) >= 0
        })
    };
    assert_eq!(opens(&mut probe, "/data/key"), [true; 3]);
    probe.expect("read /data/input -> ok 1");
    let is_revoked = node::has_bpf() || node::landlock_abi() >= 8;
    assert_eq!(opens(&mut probe, "/data/key"), [!is_revoked; 3]);
    assert_eq!(opens(&mut probe, "/data/input"), [true; 3]);
}

#[test]
fn the_records_that_escaped_code_forges_cannot_impersonate_the_kernel_or_stop_the_shim() {
    let mut probe = Task::from_entrypoint("/escape.wasm").start();
    let is_event_pipe = |fd: &i32| {
        fs::read_link(format!("/proc/{}/fd/{fd}", probe.pid()))
            .is_ok_and(|target| target.to_string_lossy().starts_with("pipe:"))
    };
    let event_pipe = (3..32).find(is_event_pipe).unwrap();
    let forged = r#"{"op":"read","path":"/\u001b[2J","verdict":"denied","layer":"bpf","task":"other","count":1}"#;
    for line in ["\u{0}\u{ff}[[[[", r#"{"op":"start","mode":"audit","count":1}"#, forged] {
        let hex: String = line.bytes().chain([b'\n']).map(|byte| format!("{byte:02x}")).collect();
        assert!(
            raw_syscall(
                &mut probe,
                "own",
                SYS_write,
                &format!("{event_pipe},x{hex},{}", hex.len() / 2)
            ) > 0
        );
    }
    let id = probe.id.clone();
    probe.finish().ok();
    let expected = serde_json::json!({ "op": "read", "layer": "gate", "task": id });
    wasmlsm_e2e::records::find(&id, expected);
    assert_eq!(wasmlsm_e2e::records::count(&id, serde_json::json!({ "op": "drop" })), 2);
    assert!(!wasmlsm_e2e::run_ok(&format!("wasmlsm audit {id}")).contains('\u{1b}'));
}

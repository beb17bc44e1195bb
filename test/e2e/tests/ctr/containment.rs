//! A guest that has escaped Wasm: raw system calls, made from inside its process.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use libc::*;
use wasmlsm_e2e::{Server, Session, Task, Tree, node};

const THREADS: [&str; 3] = ["own", "new", "pool"];
const DENIED: [i32; 3] = [EACCES, EPERM, EROFS];

/// Makes a call on one thread, and returns its result or its negated errno.
type Call<'a> = &'a mut dyn FnMut(c_long, &str) -> i32;

fn raw(probe: &mut Session, thread: &str, number: c_long, arguments: &str) -> i32 {
    probe.value(&format!("raw {thread},{number},{arguments}")).parse().unwrap()
}

fn open(call: Call<'_>, path: &str, flags: c_int) -> i32 {
    call(SYS_openat, &format!("{AT_FDCWD},s{path},{flags},438"))
}

#[track_caller]
fn assert_denied(result: i32) {
    assert!(DENIED.contains(&-result), "it gave {result}");
}

/// As much as a client and a policy can give, but for the files.
fn privileged(entrypoint: &str, data: &Tree) -> Task {
    let task = Task::of(entrypoint).flags("--privileged").mount(data.root(), "/data");
    task.with("fs-allow", "/data/a:R; /probe:read").with("net-allow", "connect tcp *:1")
}

fn try_to_get_out(call: Call<'_>) {
    assert_eq!(call(SYS_getpid, "0"), 1);
    assert!(open(call, "/data/a", O_RDONLY) >= 0);
    assert_denied(open(call, "/data/b", O_RDONLY));
    assert_denied(open(call, "/data/a", O_WRONLY));

    assert!(call(SYS_socket, &format!("{AF_INET},{SOCK_STREAM},0")) >= 0);
    // Without the filter, each of these would succeed or give another error.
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
/// `/data/a` and not `/data/b`. It passes each one's status to `check`, and returns their number.
pub fn check_every_thread(pid: i32, check: impl Fn(&str)) -> usize {
    let mut tracer = Session::on_the_node();
    let mut count = 0;
    for entry in fs::read_dir(format!("/proc/{pid}/task")).unwrap().map(Result::unwrap) {
        let thread = entry.file_name().into_string().unwrap();
        let answers =
            ["a", "b"].map(|name| tracer.ask(&format!("open_in_thread {thread} /data/{name}")));
        // A thread of a pool ends when it has been idle for a while.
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
    // DAC_OVERRIDE, DAC_READ_SEARCH, FOWNER, FSETID and NET_BIND_SERVICE.
    const FOR_FILES: &str = "\nCapPrm:\t000000000000041e\n";
    assert!(check_every_thread(pid, |status| assert!(status.contains(FOR_FILES), "{status}")) > 0);
}

#[test]
fn escaped_code_has_only_the_engines_calls_on_every_thread_of_a_command() {
    let data = Tree::new("a=1 b=2");
    let mut probe = privileged("/escape.wasm", &data).start();
    for thread in THREADS {
        try_to_get_out(&mut |number, arguments| raw(&mut probe, thread, number, arguments));
    }
    assert_every_thread_is_filtered(probe.pid());
}

mod slow {
    use super::*;

    #[test]
    fn escaped_code_has_only_the_engines_calls_on_every_thread_of_a_server() {
        let data = Tree::new("a=1 b=2");
        let server = Server::start(&privileged("/escaping-server.wasm", &data), 8080);
        for thread in THREADS {
            try_to_get_out(&mut |number, arguments| {
                server.body(&format!("raw+{thread},{number},{arguments}"))[3..].parse().unwrap()
            });
        }
        assert_every_thread_is_filtered(server.session.pid());
    }
}

#[test]
fn escaped_code_reaches_neither_the_shims_socket_nor_its_binary_nor_the_cache() {
    let data = Tree::new("");
    node::ready();
    fs::create_dir_all("/run/containerd/s").unwrap();
    let task =
        Task::of("/escape.wasm").mount(data.root(), "/data").mount("/run/containerd/s", "/s");
    let mut probe = task.with("policy", "container").with("fs-allow", "/proc:rw").start();
    let links = fs::read_dir(format!("/proc/{}/fd", probe.pid())).unwrap().map(|own| {
        let link = own.unwrap().path();
        (
            link.file_name().unwrap().to_str().unwrap().to_owned(),
            link.read_link().unwrap().display().to_string(),
        )
    });
    let links: Vec<_> = links.collect();
    // Beside its stdio and its code, it may hold only its own pipes, sockets and event descriptors,
    // and the container's side of each directory that the guest is given.
    let preopens = (3..)
        .map_while(|fd| Some(probe.ask(&format!("preopen {fd}")).strip_prefix("ok ")?.to_owned()));
    let mut preopens: Vec<_> = preopens.collect();
    assert!(
        ["/", "/data", "/s"].iter().all(|path| preopens.contains(&(*path).into())),
        "{preopens:?}"
    );
    let pid = probe.pid();
    let inode = |path: String| fs::metadata(path).map(|file| (file.dev(), file.ino())).unwrap();
    for (fd, target) in links.iter().filter(|(_, target)| target != "/code") {
        let held = format!("/proc/{pid}/fd/{fd}");
        if ["0", "1", "2"].contains(&&**fd) {
            assert!(fs::metadata(held).unwrap().file_type().is_fifo(), "{links:#?}");
        } else if !["pipe:", "socket:", "anon_inode:[event"]
            .iter()
            .any(|kind| target.starts_with(kind))
        {
            let index = preopens.iter().position(|path| path == target);
            preopens.remove(index.unwrap_or_else(|| panic!("it holds {target}: {links:#?}")));
            assert_eq!(inode(held), inode(format!("/proc/{pid}/root{target}")), "{target}");
        }
    }
    let code = &links.iter().find(|(_, target)| target == "/code").unwrap().0;
    let call: Call<'_> = &mut |number, arguments| raw(&mut probe, "own", number, arguments);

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

    // The only unix sockets that it can have are connected, and for good.
    let socket = fs::read_dir("/run/containerd/s").unwrap().next().unwrap().unwrap().file_name();
    let address: String =
        format!("/s/{}", socket.display()).bytes().map(|byte| format!("{byte:02x}")).collect();
    let free = call(SYS_fcntl, &format!("0,{F_DUPFD_CLOEXEC},0"));
    assert_eq!(call(SYS_close, &free.to_string()), 0);
    assert_eq!(call(SYS_socketpair, &format!("{AF_UNIX},{SOCK_STREAM},0,x")), 0);
    assert_eq!(call(SYS_connect, &format!("{free},x0100{address},110")), -EISCONN);
    assert_eq!(call(SYS_socket, &format!("{AF_UNIX},{SOCK_STREAM},0")), -ENOSYS);
}

/// A folder that may be read, one that may be written, and a file with no rule.
fn bypassing(data: &Tree) -> Session {
    data.add("in/a=text out/b=text secret/key=s");
    Task::of("/escape.wasm")
        .mount(data.root(), "/data")
        .with("fs-allow", "/data/in:ro; /data/out:rw")
        .start()
}

#[test]
fn rustsec_2026_0149_truncating_a_read_only_file_past_wasi_is_denied() {
    let data = Tree::new("");
    let mut probe = bypassing(&data);
    let call: Call<'_> = &mut |number, arguments| raw(&mut probe, "own", number, arguments);
    for access in [O_RDONLY, O_WRONLY, O_RDWR] {
        assert_denied(open(call, "/data/in/a", access | O_TRUNC));
    }
    assert!(open(call, "/data/out/b", O_WRONLY | O_TRUNC) >= 0);
    assert_eq!([data.read("in/a"), data.read("out/b")], ["text", ""]);
}

#[test]
fn rustsec_2026_0188_linking_or_renaming_a_read_only_file_past_wasi_is_denied() {
    let data = Tree::new("");
    let mut probe = bypassing(&data);
    let mut both = |from: &str, to: &str| {
        [(SYS_linkat, "link"), (SYS_renameat2, "moved")].map(|(number, name)| {
            raw(
                &mut probe,
                "own",
                number,
                &format!("{AT_FDCWD},s/data/{from},{AT_FDCWD},s/data/{to}/{name},0"),
            )
        })
    };
    for result in [both("in/a", "out"), both("out/b", "in")].concat() {
        assert!([-EXDEV, -EROFS].contains(&result), "it gave {result}");
    }
    assert_eq!(both("out/b", "out"), [0, 0]);
    assert_eq!(data.read("in/a"), "text");
}

#[test]
fn rustsec_2026_0269_a_link_with_a_trailing_slash_past_wasi_leads_to_no_new_file() {
    let data = Tree::new("");
    let mut probe = bypassing(&data);
    let call: Call<'_> = &mut |number, arguments| raw(&mut probe, "own", number, arguments);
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
fn once_tainted_escaped_code_has_lost_the_startup_rules_where_the_kernel_can_take_them() {
    let data = Tree::new("key=s input=1");
    let policy = "{allow: {fs: '/data/input:R'}, startup: {fs: '/data/key:R'}, taint: {fs: '/data/input:R'}}";
    let mut probe =
        Task::of("/escape.wasm").mount(data.root(), "/data").with("policy-inline", policy).start();
    let opens = |probe: &mut Session, path| {
        THREADS.map(|thread| {
            open(&mut |number, arguments| raw(probe, thread, number, arguments), path, O_RDONLY)
                >= 0
        })
    };
    assert_eq!(opens(&mut probe, "/data/key"), [true; 3]);
    probe.expect("read /data/input -> ok 1");
    let is_held = node::has_bpf() || node::landlock_abi() >= 8;
    assert_eq!(opens(&mut probe, "/data/key"), [!is_held; 3]);
    assert_eq!(opens(&mut probe, "/data/input"), [true; 3]);
}

#[test]
fn what_escaped_code_sends_its_recorder_cannot_pass_for_the_kernel_or_stop_the_shim() {
    let mut probe = Task::of("/escape.wasm").start();
    let is_outlet = |fd: &i32| {
        fs::read_link(format!("/proc/{}/fd/{fd}", probe.pid()))
            .is_ok_and(|own| own.to_string_lossy().starts_with("pipe:"))
    };
    let outlet = (3..32).find(is_outlet).unwrap();
    let forged = r#"{"op":"read","path":"/\u001b[2J","verdict":"denied","layer":"bpf","task":"other","count":1}"#;
    for line in ["\u{0}\u{ff}[[[[", r#"{"op":"start","mode":"audit","count":1}"#, forged] {
        let hex: String = line.bytes().chain([b'\n']).map(|byte| format!("{byte:02x}")).collect();
        assert!(
            raw(&mut probe, "own", SYS_write, &format!("{outlet},x{hex},{}", hex.len() / 2)) > 0
        );
    }
    let id = probe.id.clone();
    probe.finish().ok();
    let wanted = serde_json::json!({ "op": "read", "layer": "gate", "task": id });
    wasmlsm_e2e::records::find(&id, wanted);
    assert_eq!(wasmlsm_e2e::records::count(&id, serde_json::json!({ "op": "drop" })), 2);
    assert!(!wasmlsm_e2e::must(&format!("wasmlsm audit {id}")).contains('\u{1b}'));
}

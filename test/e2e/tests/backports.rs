//! On a kernel that reports a Landlock ABI and lacks a part of it, as RHEL 9.7 does.
//!
//! The kernel is this machine's. A seccomp supervisor changes its answers to
//! `landlock_create_ruleset` for this process and all that it starts.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, Once};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, Tree, node, run};

const ABI: u32 = 6;
const SCOPE_SIGNAL: [u64; 3] = [0, 0, 1 << 1];
const IOCTL_DEV: [u64; 3] = [1 << 15, 0, 0];

/// The bits of `landlock_ruleset_attr` that are refused, and the error for them.
static REFUSED: Mutex<([u64; 3], i32)> = Mutex::new(([0; 3], 0));

/// From now on the kernel reports at most [`ABI`], and answers `errno` to a ruleset with `bits`.
fn refuse(bits: [u64; 3], errno: i32) {
    static SUPERVISOR: Once = Once::new();
    node::require_own();
    *REFUSED.lock().unwrap() = (bits, errno);
    SUPERVISOR.call_once(|| {
        let listener = install_filter();
        std::thread::spawn(move || {
            loop {
                answer_one(listener);
            }
        });
    });
}

fn install_filter() -> i32 {
    let step =
        |code: u32, k, jf| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_landlock_create_ruleset.try_into().unwrap(), 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_TSYNC
        | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    // SAFETY: the kernel copies the program, which lives until the call returns.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    assert!(listener >= 0, "{}", std::io::Error::last_os_error());
    listener.try_into().unwrap()
}

fn answer_one(listener: i32) {
    // SAFETY: the structure has only integers.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: this request writes one such structure.
    if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } != 0 {
        return;
    }
    let [address, size, flags, ..] = call.data.args;
    let mut attributes = [0; 24];
    let given = &mut attributes[..usize::try_from(size).unwrap().min(24)];
    // If this fails, the caller has ended and needs no answer.
    let _ = File::open(format!("/proc/{}/mem", call.pid))
        .and_then(|memory| memory.read_exact_at(given, address));
    let (bits, errno) = *REFUSED.lock().unwrap();
    let fields = attributes.as_chunks().0.iter().map(|field| u64::from_ne_bytes(*field));

    let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
    if flags & 1 != 0 {
        answer.val = ABI.min(node::landlock_abi()).into();
    } else if fields.zip(bits).any(|(field, refused)| field & refused != 0) {
        answer.error = -errno;
    } else {
        answer.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap();
    }
    // SAFETY: this request reads one such structure.
    unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) };
}

/// The report of `doctor` on a kernel that calls itself Linux 2.6, and its check of Landlock.
fn doctor() -> (Value, Value) {
    let said = run("setarch --uname-2.6 wasmlsm doctor --json".split(' '));
    let report: Value = serde_json::from_str(said.ok()).unwrap();
    let check = |name: &str| {
        report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|check| check["name"] == name)
            .unwrap()
            .clone()
    };
    assert!(check("kernel")["found"].as_str().unwrap().starts_with("Linux 2.6."));
    let landlock = check("landlock");
    (report, landlock)
}

#[test]
fn without_the_signal_scope_tasks_run_under_the_rest_and_doctor_says_so() {
    refuse(SCOPE_SIGNAL, libc::EINVAL);
    let data = Tree::new("a=1 b=2");
    let shared = |guest| {
        Task::new(guest)
            .flags("--net-host --with-ns pid:/proc/1/ns/pid")
            .mount(data.root(), "/data")
            .with("fs-allow", "/probe:read; /data/a:R")
            .start()
    };
    let mut target = shared(Guest::Native);
    target.expect("unix_serve @scoped -> ok");
    let mut wasm = shared(Guest::Module);
    wasm.expect("read /data/a -> ok");
    // An exec'd program has the ruleset of its task, and does not pass the gate.
    wasm.exec("", "/probe").expect(&format!(
        "read /data/a -> ok \n read /data/b -> EACCES \n unix_reach @scoped -> EPERM \n kill {} 0 -> ok",
        target.value("pid")
    ));

    let (report, landlock) = doctor();
    assert_eq!(
        (&report["landlock_abi"], &report["landlock_missing"]),
        (&json!(ABI), &json!(["the signal scope"]))
    );
    assert_eq!(landlock["status"], "warning");
    assert_eq!(landlock["found"], "ABI 6 without the signal scope, so tasks run with the rest");
}

#[test]
fn a_rule_that_needs_a_missing_feature_is_refused_and_its_neighbour_runs() {
    refuse(IOCTL_DEV, libc::EINVAL);
    let task = |rule| Task::new(Guest::Module).with("fs-allow", rule);
    task("/probe:*,-Ioctl").refused("`-Ioctl` needs Landlock ABI 5");
    task("/probe:R").run(&["exit 0"]).ok();
    assert_eq!(
        doctor().1["found"],
        "ABI 6 without the ioctl right, so rules are accepted as under ABI 4"
    );
}

#[test]
fn a_question_that_fails_for_another_reason_does_not_drop_the_feature() {
    refuse(SCOPE_SIGNAL, libc::ENOMEM);
    Task::new(Guest::Module).refused("make a Landlock ruleset");
}

//! Tests for a kernel that reports a Landlock ABI but lacks some of its features, as RHEL 9.7 does.
//!
//! The tests run on this machine's kernel. A seccomp supervisor changes the results of
//! `landlock_create_ruleset` for this process and all its descendants.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, Once};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Task, TempTree, node, run};

const ABI: u32 = 6;
const SCOPE_SIGNAL: [u64; 3] = [0, 0, 1 << 1];
const IOCTL_DEV: [u64; 3] = [1 << 15, 0, 0];

/// The bits to reject in each field of `landlock_ruleset_attr`, and the errno to return for them.
static REJECTED: Mutex<([u64; 3], i32)> = Mutex::new(([0; 3], 0));

/// Makes the kernel appear to report at most [`ABI`] from now on, and to fail with `errno` for a
/// ruleset that has any of `bits`.
fn reject_ruleset_bits(bits: [u64; 3], errno: i32) {
    static SUPERVISOR: Once = Once::new();
    node::require_test_node();
    *REJECTED.lock().unwrap() = (bits, errno);
    SUPERVISOR.call_once(|| {
        let listener = install_filter();
        std::thread::spawn(move || {
            loop {
                handle_notification(listener);
            }
        });
    });
}

fn install_filter() -> i32 {
    let instruction =
        |code: u32, k, jf| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf, k };
    let mut instructions = [
        instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        instruction(
            BPF_JMP | BPF_JEQ | BPF_K,
            libc::SYS_landlock_create_ruleset.try_into().unwrap(),
            1,
        ),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0),
        instruction(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: 4, filter: instructions.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_TSYNC
        | libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
    // SAFETY: `program` and the instructions that it points to outlive the call, and the kernel
    // only copies them.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    assert!(listener >= 0, "{}", std::io::Error::last_os_error());
    listener.try_into().unwrap()
}

fn handle_notification(listener: i32) {
    // SAFETY: `seccomp_notif` contains only integers, for which zero is a valid value.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: this ioctl writes one `seccomp_notif`, and `call` is one.
    if unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } != 0 {
        return;
    }
    let [address, size, flags, ..] = call.data.args;
    let mut attributes = [0; 24];
    let buffer = &mut attributes[..usize::try_from(size).unwrap().min(24)];
    // The read fails only if the caller has exited, and then the response does not matter.
    let _ = File::open(format!("/proc/{}/mem", call.pid))
        .and_then(|memory| memory.read_exact_at(buffer, address));
    let (bits, errno) = *REJECTED.lock().unwrap();
    let fields = attributes.as_chunks().0.iter().map(|field| u64::from_ne_bytes(*field));

    let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags: 0 };
    if flags & 1 != 0 {
        response.val = ABI.min(node::landlock_abi()).into();
    } else if fields.zip(bits).any(|(field, rejected)| field & rejected != 0) {
        response.error = -errno;
    } else {
        response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE.try_into().unwrap();
    }
    // SAFETY: this ioctl reads one `seccomp_notif_resp`, and `response` is one.
    unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
}

/// Runs `wasmlsm doctor` with the kernel version disguised as 2.6. Returns the whole report and its
/// Landlock check.
fn doctor() -> (Value, Value) {
    let output = run("setarch --uname-2.6 wasmlsm doctor --json".split(' '));
    let report: Value = serde_json::from_str(output.ok()).unwrap();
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
fn without_the_signal_scope_other_features_are_enforced_and_doctor_warns() {
    reject_ruleset_bits(SCOPE_SIGNAL, libc::EINVAL);
    let data = TempTree::new("a=1 b=2");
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
    // An exec'd native program has its task's Landlock ruleset but does not pass through the gate
    // (the policy check in front of each WASI call), so it shows what the kernel enforces.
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
    reject_ruleset_bits(IOCTL_DEV, libc::EINVAL);
    let task = |rule| Task::new(Guest::Module).with("fs-allow", rule);
    task("/probe:*,-Ioctl").assert_refused("`-Ioctl` needs Landlock ABI 5");
    task("/probe:R").run(&["exit 0"]).ok();
    assert_eq!(
        doctor().1["found"],
        "ABI 6 without the ioctl right, so rules are accepted as under ABI 4"
    );
}

#[test]
fn a_feature_check_that_fails_with_another_errno_does_not_drop_the_feature() {
    reject_ruleset_bits(SCOPE_SIGNAL, libc::ENOMEM);
    Task::new(Guest::Module).assert_refused("make a Landlock ruleset");
}

//! The test node: its containerd, the kernel features that `hack/test` declares for it, and the
//! check that tasks leave nothing behind.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Mutex, Once};

use rustix::process::{Pid, Signal};

use crate::environment::required_env;
use crate::image::Image;
use crate::{eventually, paths, run, run_ok};

/// The image that has every program of `target/guests` in `/`.
pub const PROBES: &str = "test.example/probes:1";
/// The shim's code cache.
pub const CACHE: &str = "/var/cache/wasmlsm";
/// containerd's log, which also receives the shims' logs.
pub const LOG: &str = "/var/log/containerd.log";
/// containerd's configuration.
pub const CONFIG: &str = "/etc/containerd/config.toml";
const PID_FILE: &str = "/run/containerd.pid";

/// Returns the Landlock ABI that `hack/test` declares for this kernel.
pub fn landlock_abi() -> u32 {
    required_env("WASMLSM_TEST_ABI").parse().expect("a number")
}

/// Returns whether `hack/test` declares that this kernel has a working BPF LSM.
pub fn has_bpf() -> bool {
    required_env("WASMLSM_TEST_BPF").parse().expect("true or false")
}

/// Returns whether the kernel reports a native program's denials, through either fexit programs or
/// Landlock's tracepoints.
pub fn reports_denials() -> bool {
    has_bpf() || landlock_abi() >= 11
}

/// Returns whether the tests run under `hack/soak`.
pub fn is_soak() -> bool {
    std::env::var_os("WASMLSM_TEST_SOAK").is_some()
}

/// Returns an iteration count: `long` under `hack/soak`, and `short` otherwise.
pub fn scaled(short: usize, long: usize) -> usize {
    if is_soak() { long } else { short }
}

/// Returns the major version of the containerd under test.
pub fn containerd_version() -> u32 {
    let release = required_env("WASMLSM_TEST_CONTAINERD");
    release.split('.').next().and_then(|major| major.parse().ok()).expect("1, 2 or 2.3")
}

/// Mounts an empty `/usr/local/bin` for a test to install into. From then on [`paths::search_path`] has
/// that directory instead of the build directory.
pub fn use_empty_install_dir() {
    require_test_node();
    run_ok("mount -t tmpfs installed /usr/local/bin");
}

/// Panics unless this is a disposable test node, which the tests are free to modify.
pub fn require_test_node() {
    required_env("WASMLSM_OWN_NODE");
}

/// Starts containerd and imports [`PROBES`], unless that has been done already.
pub fn ensure_ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        require_test_node();
        // Under emulation, loading the BPF programs for each task would take most of a test's time.
        wasmlsm_confine::bpf::keep_attached().unwrap();
        if !Path::new(PID_FILE).exists() {
            fs::create_dir_all("/etc/containerd").unwrap();
            if !Path::new(CONFIG).exists() {
                fs::write(
                    CONFIG,
                    "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n",
                )
                .unwrap();
            }
            start_containerd();
            Image::from_guests(PROBES, "/probe.wasm").import();
        }
    });
}

/// Starts a daemon that ends with the node, and returns its pid.
pub fn spawn_daemon(command: &mut Command, log: &str) -> u32 {
    require_test_node();
    let log = File::options().create(true).append(true).open(log).unwrap();
    let command = command.env("PATH", paths::search_path()).stdin(Stdio::null());
    let mut daemon =
        command.stdout(log.try_clone().unwrap()).stderr(log).spawn().expect("the daemon starts");
    let pid = daemon.id();
    std::thread::spawn(move || daemon.wait());
    pid
}

/// Starts containerd, and waits until it answers.
pub fn start_containerd() {
    fs::write(PID_FILE, spawn_daemon(&mut Command::new("containerd"), LOG).to_string()).unwrap();
    eventually("containerd answers", || {
        Path::new("/run/containerd/containerd.sock").exists() && run(["ctr", "version"]).status == 0
    });
}

/// Kills containerd with SIGKILL.
pub fn stop_containerd() {
    kill(fs::read_to_string(PID_FILE).unwrap().parse().unwrap());
}

/// Kills containerd, and starts it again.
pub fn restart_containerd() {
    stop_containerd();
    start_containerd();
}

/// Kills a process of this node, and waits until it is gone.
pub fn kill(pid: i32) {
    require_test_node();
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    eventually("the process is gone", || !Path::new(&format!("/proc/{pid}")).exists());
}

/// Returns a field of `/proc/PID/status`.
pub fn status_of(pid: impl std::fmt::Display, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .expect(field)
        .trim()
        .into()
}

/// Lists the mounts, cgroups, processes and files that belong to tasks or their shims.
pub fn leftovers() -> BTreeSet<String> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mounts = mounts
        .lines()
        .filter(|line| line.contains("/run/containerd/") || line.starts_with("wasmlsm-review"))
        .map(String::from);
    let processes = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let process = entry.ok()?.path();
        let name = fs::read_to_string(process.join("comm")).ok()?;
        let belongs_to_task = ["containerd-shim", "youki", "wasmlsm", "probe"]
            .iter()
            .any(|prefix| name.starts_with(prefix));
        belongs_to_task.then(|| format!("{} {name}", process.display()))
    });
    // The directories of containerd namespaces are not listed, because runc leaves them behind too.
    let cgroups =
        run("find /sys/fs/cgroup -type d ( -name task-* -o -name wasmlsm-compile-* )".split(' '))
            .stdout;
    let files =
        run("find /run/containerd /run/wasmlsm -name fifo -prune -o ( -path */task-* -o -path */s/* ) -print"
            .split(' '))
        .stdout;
    let unfinished = run(["find", CACHE, "-name", "*.new"]).stdout;
    let found = [cgroups, files, unfinished].concat();
    mounts.chain(processes).chain(found.lines().map(String::from)).collect()
}

/// Asserts that tasks have left nothing behind, allowing 20 seconds for cleanup. Each leftover is
/// reported once, so that it does not fail the following tests as well.
#[track_caller]
pub fn assert_clean() {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let new_leftovers = || &leftovers() - &REPORTED.lock().unwrap();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(20);
    let mut found = new_leftovers();
    while !found.is_empty() && std::time::Instant::now() < deadline {
        std::thread::sleep(std::time::Duration::from_millis(50));
        found = new_leftovers();
    }
    REPORTED.lock().unwrap().extend(found.clone());
    assert_eq!(found, BTreeSet::new());
}

/// Lists the entries of the code cache, each with its path, inode number and change time.
pub fn cache_entries() -> BTreeSet<String> {
    run(["find", CACHE, "-name", "code", "-printf", "%p %i %C@\n"])
        .stdout
        .lines()
        .map(String::from)
        .collect()
}

/// Returns the pinned versions that `wasmlsm bpf status` lists.
pub fn bpf_status() -> Vec<serde_json::Value> {
    let status: serde_json::Value =
        serde_json::from_str(&run_ok("wasmlsm bpf status --json")).unwrap();
    status["versions"].as_array().unwrap().clone()
}

/// Removes `/etc/wasmlsm` when it is dropped.
pub struct ConfigGuard(());

/// Writes the node's configuration. `files` holds pairs of a path under `/etc/wasmlsm` and its
/// content.
pub fn configure(files: &[(&str, &str)]) -> ConfigGuard {
    require_test_node();
    fs::create_dir_all("/etc/wasmlsm/policies").unwrap();
    for (name, text) in files {
        fs::write(Path::new("/etc/wasmlsm").join(name), text).unwrap();
    }
    ConfigGuard(())
}

impl Drop for ConfigGuard {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all("/etc/wasmlsm");
    }
}

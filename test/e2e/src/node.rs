//! The node: its containerd, what is stated about its kernel, and what tasks leave on it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Mutex, Once};

use rustix::process::{Pid, Signal};

use crate::image::Image;
use crate::{eventually, must, paths, run};

/// The image with every program of `target/guests` in `/`.
pub const PROBES: &str = "test.example/probes:1";
/// The shim's code cache.
pub const CACHE: &str = "/var/cache/wasmlsm";
/// containerd's log, and so the shims'.
pub const LOG: &str = "/var/log/containerd.log";
/// containerd's configuration.
pub const CONFIG: &str = "/etc/containerd/config.toml";
const PID_FILE: &str = "/run/containerd.pid";

fn stated(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run these tests with hack/test"))
}

/// The Landlock ABI that the kernel is stated to have.
pub fn landlock_abi() -> u32 {
    stated("WASMLSM_TEST_ABI").parse().expect("a number")
}

/// Whether the kernel is stated to have a working BPF LSM.
pub fn has_bpf() -> bool {
    stated("WASMLSM_TEST_BPF").parse().expect("true or false")
}

/// Whether the kernel tells of a native program's denials: by fexit, or by Landlock's tracepoints.
pub fn reports_denials() -> bool {
    has_bpf() || landlock_abi() >= 11
}

/// `short` in CI, and `long` under `hack/soak`.
pub fn scaled(short: usize, long: usize) -> usize {
    if std::env::var_os("WASMLSM_TEST_SOAK").is_some() { long } else { short }
}

/// The major version of the containerd under test.
pub fn containerd_version() -> u32 {
    let release = stated("WASMLSM_TEST_CONTAINERD");
    release.split('.').next().and_then(|major| major.parse().ok()).expect("1, 2 or 2.3")
}

/// Gives the node an empty `/usr/local/bin`. From then on the build is not on its `PATH`.
pub fn await_install() {
    require_own();
    must("mount -t tmpfs installed /usr/local/bin");
}

fn is_installing() -> bool {
    fs::read_to_string("/proc/self/mounts").unwrap().contains("installed /usr/local/bin ")
}

/// The `PATH` of everything that runs on the node.
pub fn search_path() -> OsString {
    let containerd =
        paths::tool(&format!("containerd{}/usr/bin", stated("WASMLSM_TEST_CONTAINERD")));
    // Where a test has had the shim installed, that one is used.
    let installed = Path::new("/usr/local/bin").into();
    let own = if is_installing() { installed } else { paths::programs() };
    std::env::join_paths([own, containerd, "/usr/sbin".into(), "/usr/bin".into()])
        .expect("no colon")
}

/// Fails unless this is a node that the tests may do with as they like.
pub fn require_own() {
    stated("WASMLSM_OWN_NODE");
}

/// Makes sure that containerd runs and has [`PROBES`].
pub fn ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        require_own();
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
            Image::of_guests(PROBES, "/probe.wasm").import();
        }
    });
}

/// Starts a daemon that ends with the node, and returns its pid.
pub fn spawn_daemon(command: &mut Command, log: &str) -> u32 {
    require_own();
    let log = File::options().create(true).append(true).open(log).unwrap();
    let command = command.env("PATH", search_path()).stdin(Stdio::null());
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

/// Kills containerd.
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
    require_own();
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
    eventually("the process is gone", || !Path::new(&format!("/proc/{pid}")).exists());
}

/// A field of `/proc/PID/status`.
pub fn status_of(pid: impl std::fmt::Display, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .expect(field)
        .trim()
        .into()
}

/// The mounts, cgroups, processes and files of tasks and their shims.
pub fn remains() -> BTreeSet<String> {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mounts = mounts
        .lines()
        .filter(|line| line.contains("/run/containerd/") || line.starts_with("wasmlsm-review"))
        .map(String::from);
    let processes = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let process = entry.ok()?.path();
        let name = fs::read_to_string(process.join("comm")).ok()?;
        let is_ours = ["containerd-shim", "youki", "wasmlsm", "probe"]
            .iter()
            .any(|own| name.starts_with(own));
        is_ours.then(|| format!("{} {name}", process.display()))
    });
    // Namespaces' own folders stay, as they do after runc.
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

/// Waits until no task has left anything. What has failed one test does not fail the next.
#[track_caller]
pub fn assert_clean() {
    static BLAMED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let left = || &remains() - &BLAMED.lock().unwrap();
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(20);
    let mut found = left();
    while !found.is_empty() && std::time::Instant::now() < deadline {
        std::thread::sleep(std::time::Duration::from_millis(50));
        found = left();
    }
    BLAMED.lock().unwrap().extend(found.clone());
    assert_eq!(found, BTreeSet::new());
}

/// The entries of the code cache.
pub fn cache_entries() -> BTreeSet<String> {
    run(["find", CACHE, "-name", "code", "-printf", "%p %i %C@\n"])
        .stdout
        .lines()
        .map(String::from)
        .collect()
}

/// What `wasmlsm bpf status` says.
pub fn bpf_status() -> Vec<serde_json::Value> {
    let status: serde_json::Value =
        serde_json::from_str(&must("wasmlsm bpf status --json")).unwrap();
    status["versions"].as_array().unwrap().clone()
}

/// Files under `/etc/wasmlsm`, which are removed when this is dropped.
pub struct Configured(());

/// Gives the node `files`, as names and texts.
pub fn configure(files: &[(&str, &str)]) -> Configured {
    require_own();
    fs::create_dir_all("/etc/wasmlsm/policies").unwrap();
    for (name, text) in files {
        fs::write(Path::new("/etc/wasmlsm").join(name), text).unwrap();
    }
    Configured(())
}

impl Drop for Configured {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all("/etc/wasmlsm");
    }
}

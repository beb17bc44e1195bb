//! Prints the overhead that the BPF programs add to a system call. `hack/bpf-cost` runs this in a
//! virtual machine whose clock counts instructions.

use std::error::Error;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::{Duration, Instant};

use wasmlsm_confine::bpf::{self, Registration};
use wasmlsm_confine::files::MountLimits;
use wasmlsm_e2e::cgroup_programs::AttachedElsewhere;
use wasmlsm_e2e::{Session, node, paths};
use wasmlsm_policy::{KernelSupport, Plan, Policy, Rights, Workload};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CALLS: [&str; 4] = ["open", "connect", "send", "tcp"];
/// The kernel detaches programs in the background.
const DETACH_TIME: Duration = Duration::from_secs(20);

/// Creates and registers a cgroup. Returns its path and the nanoseconds that registration took.
fn register(
    name: &str,
    annotations: &[(&str, &str)],
    mount_limits: &[(u64, MountLimits)],
) -> Result<(String, u128)> {
    let policy = Policy::from_annotations(annotations.iter().copied(), None)?;
    let plan =
        Plan::new(policy, Workload::Native, &KernelSupport { landlock: Ok(2), bpf: Ok(()) })?;
    let cgroup_path = format!("/sys/fs/cgroup/{name}");
    fs::create_dir(&cgroup_path)?;
    let cgroup = fs::metadata(&cgroup_path)?.ino();
    let start = Instant::now();
    bpf::register(Registration { cgroup, plan: &plan, mount_limits, scope: "" })?;
    Ok((cgroup_path, start.elapsed().as_nanos()))
}

fn main() -> Result<()> {
    node::require_test_node();
    let mut probe = Session::new("probe", Command::new(paths::guests().join("probe")), || ());
    let pid = probe.value("pid");
    let mut measure =
        || CALLS.map(|call| probe.value(&format!("cost {call}")).parse::<f64>().expect("a number"));
    let baseline = measure();
    let mut print_row = |name: &str| {
        let cells = measure()
            .into_iter()
            .zip(baseline)
            .map(|(cost, baseline)| format!("{cost} ({:+.1}%)", (cost / baseline - 1.0) * 100.0));
        println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
    };
    println!(
        "| Caller | open and close | UDP connect | UDP send | TCP connect |\n|---|---|---|---|---|"
    );
    print_row("No program loaded");

    let rules: String = (1..=10).map(|host| format!("connect any 127.0.0.{host}:9;")).collect();
    let network = ("wasmlsm.io/net-allow", &*rules);
    let programs = AttachedElsewhere::new(&rules);
    print_row("Another task, while some task has cgroup programs");
    drop(programs);
    std::thread::sleep(DETACH_TIME);
    register("network", &[network], &[])?;
    print_row("Another task, while some task has network rules");
    let files = [network, ("wasmlsm.io/dev-deny", "random")];
    register("files", &files, &[])?;
    print_row("Another task, while some task has file or device denies too");
    let all = [files[0], files[1], ("wasmlsm.io/ipc-deny", "sysv")];
    register("first", &all, &[])?;
    print_row("Another task, with every family attached");
    let (cgroup_path, elapsed) = register(
        "all",
        &all,
        &[(0, MountLimits { refused: Rights::READ, ..MountLimits::default() })],
    )?;
    fs::write(format!("{cgroup_path}/cgroup.procs"), &pid)?;
    print_row("A task with ten network rules and one of each other kind");

    fs::write("/sys/fs/cgroup/cgroup.procs", pid)?;
    for name in ["network", "files", "first", "all"] {
        fs::remove_dir(format!("/sys/fs/cgroup/{name}"))?;
    }
    let start = Instant::now();
    bpf::remove_stale_entries()?;
    let detaching = start.elapsed().as_nanos();
    std::thread::sleep(DETACH_TIME);
    print_row("Another task, once the last of those has gone");
    let (_, loading) = register("again", &all, &[])?;
    println!("\nRegistering a task: {elapsed}");
    println!("Removing the last tasks: {detaching}");
    println!("Registering a task that has to load three families: {loading}");
    Ok(())
}

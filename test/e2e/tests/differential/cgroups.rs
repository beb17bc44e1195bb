//! Compares the spec's `linux.resources` at Create and after updates, under the node's cgroup
//! driver.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use wasmlsm_e2e::differential::Comparison;
use wasmlsm_e2e::{node, paths, run, run_ok};

use crate::spec::Spec;

const ROOT: &str = "/sys/fs/cgroup";
const UNIT: &str = "test-task-compared.scope";
const MIB: i64 = 1 << 20;

/// The files that contain a limit, in both cgroup versions.
const FILES: &str = "cpu.weight cpu.max cpu.max.burst cpu.idle cpuset.cpus cpuset.mems pids.max \
    memory.max memory.swap.max memory.low memory.min memory.high memory.oom.group io.max io.weight \
    hugetlb.2MB.max hugetlb.2MB.rsvd.max cpu.shares cpu.cfs_quota_us cpu.cfs_period_us \
    cpu.cfs_burst_us memory.limit_in_bytes memory.memsw.limit_in_bytes memory.soft_limit_in_bytes \
    memory.kmem.tcp.limit_in_bytes memory.swappiness memory.oom_control hugetlb.2MB.limit_in_bytes \
    hugetlb.2MB.rsvd.limit_in_bytes blkio.throttle.read_bps_device blkio.throttle.write_iops_device";
const PROPERTIES: &str = "CPUWeight,CPUQuotaPerSecUSec,CPUQuotaPeriodUSec,AllowedCPUs,\
    AllowedMemoryNodes,MemoryMax,MemorySwapMax,MemoryLow,MemoryMin,MemoryHigh,TasksMax,\
    DevicePolicy,Delegate,Slice,OOMPolicy";

/// No driver has the major number 240, so opening such a device gives ENXIO if the rules allow it.
const OPEN_DEVICES: &str = "for minor in 0 1; do
    rm -f /dev/unassigned; mknod /dev/unassigned c 240 $minor
    echo 240:$minor $(cat /dev/unassigned 2>&1)
done
rm /dev/unassigned; mknod /dev/unassigned c 241 7
echo 241:7 $(cat /dev/unassigned 2>&1)
head -c 1 /dev/zero | wc -c";

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn has_hugetlb() -> bool {
    let controllers = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers"));
    controllers.is_ok_and(|list| list.contains("hugetlb"))
        || Path::new(ROOT).join("hugetlb").exists()
}

#[derive(Clone, Copy, PartialEq)]
enum Driver {
    Cgroupfs,
    Systemd,
}

impl Driver {
    /// Detects the node's driver. `hack/test` runs these tests both with and without systemd.
    fn detect() -> Self {
        if Path::new("/run/systemd/system").exists() { Self::Systemd } else { Self::Cgroupfs }
    }

    fn spec(self, resources: Value) -> Spec {
        let path = match self {
            Self::Cgroupfs => "/test/task-compared",
            Self::Systemd => "system.slice:test:task-compared",
        };
        Spec::observing(&[])
            .set("/linux/cgroupsPath", json!(path))
            .set("/linux/resources", resources)
    }

    fn file(self, name: &str) -> PathBuf {
        let hierarchy = if is_unified() { "" } else { name.split('.').next().unwrap() };
        let group = match self {
            Self::Cgroupfs => "test/task-compared".into(),
            Self::Systemd => format!("system.slice/{UNIT}"),
        };
        [ROOT, hierarchy, &group, name].iter().collect()
    }

    /// Returns the cgroup's limits and the systemd unit's properties, one on each line.
    fn limits(self) -> String {
        let mut lines = String::new();
        for name in FILES.split_whitespace() {
            let text = fs::read_to_string(self.file(name)).unwrap_or_default();
            lines.extend(text.lines().map(|line| format!("{name} {line}\n")));
        }
        if self == Self::Systemd {
            lines += &run_ok(&format!("systemctl show --property {PROPERTIES} {UNIT}"));
        }
        lines
    }

    /// Makes systemd rewrite the cgroup's files from the unit's properties.
    fn reload(self) {
        if self == Self::Systemd {
            run_ok("systemctl daemon-reload");
        }
    }
}

/// Calls containerd's `Tasks.Update`, for which `ctr` has no command, and returns whether it worked.
fn update(id: &str, resources: &Value) -> bool {
    // This encodes a length-delimited protobuf field, with the length as a two-byte varint.
    let field = |number: u8, bytes: &[u8]| {
        let length = [bytes.len() % 128 + 128, bytes.len() / 128];
        [&[(number << 3) | 2][..], &length.map(|byte| u8::try_from(byte).unwrap()), bytes].concat()
    };
    let kind = b"types.containerd.io/opencontainers/runtime-spec/1/LinuxResources";
    let any = [field(1, kind), field(2, resources.to_string().as_bytes())].concat();
    let request = [field(1, id.as_bytes()), field(2, &any)].concat();
    let length = u32::try_from(request.len()).unwrap().to_be_bytes();
    fs::write("/run/update", [&[0][..], &length, &request].concat()).unwrap();
    let headers = run_ok(
        "curl -sS --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock -D - \
         -o /dev/null -H content-type:application/grpc -H containerd-namespace:default \
         --data-binary @/run/update http://localhost/containerd.services.tasks.v1.Tasks/Update",
    );
    headers.contains("grpc-status: 0")
}

fn open_devices(id: &str) -> String {
    let exec = format!("ctr task exec --exec-id devices {id} /bin/sh -c");
    run(exec.split(' ').chain([OPEN_DEVICES])).ok().to_owned() + "\n"
}

/// Returns resources with a limit of every kind that this node has a controller for.
fn every_limit() -> Value {
    let disk = fs::read_dir("/sys/block").unwrap().next().expect("a block device").unwrap();
    let number = fs::read_to_string(disk.path().join("dev")).unwrap();
    let number = Vec::from_iter(number.trim().split(':').map(|part| part.parse::<u32>().unwrap()));
    let throttle = |rate| json!([{ "major": number[0], "minor": number[1], "rate": rate }]);
    let mut resources = json!({
        "devices": [
            { "allow": false, "access": "rwm" },
            { "allow": true, "type": "c", "major": 240, "minor": 1, "access": "r" },
            // This is how Docker sends `c 241:* rw`.
            { "allow": true, "type": "c", "major": 241, "minor": -1, "access": "rw" },
        ],
        "memory": { "limit": 128 * MIB, "swap": 192 * MIB, "reservation": 64 * MIB,
            "swappiness": 10, "disableOOMKiller": true, "kernelTCP": 16 * MIB },
        "cpu": { "shares": 700, "quota": 150_000, "period": 200_000, "burst": 1000,
            "cpus": "0", "mems": "0" },
        "pids": { "limit": 100 },
        "blockIO": { "weight": 0, "throttleReadBpsDevice": throttle(1_000_000),
            "throttleWriteIOPSDevice": throttle(500) },
    });
    if is_unified() {
        resources["blockIO"]["weight"] = 300.into();
        resources["unified"] = json!({ "memory.oom.group": "1", "memory.high": "104857600" });
    }
    if has_hugetlb() {
        resources["hugepageLimits"] = json!([{ "pageSize": "2MB", "limit": 4 * MIB }]);
    }
    resources
}

/// Returns an update as Docker sends it, with a zero for each limit that the user did not set.
fn docker_update(changes: &[(&str, &str, Value)]) -> Value {
    let mut resources = json!({
        "memory": { "limit": 0, "swap": 0, "reservation": 0, "kernel": 0 },
        "cpu": { "shares": 0, "quota": 0, "period": 0, "cpus": "", "mems": "" },
        "blockIO": { "weight": 0 },
    });
    for (controller, name, value) in changes {
        resources[controller][name] = value.clone();
    }
    resources
}

/// Returns each update, with the line that it must produce under cgroup v1 and under v2.
fn updates() -> Vec<(Value, [&'static str; 2])> {
    let mut cri_update = json!({
        "memory": { "limit": 160 * MIB, "swap": 224 * MIB },
        "cpu": { "shares": 2, "quota": 80_000, "period": 100_000, "cpus": "0-1" },
        "hugepageLimits": every_limit()["hugepageLimits"],
    });
    if is_unified() {
        cri_update["unified"] =
            json!({ "memory.oom.group": "0", "memory.high": "max", "memory.min": "4194304" });
    }
    let more_memory = [("memory", "limit", json!(256 * MIB)), ("memory", "swap", json!(512 * MIB))];
    vec![
        (
            json!({ "cpu": { "quota": 100_000 } }),
            ["cpu.cfs_period_us 200000", "cpu.max 100000 200000"],
        ),
        (
            json!({ "cpu": { "period": 125_000 } }),
            ["cpu.cfs_quota_us 100000", "cpu.max 100000 125000"],
        ),
        (
            json!({ "memory": { "limit": 112 * MIB } }),
            ["memory.memsw.limit_in_bytes 201326592", "memory.swap.max 83886080"],
        ),
        (
            json!({ "memory": { "swap": 144 * MIB } }),
            ["memory.memsw.limit_in_bytes 150994944", "memory.swap.max 33554432"],
        ),
        (docker_update(&[("cpu", "shares", json!(1024))]), ["cpu.shares 1024", "cpu.weight 100"]),
        (docker_update(&more_memory), ["memory.limit_in_bytes 268435456", "memory.max 268435456"]),
        (
            json!({ "cpu": { "quota": 33_333, "period": 100_000, "cpus": "1" }, "pids": { "limit": 50 } }),
            ["cpuset.cpus 1"; 2],
        ),
        (
            json!({ "memory": { "limit": 1024 * MIB, "swap": 128 * MIB } }),
            ["the update worked: false"; 2],
        ),
        (cri_update, ["cpu.shares 2", "memory.min 4194304"]),
    ]
}

#[test]
fn limits_are_the_same_at_create_and_after_each_update() {
    let mut comparison = Comparison::default();
    let nerdctl = paths::tool("nerdctl/nerdctl");
    let version = usize::from(is_unified());
    let devices = [
        "240:0 cat: can't open '/dev/unassigned': Operation not permitted",
        "240:1 cat: can't open '/dev/unassigned': No such device or address",
        "241:7 cat: can't open '/dev/unassigned': No such device or address",
    ];
    let driver = Driver::detect();
    let [runc, wasmlsm] = driver.spec(every_limit()).while_running(|id| {
        let mut steps = Vec::new();
        let mut record_step = |step: &str, extra_lines: String, expected: &[&'static str]| {
            let lines = extra_lines + &driver.limits();
            steps.push((step.to_owned(), lines, expected.to_vec()));
        };
        let iops = ["blkio.throttle.write_iops_device", "wiops=500"][version];
        record_step("Create", open_devices(id), &[&devices[..], &["pids.max 100", iops]].concat());
        driver.reload();
        record_step("a reload", String::new(), &["cpuset.cpus 0"]);

        run_ok(&format!("{} update --cpu-shares 2048 {id}", nerdctl.display()));
        record_step("nerdctl", String::new(), &[["cpu.shares 2048", "cpu.weight 174"][version]]);
        for (resources, expected) in updates() {
            let outcome = format!("the update worked: {}\n", update(id, &resources));
            record_step(&resources.to_string(), outcome, &[expected[version]]);
        }
        driver.reload();
        record_step("a reload after updates", open_devices(id), &devices);

        let no_limits = json!({ "memory": { "limit": -1, "swap": -1, "reservation": -1 },
            "cpu": { "quota": -1 }, "pids": { "limit": -1 } });
        assert!(update(id, &no_limits));
        record_step("no limits", String::new(), &["pids.max max"]);
        steps
    });
    for ((step, runc, expected), (_, wasmlsm, _)) in runc.iter().zip(&wasmlsm) {
        // The manual lists this difference: under systemd, runc loses the I/O weight in an update
        // from Docker. The comparison still fails if wasmlsm loses a weight that runc keeps.
        let (kept, reset) = ("io.weight default 2930", "io.weight default 100");
        let may_differ = driver == Driver::Systemd && wasmlsm.contains(kept);
        let runc = if may_differ { runc.replace(reset, kept) } else { runc.clone() };
        comparison.lines(step, [&runc, wasmlsm], expected);
    }
    comparison.assert_same();
    node::assert_clean();
}

#[test]
fn zeros_are_no_limits_and_no_device_rule_allows_only_the_default_devices() {
    let mut comparison = Comparison::default();
    let driver = Driver::detect();
    let spec = driver.spec(docker_update(&[]));
    let [runc, wasmlsm] = spec.while_running(|id| open_devices(id) + &driver.limits());
    let denied = "241:7 cat: can't open '/dev/unassigned': Operation not permitted";
    comparison.lines("zeros", [&runc, &wasmlsm], &[denied]);
    comparison.assert_same();
}

/// These are the differences from runc that the manual lists.
#[test]
fn no_swap_survives_a_reload_and_a_pids_limit_of_zero_is_no_change() {
    let driver = Driver::detect();
    let no_swap = |limit: i64| json!({ "memory": { "limit": limit, "swap": limit } });
    let spec = driver.spec(no_swap(64 * MIB)).set("/linux/resources/pids", json!({ "limit": 70 }));
    spec.while_running_under(wasmlsm_e2e::RUNTIME, |id| {
        let assert_has = |[v1, v2]: [&str; 2]| {
            driver.reload();
            let (limits, line) = (driver.limits(), if is_unified() { v2 } else { v1 });
            assert!(limits.contains(line) && limits.contains("pids.max 70\n"), "{limits}");
        };
        assert_has(["memory.memsw.limit_in_bytes 67108864\n", "memory.swap.max 0\n"]);
        assert!(update(id, &json!({ "memory": { "swap": -1 }, "pids": { "limit": 0 } })));
        assert!(update(id, &no_swap(128 * MIB)));
        assert_has(["memory.memsw.limit_in_bytes 134217728\n", "memory.swap.max 0\n"]);
    });
}

#[test]
fn a_limit_that_cannot_be_set_fails_create() {
    let driver = Driver::detect();
    let no_such_disk = json!([{ "major": 240, "minor": 0, "rate": 100 }]);
    for (resources, message) in [
        (
            json!({ "memory": { "limit": 128 * MIB, "swap": 64 * MIB } }),
            if is_unified() { "swap" } else { "67108864" },
        ),
        (
            json!({ "unified": { "memory.absent": "1" } }),
            if is_unified() { "memory.absent" } else { "unified" },
        ),
        (json!({ "blockIO": { "throttleReadIOPSDevice": no_such_disk } }), "240:0"),
    ] {
        let [runc, wasmlsm] = driver.spec(resources).run();
        assert_eq!(
            runc.assert_fails_with(message).status,
            wasmlsm.assert_fails_with(message).status
        );
    }
    node::assert_clean();
}

#[test]
fn a_task_sees_its_cgroups_and_can_change_them_only_if_the_mount_is_writable() {
    let mut comparison = Comparison::default();
    let file = if is_unified() { "pids.max" } else { "pids/pids.max" };
    let raise = format!("cd {ROOT}; echo 200 >{file}; cat {file}");
    for (access, has_namespace, expected) in
        [("ro", is_unified(), ": 100"), ("ro", true, ": 100"), ("rw", true, ": 200")]
    {
        let mut spec = Driver::Cgroupfs
            .spec(json!({ "pids": { "limit": 100 } }))
            .set("/process/args", json!(["/observe", raise]))
            .mount("cgroup", "cgroup", ROOT, &format!("nosuid,noexec,nodev,relatime,{access}"));
        if has_namespace {
            spec = spec.push("/linux/namespaces", json!({ "type": "cgroup" }));
        }
        let runs = spec.run();
        comparison.runs(
            &format!("{access}, with a namespace: {has_namespace}"),
            &runs,
            &[expected],
        );
    }
    comparison.assert_same();
    node::assert_clean();
}

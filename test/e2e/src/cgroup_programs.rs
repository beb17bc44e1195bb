//! Attaches cgroup BPF programs without a task, to measure what they cost the rest of the node.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use wasmlsm_confine::bpf;
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_policy::{KernelSupport, NodeSupport, Plan, Policy, Workload};

/// An empty cgroup that has programs attached, as another task's would.
pub struct AttachedElsewhere(PathBuf);

impl AttachedElsewhere {
    /// Attaches the programs that the `net-allow` rules need, and the one for devices.
    pub fn new(net_allow: &str) -> Self {
        let rules = [("wasmlsm.io/net-allow", net_allow), ("wasmlsm.io/dev-deny", "random")];
        let policy = Policy::from_annotations(rules, None).expect("the rules are valid");
        let kernel = KernelSupport { landlock: Ok(2), bpf: Err("it is not measured".into()) };
        let plan = Plan::new(policy, Workload::Native, NodeSupport { kernel, cgroup_bpf: Ok(()) });
        let cgroup = Hierarchy::find().expect("the node has cgroup v2").root().join("elsewhere");
        fs::create_dir(&cgroup).expect("the cgroup is new");
        bpf::cgroup::attach(&cgroup, &plan.expect("the programs enforce these rules"))
            .expect("they attach");
        Self(cgroup)
    }
}

impl Drop for AttachedElsewhere {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).expect("the cgroup is empty");
        bpf::remove_stale_entries().expect("the maps can be cleaned");
        // The kernel detaches the programs, and turns their hooks off, in the background.
        std::thread::sleep(Duration::from_millis(500));
    }
}

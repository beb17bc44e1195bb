//! Measures what the cgroup BPF programs cost the task that has them, and the other tasks of a node.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use wasmlsm_confine::bpf;
use wasmlsm_confine::cgroup2::Hierarchy;
use wasmlsm_policy::{KernelSupport, NodeSupport, Plan, Policy, Workload};

use crate::row::Target::{AtMost, Unset};
use crate::row::{Row, parse_probe_number, sampler, timed};
use crate::runtimes::*;

const ADDRESS_RULE: &str = "connect any 127.0.0.1:9";

/// An empty cgroup that has every program attached, as another task's would.
pub struct AttachedElsewhere(PathBuf);

impl AttachedElsewhere {
    pub fn new() -> Self {
        let rules = [("wasmlsm.io/net-allow", ADDRESS_RULE), ("wasmlsm.io/dev-deny", "random")];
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

pub fn cost(setup: &BenchSetup) -> Vec<Row> {
    const ALONE: &str = "alone";
    const BESIDE: &str = "beside cgroup programs";
    const WITH_RULE: &str = "with an address rule";
    let runc = &setup.pick(&[RUNC])[0];
    let calls = ["connect", "send"].map(|call| {
        let time = || parse_probe_number(&timed(&runc.run(PROBE, &format!("cost {call}"))).1);
        let beside = || {
            let _programs = AttachedElsewhere::new();
            time()
        };
        let samplers = vec![sampler(ALONE, time), sampler(BESIDE, beside)];
        Row::warm(&format!("A UDP `{call}` under runc"), "ns", 21, samplers).ratio(
            BESIDE,
            ALONE,
            AtMost(1.03),
        )
    });

    let runtimes =
        vec![setup.wasmlsm(), setup.wasmlsm().with(WITH_RULE, "net-allow", ADDRESS_RULE)];
    let start = |runtime: &Runtime| timed(&runtime.run(PROBE, "say hello")).0;
    let starts =
        Row::warm("Start of a small guest, by its rules", "ms", 41, samplers_for(runtimes, start));
    calls.into_iter().chain([starts.ratio(WITH_RULE, WASMLSM, Unset)]).collect()
}

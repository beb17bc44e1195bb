//! Which policies a node accepts, depending on its Landlock ABI and the BPF LSM.

use wasmlsm_policy::Workload::{Native, Wasm};
use wasmlsm_policy::{CgroupPrograms, KernelSupport, NodeSupport, Plan, Workload};

use crate::{assert_refused, policy};

fn plan(pairs: &[&str], workload: Workload, abi: u32, bpf: bool) -> Result<Plan, String> {
    let bpf = if bpf { Ok(()) } else { Err("it is off".into()) };
    let support = KernelSupport { landlock: Ok(abi), bpf };
    Plan::new(policy(pairs).unwrap(), workload, &support).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_rule_that_needs_a_newer_landlock_abi_is_refused() {
    assert_refused(plan(&[], Wasm, 1, true), "Linux 5.19");
    assert_refused(plan(&["fs-allow=/a:W,-Trunc"], Wasm, 2, true), "`-Trunc` needs Landlock ABI 3");
    assert_refused(plan(&["fs-allow=/a:*,-Ioctl"], Wasm, 4, true), "`-Ioctl` needs Landlock ABI 5");
    assert!(plan(&["fs-allow=/a:W,-Trunc"], Wasm, 3, false).is_ok());
    assert!(plan(&["fs-allow=/a:*,-W"], Wasm, 2, false).is_ok());
}

#[test]
fn rules_that_need_the_bpf_lsm_are_refused_without_it() {
    for rule in ["fs-deny=/a:R", "fs-allow=/a:append", "dev-deny=null", "ipc-allow=unix"] {
        assert!(plan(&[rule], Wasm, 6, true).unwrap().is_registered());
        assert_refused(plan(&[rule], Wasm, 6, false), &format!("`{rule}` cannot be enforced"));
        assert_refused(plan(&[rule, "bpf=off"], Wasm, 6, true), "`bpf=off` turns it off");
    }
    assert_refused(plan(&["bpf=required"], Wasm, 6, false), "it is off");
}

#[test]
fn a_task_is_registered_with_the_bpf_lsm_only_when_a_rule_benefits() {
    let registered = |pairs: &[&str]| plan(pairs, Wasm, 6, true).unwrap().is_registered();
    assert!(!registered(&["fs-allow=/a:rw", "fs-deny=/a/b:*; /a/c:write", "dev-allow=terminal"]));
    assert!(!registered(&["policy=container"]));
    assert!(!registered(&["net-allow=connect tcp *:80", "bpf=off"]));
    assert!(registered(&["net-allow=connect tcp *:80"]));
    assert!(registered(&["policy=container", "net-deny=connect tcp 10.0.0.1:*"]));
    assert!(registered(&["policy-inline=name: web"]));
    assert!(registered(&["bpf=required"]));
}

#[test]
fn a_native_program_without_bpf_gets_only_the_network_rules_that_landlock_can_enforce() {
    let tcp = ["net-allow=connect tcp *:80"];
    let udp = ["net-allow=connect any *:53"];
    let address = ["net-allow=connect tcp 10.0.0.1:80"];
    assert!(plan(&tcp, Native, 4, false).is_ok());
    assert!(plan(&udp, Native, 10, false).is_ok());
    assert!(plan(&["policy=container"], Native, 2, false).is_ok());
    assert!(plan(&address, Wasm, 2, false).is_ok());
    assert!(plan(&address, Native, 2, true).is_ok());
    assert_refused(plan(&tcp, Native, 3, false), "ABI 4 would do too");
    assert_refused(plan(&udp, Native, 9, false), "ABI 10 would do too");
    assert_refused(plan(&address, Native, 11, false), "Landlock knows only `*:PORTS`");
    let with_deny = ["policy=container", "net-deny=connect tcp 10.0.0.1:*"];
    assert_refused(plan(&with_deny, Native, 11, false), "`net-deny=connect tcp 10.0.0.1:*`");
}

#[test]
fn an_ipc_rule_for_unix_sockets_makes_a_file_rule_unnecessary() {
    let restricts = |rules: &[&str]| plan(rules, Native, 9, true).unwrap().restricts_unix_sockets();
    assert!(restricts(&[]) && restricts(&["ipc-allow=signal"]));
    assert!(!restricts(&["ipc-allow=unix db"]) && !restricts(&["ipc-allow=all"]));
}

fn plan_with_cgroup_bpf(pairs: &[&str], workload: Workload, abi: u32) -> Result<Plan, String> {
    let kernel = KernelSupport { landlock: Ok(abi), bpf: Err("it is off".into()) };
    let support = NodeSupport { kernel, cgroup_bpf: Ok(()) };
    Plan::new(policy(pairs).unwrap(), workload, support).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_task_gets_only_the_cgroup_programs_that_landlock_leaves_work_for() {
    let programs = |pairs: &[&str], workload, abi| {
        let CgroupPrograms { addresses, listeners, devices } =
            plan_with_cgroup_bpf(pairs, workload, abi).unwrap().cgroup_programs();
        [addresses, listeners, devices].map(u8::from)
    };
    assert_eq!(programs(&["policy=container"], Native, 2), [0, 0, 0]);
    assert_eq!(programs(&["net-allow=connect any *:53"], Native, 10), [0, 0, 0]);
    assert_eq!(programs(&["net-allow=connect udp *:53"], Native, 9), [1, 0, 0]);
    assert_eq!(programs(&["net-allow=connect tcp 10.0.0.1:80"], Native, 11), [1, 1, 0]);
    assert_eq!(programs(&["net-allow=connect tcp a.test:80"], Wasm, 11), [1, 0, 0]);
    assert_eq!(programs(&["net-allow=connect tcp 10.0.0.1:80", "bpf=off"], Wasm, 11), [0, 0, 0]);
    assert_eq!(
        programs(&["policy=container", "net-deny=connect tcp 10.0.0.1:*"], Native, 11),
        [1, 0, 0]
    );
    assert_eq!(programs(&["dev-deny=random"], Wasm, 11), [0, 0, 1]);
    for rule in ["fs-deny=/a:R", "fs-allow=/a:append", "ipc-allow=unix", "bpf=required"] {
        assert_refused(
            plan_with_cgroup_bpf(&[rule], Native, 11),
            "it needs the BPF LSM, and it is off",
        );
    }
}

#[test]
fn an_exec_cannot_rely_on_programs_that_its_task_did_not_get() {
    let rules = ["net-allow=connect tcp 10.0.0.1:80"];
    let native = || plan_with_cgroup_bpf(&rules, Native, 11).unwrap();
    let exec = native().within(&plan_with_cgroup_bpf(&rules, Wasm, 11).unwrap()).unwrap();
    assert!(exec.bpf_checks_addresses() && !exec.bpf_checks_listeners());
    let without = plan(&rules, Wasm, 11, false).unwrap();
    for exec in [native(), plan(&rules, Native, 11, true).unwrap()] {
        assert!(exec.within(&without).unwrap_err().to_string().contains("restart the task"));
    }
}

//! `restrict RULES` prints how many milliseconds it takes to apply Landlock and seccomp for the
//! given file rules.
//!
//! The time runs from resolving the rules to installing the last filter. `hack/bench` runs this.

use std::error::Error;
use std::os::fd::AsFd;
use std::time::Instant;

use wasmlsm_confine::files::{self, FileTree, Layout};
use wasmlsm_confine::{landlock, seccomp};
use wasmlsm_policy::{KernelSupport, Plan, Policy, Workload};

fn main() -> Result<(), Box<dyn Error>> {
    let rules = std::env::args().nth(1).ok_or("usage: restrict RULES")?;
    let policy = Policy::from_annotations([("wasmlsm.io/fs-allow", &*rules)], None)?;
    let support =
        KernelSupport { landlock: landlock::abi(), bpf: Err("it is not measured".into()) };
    let plan = Plan::new(policy, Workload::Wasm, &support)?;
    let layout = Layout { cwd: std::env::current_dir()?, ..Layout::default() };
    let tree = FileTree::in_current_namespace(std::fs::File::open("/proc")?.into(), layout)?;

    let start = Instant::now();
    let (confinement, rulesets) = files::confine_in_place(&tree, &plan, Vec::new())?;
    rulesets.iter().try_for_each(|ruleset| landlock::restrict(ruleset.as_fd()))?;
    seccomp::install(&plan, confinement.guard_truncation)?;
    seccomp::allow_only_engine()?;
    println!("{}", start.elapsed().as_secs_f64() * 1e3);
    Ok(())
}

//! File rules, from their text to mounts and a Landlock ruleset.
//!
//! All of this runs in a privileged helper whose root is the container's. The image is hostile, so
//! links are followed by [`Tree::resolve`] alone, and only paths with no link in them are opened.

mod ceiling;
mod entrypoint;
mod glob;
mod grants;
mod implicit;
mod reach;
mod tree;
mod view;

use std::os::fd::OwnedFd;

pub use entrypoint::{Entrypoint, Program};
use serde::{Deserialize, Serialize};
pub use tree::{Layout, Tree, Volume};
use wasmlsm_policy::{FileAccess, NetAccess, Plan, Preopen, Rights};

use crate::{Result, landlock};

/// What the file rules of a plan came to in one container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    /// The rights on each path, for the gate.
    pub access: FileAccess,
    /// The folders that a Wasm guest is handed, `/` first.
    pub preopens: Vec<Preopen>,
    /// What the user should know about rules that are enforced as written.
    pub warnings: Vec<String>,
    /// The rights that the BPF LSM must refuse, by mount id.
    pub mount_limits: Vec<(u64, Rights)>,
    /// Whether a writable mount has files that may not be truncated, and Landlock cannot tell.
    pub guard_truncation: bool,
}

impl Confinement {
    /// The same for a process that joins the task. If that is Wasm and the task is not, no mount
    /// keeps it out of the kernel's folders, so the gate must.
    pub fn for_exec(&self) -> Self {
        let mut joined = Self { warnings: Vec::new(), ..self.clone() };
        for folder in wasmlsm_policy::path::KERNEL_FOLDERS {
            joined.access.seal(folder.as_ref());
        }
        joined
    }
}

/// Resolves the plan's rules, changes the container's mounts to match, and builds its Landlock
/// rulesets: its own, and one for each ceiling.
///
/// `program` is the entrypoint, if it is native.
pub fn confine(
    tree: &Tree,
    plan: &Plan,
    program: Option<&Program>,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let mut grants = grants::Grants::resolve(tree, plan)?;
    reach::check(tree, &grants)?;
    let ceilings =
        plan.policy().ceilings.iter().map(|own| Ok((own, ceiling::check(tree, own, &grants)?)));
    let ceilings = ceilings.collect::<Result<Vec<_>>>()?;
    let preopens = grants.preopens(tree);
    let from_rules = grants.list.len();
    implicit::add(tree, plan, program, &mut grants)?;

    let mount_limits = view::apply(tree, plan, &grants)?;
    let access = &grants.access;
    let net_of_exceptions =
        grants.list.iter().map(|grant| (&*grant.path, grant.rights - access.denied(&grant.path)));
    let mut rulesets = Vec::new();
    if plan.has_landlock() {
        rulesets.push(landlock::ruleset(plan, &NetAccess::of(plan.policy()), net_of_exceptions)?);
        for (ceiling, granted) in &ceilings {
            // Our mounts have covered some of its paths.
            let granted = granted.iter().map(|(path, rights)| (&**path, *rights));
            let shown = granted.filter(|(path, _)| !access.denied(path).is_all() && path.exists());
            let implicit = grants.list[from_rules..]
                .iter()
                .map(|grant| (&*grant.path, grant.rights - access.denied(&grant.path)));
            rulesets.push(landlock::ruleset(
                plan,
                &NetAccess::of(&ceiling.policy),
                shown.chain(implicit),
            )?);
        }
    }

    let exposed = |grant: &grants::Grant| {
        access.write_root(&grant.path).is_some()
            && !access.granted(&grant.path).contains(Rights::TRUNCATE)
    };
    // Where some file is append-only, the BPF LSM judges every truncation.
    let is_judged = plan.landlock_truncates() || plan.policy().has_append_only();
    let guard_truncation = !is_judged && grants.list.iter().any(exposed);
    let grants::Grants { access, warnings, .. } = grants;
    Ok((Confinement { access, preopens, warnings, mount_limits, guard_truncation }, rulesets))
}

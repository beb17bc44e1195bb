//! File rules, from their text to mounts and a Landlock ruleset.
//!
//! All of this runs in a privileged helper whose root is the container's. The image is hostile, so
//! links are followed by [`Tree::resolve`] alone, and only paths with no link in them are opened.

mod ceiling;
mod entrypoint;
mod glob;
mod grants;
mod implicit;
mod later;
mod reach;
mod tree;
mod view;
mod watched;

use std::os::fd::OwnedFd;
use std::path::Path;

use ceiling::Bound;
pub use entrypoint::{Entrypoint, Program};
use grants::{Grant, Grants};
use serde::{Deserialize, Serialize};
use tree::is_missing;
pub use tree::{Layout, Tree, Volume};
pub use view::MountLimits;
use wasmlsm_policy::{FileAccess, NetAccess, Plan, Preopen, Rights, Watched, When};

use crate::{Error, Result, landlock};

/// What the file rules of a plan came to in one container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    /// The rights on each path, for the gate.
    pub access: FileAccess,
    /// The folders that a Wasm guest is handed, `/` first.
    pub preopens: Vec<Preopen>,
    /// What the user should know about rules that are enforced as written.
    pub warnings: Vec<String>,
    /// What the BPF LSM must do, by mount id.
    pub mount_limits: Vec<(u64, MountLimits)>,
    /// What audit records need.
    pub watched: Watched,
    /// Whether the last ruleset is not to be entered until the task is tainted.
    pub has_taint_ruleset: bool,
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

    /// The warnings for a native program that joins a Wasm task, and so does not pass its gate.
    pub fn native_exec_warnings(&self) -> Vec<String> {
        self.access.pattern_rules().into_iter().map(later::native_warning).collect()
    }
}

/// Resolves the plan's rules, changes the container's mounts to match, and builds its Landlock
/// rulesets: one for each ceiling, its own, and perhaps one for when it is tainted.
///
/// `program` is the entrypoint, if it is native.
pub fn confine(
    tree: &Tree,
    plan: &Plan,
    program: Option<&Program>,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let (policy, workload) = (plan.policy(), plan.workload());
    let bounds =
        Vec::from_iter(policy.ceilings.iter().map(|own| Bound::resolve(tree, own, workload)));
    let mut grants = Grants::resolve(tree, policy.stated(), workload, |_, _| Rights::all())?;
    reach::check(tree, &grants)?;
    bounds.iter().try_for_each(|bound| bound.check(&grants))?;
    let mut trial = None;
    if policy.trial.is_some() {
        let most = |written: &Path, path: &Path| {
            bounds.iter().fold(Rights::all(), |most, own| most & own.most(written, path))
        };
        let enforced = Grants {
            warnings: grants.warnings.clone(),
            ..Grants::resolve(tree, policy, workload, most)?
        };
        reach::check(tree, &enforced)?;
        // A program that it does not let run is to be recorded, so that is not checked here.
        implicit::add(tree, plan, program, &mut grants)?;
        let patterns = later::denies(tree, policy.stated(), workload, &mut grants)?;
        grants.access.deny_matching(patterns);
        trial = Some(std::mem::replace(&mut grants, enforced).access);
    }
    let preopens = grants.preopens(tree);
    let from_rules = grants.list.len();
    implicit::add(tree, plan, program, &mut grants)?;
    program.map(|program| program.check_allowed(&grants.access)).transpose()?;
    let patterns = later::denies(tree, policy, workload, &mut grants)?;
    let taint = watched::taint(tree, plan, &mut grants)?;

    let watched = watched::of(tree, policy.stated(), &taint, trial, program, &mut grants)?;

    let mount_limits = view::apply(tree, plan, &grants, &taint)?;
    let access = &grants.access;
    let mut rulesets = Vec::new();
    for Bound { ceiling, granted, .. } in bounds.iter().filter(|_| plan.has_landlock()) {
        // Our mounts have covered some of its paths.
        let granted = granted.iter().map(|(path, rights)| (&**path, *rights));
        let is_gone = |path: &Path| {
            wasmlsm_longpath::lstat(path).is_err_and(|errno| is_missing(&errno.into()))
        };
        let shown = granted.filter(|(path, _)| !access.denied(path).is_all() && !is_gone(path));
        let implicit = grants.list[from_rules..].iter().map(|own| net_of_exceptions(own, access));
        rulesets.push(landlock::ruleset(
            plan,
            &NetAccess::of(&ceiling.policy),
            shown.chain(implicit),
        )?);
    }
    rulesets.extend(own_rulesets(plan, &grants)?);

    let exposed = |grant: &Grant| {
        access.write_root(&grant.path).is_some()
            && !access.granted(&grant.path).contains(Rights::TRUNCATE)
    };
    // Where some file is append-only, the BPF LSM judges every truncation.
    let is_judged = plan.landlock_truncates() || policy.has_append_only();
    let guard_truncation = !is_judged && grants.list.iter().any(exposed);
    let Grants { mut access, warnings, .. } = grants;
    // This comes last, because the mounts and the rulesets are for the files that exist.
    access.deny_matching(patterns);
    let has_taint_ruleset = plan.landlock_taints();
    Ok((
        Confinement {
            access,
            preopens,
            warnings,
            mount_limits,
            watched,
            has_taint_ruleset,
            guard_truncation,
        },
        rulesets,
    ))
}

/// The same for a Wasm guest among this process's own files, with `preopens`, and with no mount.
///
/// So the plan must have no `fs-deny`, and a preopen under which no rule writes is made read-only.
pub fn confine_in_place(
    tree: &Tree,
    plan: &Plan,
    preopens: Vec<Preopen>,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let policy = plan.policy();
    if let Some(rule) = policy.stated().deny.fs.first() {
        let (cause, remedy) = ("it takes a mount, and none is made here", "allow less instead");
        return Err(Error::refused(format!("`fs-deny={rule}`"), cause, remedy));
    }
    let resolve = |policy| {
        let mut grants = Grants::resolve(tree, policy, plan.workload(), |_, _| Rights::all())?;
        if preopens.iter().any(|own| {
            Path::new("/dev/null").starts_with(own.path()) || own.path().starts_with("/dev")
        }) {
            implicit::allow_devices(tree, plan, &mut grants)?;
        }
        Ok::<_, Error>(grants)
    };
    let mut grants = resolve(policy)?;
    let trial = policy.trial.as_deref().map(resolve).transpose()?.map(|own| own.access);
    let taint = watched::taint(tree, plan, &mut grants)?;
    let watched = watched::of(tree, policy.stated(), &taint, trial, None, &mut grants)?;
    let rulesets = own_rulesets(plan, &grants)?;
    let Grants { access, warnings, .. } = grants;
    let guard =
        |own: Preopen| if access.changes_within(own.path()) { own } else { own.read_only() };
    let confinement = Confinement {
        preopens: preopens.into_iter().map(guard).collect(),
        access,
        warnings,
        mount_limits: Vec::new(),
        watched,
        has_taint_ruleset: plan.landlock_taints(),
        guard_truncation: !plan.landlock_truncates(),
    };
    Ok((confinement, rulesets))
}

fn net_of_exceptions<'a>(grant: &'a Grant, access: &FileAccess) -> (&'a Path, Rights) {
    (&grant.path, grant.rights - access.denied(&grant.path))
}

fn own_rulesets(plan: &Plan, grants: &Grants) -> Result<Vec<OwnedFd>> {
    let ruleset = |network: NetAccess, is_tainted: bool| {
        let holding = grants.list.iter().filter(|own| !is_tainted || own.when != When::Startup);
        landlock::ruleset(plan, &network, holding.map(|own| net_of_exceptions(own, &grants.access)))
    };
    let at_start = plan.has_landlock().then(|| ruleset(NetAccess::of(plan.policy()), false));
    let later =
        plan.landlock_taints().then(|| ruleset(NetAccess::once_tainted(plan.policy()), true));
    at_start.into_iter().chain(later).collect()
}

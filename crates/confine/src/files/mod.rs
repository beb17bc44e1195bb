//! Turns a plan's file rules into mounts and Landlock rulesets.
//!
//! In the shim this code runs in a root worker whose root directory is the container's, and in
//! `wasmlsm run` it runs as the user. The image is untrusted, so only [`FileTree::resolve`] follows
//! symlinks, and every path that is opened is free of them.
//!
//! "The gate" is the policy check that the engine makes in front of each WASI call. It gets the
//! resolved rules from the [`Confinement`] that this module returns.

mod audit_taint;
mod ceiling;
mod deny_patterns;
mod entrypoint;
mod glob;
mod grants;
mod hint_context;
mod image_policy;
mod implicit;
mod mounts;
mod preopens;
mod secrets;
#[cfg(test)]
mod tests;
mod tree;
mod volume_overlap;

use std::os::fd::OwnedFd;
use std::path::Path;

use ceiling::ResolvedCeiling;
pub use entrypoint::{Entrypoint, MAX_INTERPRETERS, Program, interpreter_of};
use grants::{Grant, Grants};
pub use image_policy::can_create_image_policy;
pub use mounts::MountLimits;
use serde::{Deserialize, Serialize};
use tree::is_missing;
pub use tree::{FileTree, Layout, Volume};
use wasmlsm_policy::{AuditContext, FileAccess, NetAccess, Plan, Preopen, Rights, When};

#[allow(deprecated)]
pub use crate::deprecated::Tree;
use crate::{Error, Result, landlock};

/// The result of resolving a plan's file rules in one container.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    /// The rights on each path, which the gate enforces.
    pub access: FileAccess,
    /// The directories that are preopened for a Wasm guest. The first is `/`.
    pub preopens: Vec<Preopen>,
    /// Warnings about rules that are enforced as written but may not do what the user expects.
    pub warnings: Vec<String>,
    /// The restrictions that the BPF LSM must enforce, by mount id.
    pub mount_limits: Vec<(u64, MountLimits)>,
    /// The resolved `audit` and `taint` rules, and the paths that audit records refer to.
    pub watched: AuditContext,
    /// Whether the last ruleset is to be applied only when the task becomes tainted.
    pub has_taint_ruleset: bool,
    /// Whether seccomp must restrict truncation, because a writable mount has files that may not be
    /// truncated and this kernel's Landlock cannot check that.
    pub guard_truncation: bool,
}

impl Confinement {
    /// The confinement of a process that joins the task through `exec`.
    ///
    /// If a Wasm process joins a native task, no mount hides `/proc` and `/sys` from it, so the
    /// gate has to deny them.
    pub fn for_exec(&self) -> Self {
        let mut joined = Self { warnings: Vec::new(), ..self.clone() };
        for directory in wasmlsm_policy::path::KERNEL_DIRECTORIES {
            joined.access.stop_inheritance(directory.as_ref());
        }
        joined
    }

    /// The preopens of a Wasm guest whose working directory is `cwd`.
    pub fn preopens_for(&self, cwd: &Path) -> Vec<Preopen> {
        let working_directory = preopens::working_directory(&self.preopens, cwd);
        self.preopens.iter().cloned().chain(working_directory).collect()
    }

    /// The warnings for a native program that joins a Wasm task. The gate does not check such a
    /// program.
    pub fn native_exec_warnings(&self) -> Vec<String> {
        self.access.pattern_rules().into_iter().map(deny_patterns::native_warning).collect()
    }
}

/// Resolves the plan's rules, changes the container's mounts to match, and builds the Landlock
/// rulesets: one for each ceiling, one for the policy, and possibly one to apply when the task
/// becomes tainted.
///
/// `program` is the entrypoint of a native task, and `None` for a Wasm task.
pub fn confine(
    tree: &FileTree,
    plan: &Plan,
    program: Option<&Program>,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let (policy, workload) = (plan.policy(), plan.workload());
    let ceilings = Vec::from_iter(
        policy.ceilings.iter().map(|ceiling| ResolvedCeiling::resolve(tree, ceiling, workload)),
    );
    let mut grants = Grants::resolve(tree, policy.requested(), workload, |_, _| Rights::all())?;
    volume_overlap::check(tree, &grants)?;
    ceilings.iter().try_for_each(|ceiling| ceiling.check(&grants))?;
    let mut trial = None;
    if policy.trial.is_some() {
        let max_rights = |written: &Path, path: &Path| {
            ceilings.iter().fold(Rights::all(), |rights, ceiling| {
                rights & ceiling.files.max_rights(written, path)
            })
        };
        let enforced = Grants {
            warnings: grants.warnings.clone(),
            ..Grants::resolve(tree, policy, workload, max_rights)?
        };
        volume_overlap::check(tree, &enforced)?;
        // In audit mode these rules are only recorded. They may therefore forbid the program, so
        // `check_allowed_on` is not called for them.
        implicit::add(tree, plan, policy.requested(), program, &mut grants)?;
        let patterns = deny_patterns::resolve(tree, policy.requested(), workload, &mut grants)?;
        grants.access.deny_matching(patterns);
        trial = Some(std::mem::replace(&mut grants, enforced).access);
    }
    let preopens = grants.preopens(tree);
    let explicit_count = grants.list.len();
    implicit::add(tree, plan, policy, program, &mut grants)?;
    image_policy::protect(tree, policy, &mut grants)?;
    let hints = hint_context::collect(tree, plan, &ceilings)?;
    program
        .map(|program| program.check_allowed_on(&grants.access, &hints.acceptance))
        .transpose()?;
    let patterns = deny_patterns::resolve(tree, policy, workload, &mut grants)?;
    let taint = audit_taint::resolve_taint(tree, plan, &mut grants)?;

    let watched = audit_taint::resolve_watched(
        tree,
        policy.requested(),
        &taint,
        trial,
        program,
        &mut grants,
    )?;
    let watched = AuditContext { hints, ..watched };

    let mount_limits = mounts::apply(tree, plan, &grants, &taint)?;
    let access = &grants.access;
    let mut rulesets = Vec::new();
    for ResolvedCeiling { ceiling, granted, .. } in ceilings.iter().filter(|_| plan.has_landlock())
    {
        // The mounts that were just made hide some of the ceiling's paths.
        let granted = granted.iter().map(|(path, rights)| (&**path, *rights));
        let is_gone = |path: &Path| {
            wasmlsm_longpath::lstat(path).is_err_and(|errno| is_missing(&errno.into()))
        };
        let visible = granted.filter(|(path, _)| !access.denied(path).is_all() && !is_gone(path));
        let implicit =
            grants.list[explicit_count..].iter().map(|grant| effective_rights(grant, access));
        rulesets.push(landlock::ruleset(
            plan,
            &NetAccess::of(&ceiling.policy),
            visible.chain(implicit),
        )?);
    }
    rulesets.extend(policy_rulesets(plan, &grants)?);

    let needs_guard = |grant: &Grant| {
        access.write_root(&grant.path).is_some()
            && !access.granted(&grant.path).contains(Rights::TRUNCATE)
    };
    // If the policy has an append-only file, the BPF LSM checks every truncation.
    let is_truncation_checked = plan.landlock_restricts_truncate() || policy.has_append_only();
    let guard_truncation = !is_truncation_checked && grants.list.iter().any(needs_guard);
    let Grants { mut access, warnings, .. } = grants;
    // The patterns are added last, because the mounts and the rulesets cover only existing files.
    access.deny_matching(patterns);
    let has_taint_ruleset = plan.landlock_enforces_taint();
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

/// Like [`confine`], but for a Wasm guest that uses this process's own files through `preopens`.
///
/// No mounts are made. Only the gate therefore enforces `fs-deny` rules, and a preopen is marked
/// read-only if no rule allows writing beneath it.
pub fn confine_in_place(
    tree: &FileTree,
    plan: &Plan,
    preopens: Vec<Preopen>,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let policy = plan.policy();
    let devices = preopens::devices(tree, policy, &preopens);
    let resolve = |policy| {
        let mut grants = Grants::resolve(tree, policy, plan.workload(), |_, _| Rights::all())?;
        if preopens.iter().chain(&devices).any(|preopen| {
            Path::new("/dev/null").starts_with(preopen.path()) || preopen.path().starts_with("/dev")
        }) {
            implicit::allow_devices(tree, policy, &mut grants)?;
        }
        implicit::allow_application_files(tree, &mut grants)?;
        deny_patterns::enforce_in_gate(tree, policy, &mut grants)?;
        Ok::<_, Error>(grants)
    };
    let mut grants = resolve(policy)?;
    let trial = policy.trial.as_deref().map(resolve).transpose()?.map(|grants| grants.access);
    let taint = audit_taint::resolve_taint(tree, plan, &mut grants)?;
    let watched =
        audit_taint::resolve_watched(tree, policy.requested(), &taint, trial, None, &mut grants)?;
    let watched = AuditContext { hints: hint_context::collect(tree, plan, &[])?, ..watched };
    let rulesets = policy_rulesets(plan, &grants)?;
    let Grants { access, warnings, .. } = grants;
    let restrict_preopen = |preopen: Preopen| {
        if access.allows_changes_within(preopen.path()) { preopen } else { preopen.read_only() }
    };
    let confinement = Confinement {
        preopens: preopens.into_iter().map(restrict_preopen).chain(devices).collect(),
        access,
        warnings,
        mount_limits: Vec::new(),
        watched,
        has_taint_ruleset: plan.landlock_enforces_taint(),
        guard_truncation: !plan.landlock_restricts_truncate(),
    };
    Ok((confinement, rulesets))
}

/// The path of `grant`, and the rights that remain there after the exceptions.
fn effective_rights<'a>(grant: &'a Grant, access: &FileAccess) -> (&'a Path, Rights) {
    (&grant.path, grant.rights - access.denied(&grant.path))
}

/// The policy's ruleset, followed by the one without the startup rules if Landlock enforces taint.
fn policy_rulesets(plan: &Plan, grants: &Grants) -> Result<Vec<OwnedFd>> {
    let ruleset = |network: NetAccess, is_tainted: bool| {
        let active = grants.list.iter().filter(|grant| !is_tainted || grant.when != When::Startup);
        landlock::ruleset(
            plan,
            &network,
            active.map(|grant| effective_rights(grant, &grants.access)),
        )
    };
    let at_start = plan.has_landlock().then(|| ruleset(NetAccess::of(plan.policy()), false));
    let once_tainted = plan
        .landlock_enforces_taint()
        .then(|| ruleset(NetAccess::after_taint(plan.policy()), true));
    at_start.into_iter().chain(once_tainted).collect()
}

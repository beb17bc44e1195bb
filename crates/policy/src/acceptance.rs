//! Decides whether a node would still start a task if its policy had one more allow rule.
//!
//! Denials suggest such rules. The answer comes from the planner and the ceilings themselves, so a
//! suggestion cannot disagree with what Create does.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{
    Assignment, BpfMode, Ceiling, FileAccess, NetAccess, NodeSupport, Plan, Policy, Rights, Rules,
    Workload,
};

/// The limits that one node puts on the rules of one task. The default value accepts every rule.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Acceptance {
    node: Option<(Workload, NodeSupport)>,
    bpf: BpfMode,
    /// The task's network rules, if it has a deny rule. An allow rule can make that unenforceable,
    /// alone or together with other allow rules.
    network: NetAccess,
    ceilings: Vec<(Ceiling, CeilingFiles)>,
}

/// The file rules of a ceiling, resolved in one container.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CeilingFiles {
    /// The rights by the paths that the ceiling's rules spell out.
    pub as_written: FileAccess,
    /// The rights by the paths that those resolve to.
    pub resolved: FileAccess,
    /// The resolved and the written path of each rule that leads through a symlink.
    pub symlinked: Vec<(OsString, OsString)>,
}

impl CeilingFiles {
    /// The most that a rule may grant. Both its written and its resolved path must be within the
    /// ceiling, so that a symlink cannot widen the rule.
    pub fn max_rights(&self, written: &Path, path: &Path) -> Rights {
        self.as_written.granted(written) & self.resolved.allowed(path)
    }
}

impl Acceptance {
    /// The limits for the task of `plan`. `ceiling_files` has one item for each of its ceilings.
    pub fn new(plan: &Plan, ceiling_files: impl IntoIterator<Item = CeilingFiles>) -> Self {
        let policy = plan.policy();
        Self {
            node: Some((plan.workload(), plan.support().clone())),
            bpf: policy.bpf,
            network: Some(NetAccess::of(policy.requested()))
                .filter(|rules| !rules.deny.is_empty())
                .unwrap_or_default(),
            ceilings: policy.ceilings.iter().cloned().zip(ceiling_files).collect(),
        }
    }

    /// Checks `allow` as an addition to the task's policy. The error says why the node refuses it.
    ///
    /// File rules must also pass [`Self::accepted_path`].
    pub fn check_added(&self, allow: Rules) -> Result<(), String> {
        self.check(allow, || self.network.clone())
    }

    /// Like [`Self::check_added`], for a policy that has no other rule.
    pub fn check_alone(&self, allow: Rules) -> Result<(), String> {
        let denies = self.ceilings().flat_map(|ceiling| &ceiling.policy.deny.net);
        self.check(allow, || NetAccess { allow: Vec::new(), deny: denies.cloned().collect() })
    }

    fn check(&self, mut allow: Rules, beside: impl FnOnce() -> NetAccess) -> Result<(), String> {
        if let Some(ceiling) = self.ceilings().find(|ceiling| !ceiling.covers(&allow)) {
            return Err(ceiling.cause_and_remedy().0);
        }
        let Some((workload, support)) = &self.node else { return Ok(()) };
        let beside = if allow.net.is_empty() { NetAccess::default() } else { beside() };
        allow.net.extend(beside.allow);
        let deny = Rules { net: beside.deny, ..Rules::default() };
        let policy = Policy { allow, deny, bpf: self.bpf, ..Policy::default() };
        let assignments =
            Plan::explain(&policy, *workload, support).map_err(|refusal| refusal.to_string())?;
        assignments.into_iter().try_for_each(|Assignment { key, rule, layers, .. }| {
            layers
                .map(drop)
                .map_err(|reason| format!("`{key}={rule}` cannot be enforced: {reason}"))
        })
    }

    /// The way to write a rule for `rights` on the resolved `path` so that every ceiling accepts
    /// it. That is `written`, unless a ceiling reaches the file only through a symlink.
    pub fn accepted_path(
        &self,
        written: &Path,
        path: &Path,
        rights: Rights,
    ) -> Result<PathBuf, String> {
        let exceeded = |written: &Path| {
            let mut ceilings = self.ceilings.iter();
            ceilings.find(|(_, files)| !files.max_rights(written, path).contains(rights))
        };
        let Some((ceiling, _)) = exceeded(written) else { return Ok(written.into()) };
        let symlinked = self.ceilings.iter().flat_map(|(_, files)| &files.symlinked);
        let mut spellings = symlinked.filter_map(|(resolved, written)| {
            let rest = path.strip_prefix(resolved).ok()?;
            Some(Path::new(written).iter().chain(rest).collect::<PathBuf>())
        });
        spellings
            .find(|spelling| exceeded(spelling).is_none())
            .ok_or_else(|| ceiling.cause_and_remedy().0)
    }

    /// The task's ceilings.
    pub fn ceilings(&self) -> impl Iterator<Item = &Ceiling> {
        self.ceilings.iter().map(|(ceiling, _)| ceiling)
    }
}

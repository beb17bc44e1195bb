//! The node's configuration: what its operator has to say about every task.

mod parse;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use parse::bytes;
use serde::{Deserialize, Serialize};

use crate::{BpfMode, Ceiling, Mode, Policy, Refusal, Request};

/// `config.toml`, with the policies that it names.
#[derive(Debug, Clone)]
pub struct Config {
    default_policy: Policy,
    ceiling: Option<Ceiling>,
    /// By Kubernetes namespace.
    ceilings: BTreeMap<String, Ceiling>,
    /// By image digest.
    exempt: BTreeMap<String, (String, Policy)>,
    always_bpf: bool,
    /// Whether tasks may ask for it.
    audit_mode: bool,
    /// Whether native entrypoints may run.
    native: bool,
    /// Whether tasks may connect to a path-named unix socket that no rule covers.
    any_unix_socket: bool,
    /// Whether tasks run without Landlock where the kernel lacks it.
    pub landlock_is_optional: bool,
    /// The code cache.
    pub cache: PathBuf,
    /// The most bytes that it keeps.
    pub cache_size: u64,
    /// The audit logs.
    pub logs: Storage,
    /// The changes that are held for review.
    pub reviews: Storage,
    /// What compiling may take.
    pub compile: Compile,
}

/// A folder of the node, and how large it may grow.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// An absolute path.
    pub dir: PathBuf,
    /// In bytes.
    pub max_size: u64,
}

/// The budget of the node's compiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Compile {
    /// Thousandths of a processor, for each.
    pub millicpus: u32,
    /// Bytes, for each.
    pub memory: u64,
    /// How many run at once.
    pub concurrency: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            default_policy: Policy::default(),
            ceiling: None,
            ceilings: BTreeMap::new(),
            exempt: BTreeMap::new(),
            always_bpf: false,
            native: true,
            any_unix_socket: false,
            landlock_is_optional: false,
            audit_mode: true,
            cache: "/var/cache/wasmlsm".into(),
            cache_size: 4 << 30,
            logs: Storage { dir: "/var/log/wasmlsm".into(), max_size: 1 << 30 },
            reviews: Storage { dir: "/var/lib/wasmlsm/reviews".into(), max_size: 10 << 30 },
            compile: Compile { millicpus: 4000, memory: 2 << 30, concurrency: 2 },
        }
    }
}

impl Config {
    /// Whether [`Self::admit`] has a use for an image's digest.
    pub fn has_exemptions(&self) -> bool {
        !self.exempt.is_empty()
    }

    /// The policy of a task that makes `request`, and whose image has `digest`.
    pub fn admit(&self, request: Request, digest: Option<&str>) -> Result<Policy, Refusal> {
        let is_pause = request.is_pause;
        let mut policy = if is_pause { Policy::default() } else { self.bound(request, digest)? };
        policy.wasm_only = !self.native && !is_pause;
        policy.any_unix_socket = self.any_unix_socket;
        if self.always_bpf {
            if policy.bpf == BpfMode::Off {
                return Err(Refusal::new(
                    "`bpf=off`: this node registers every task with the BPF LSM; remove it".into(),
                ));
            }
            policy.bpf = BpfMode::Required;
        }
        crate::limits::check_count(&policy)?;
        match policy.mode {
            Mode::Enforce => Ok(policy),
            Mode::Audit if self.audit_mode => Ok(policy.put_on_trial()),
            Mode::Audit => Err(Refusal::new(
                "`mode=audit`: this node does not allow it (`audit-mode = false`); remove it, and \
                 learn the policy on another node"
                    .into(),
            )),
        }
    }

    fn bound(&self, request: Request, digest: Option<&str>) -> Result<Policy, Refusal> {
        let exempt = digest.and_then(|digest| self.exempt.get(digest));
        // An exempt image's policy is both its default and its only ceiling.
        let own = exempt.map(|(name, policy)| Ceiling::new(name, policy.clone()));
        let (default, ceilings) = match exempt {
            Some((_, policy)) => (policy, [own.as_ref(), None]),
            None => {
                let of_namespace =
                    request.namespace.as_ref().and_then(|name| self.ceilings.get(name));
                (&self.default_policy, [self.ceiling.as_ref(), of_namespace])
            }
        };
        // A pod's rules were not written for a container that was injected into it.
        let (mut policy, replaces_default) = request.merge(exempt.is_none());
        if !replaces_default {
            let name = policy.name.clone();
            policy.add(default.clone());
            policy.name = name.or(policy.name);
        }
        ceilings.into_iter().flatten().try_for_each(|ceiling| ceiling.impose(&mut policy))?;
        crate::ceiling::inherit_ipc(&mut policy);
        Ok(policy)
    }
}

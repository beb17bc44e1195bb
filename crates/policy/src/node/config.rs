//! The settings in `config.toml`, and the admission of a task under them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::constraints::NamespaceConstraints;
use crate::image::{Consent, ImagePolicy, UnacceptedPolicy};
use crate::{Bounds, BpfMode, Ceiling, Mode, Policy, Refusal, Request};

/// The node's `config.toml`, with the policies that it names already loaded.
#[derive(Debug, Clone)]
pub struct Config {
    /// The policy for a task whose annotations grant nothing.
    pub(super) default_policy: Policy,
    /// The ceiling for every task on the node.
    pub(super) ceiling: Option<Ceiling>,
    /// Additional ceilings, by Kubernetes namespace.
    pub(super) namespace_ceilings: BTreeMap<String, Ceiling>,
    /// The SandboxConstraints of the task's namespace.
    pub(super) constraints: NamespaceConstraints,
    /// The node's `image-policy` setting.
    pub(super) image_consent: Consent,
    /// The `image-policy` settings of Kubernetes namespaces.
    pub(super) namespace_image_consents: BTreeMap<String, Consent>,
    /// The images that are exempt from the ceilings, by digest, each with its policy's name and rules.
    pub(super) exemptions: BTreeMap<String, (String, Policy)>,
    /// Whether every task is registered with the BPF LSM.
    pub(super) always_bpf: bool,
    /// Whether tasks may ask for audit mode.
    pub(super) audit_mode: bool,
    /// Whether native entrypoints may run.
    pub(super) native: bool,
    /// Whether tasks may connect to a path-named unix socket that no rule covers.
    pub(super) any_unix_socket: bool,
    /// The most that a task may have of `wasm-stack` and of each HTTP limit.
    pub(super) bounds: Bounds,
    /// Whether tasks run without Landlock where the kernel lacks it.
    pub landlock_is_optional: bool,
    /// The directory of the compiled code cache.
    pub cache: PathBuf,
    /// The maximum size of the code cache, in bytes.
    pub cache_size: u64,
    /// The storage for the audit logs.
    pub logs: Storage,
    /// The storage for the changes that await review.
    pub reviews: Storage,
    /// The resources that compiling Wasm may use.
    pub compile: CompileBudget,
}

/// A directory on the node, and the size to which it may grow.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// The absolute path of the directory.
    pub dir: PathBuf,
    /// The maximum size, in bytes.
    pub max_size: u64,
}

/// The resource limits for compiling Wasm on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompileBudget {
    /// The CPU limit of each compiler process, in thousandths of a CPU.
    pub millicpus: u32,
    /// The memory limit of each compiler process, in bytes.
    pub memory: u64,
    /// The maximum number of compiler processes that run at once.
    pub concurrency: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            default_policy: Policy::default(),
            ceiling: None,
            namespace_ceilings: BTreeMap::new(),
            constraints: NamespaceConstraints::default(),
            image_consent: Consent::default(),
            namespace_image_consents: BTreeMap::new(),
            exemptions: BTreeMap::new(),
            always_bpf: false,
            native: true,
            any_unix_socket: false,
            bounds: Bounds::default(),
            landlock_is_optional: false,
            audit_mode: true,
            cache: "/var/cache/wasmlsm".into(),
            cache_size: 4 << 30,
            logs: Storage { dir: "/var/log/wasmlsm".into(), max_size: 1 << 30 },
            reviews: Storage { dir: "/var/lib/wasmlsm/reviews".into(), max_size: 10 << 30 },
            compile: CompileBudget { millicpus: 4000, memory: 2 << 30, concurrency: 2 },
        }
    }
}

impl Config {
    /// Returns the configuration for the tasks of one namespace, which has `constraints`.
    pub fn with_constraints(self, constraints: NamespaceConstraints) -> Self {
        Self { constraints, ..self }
    }

    /// Whether any image is exempt from the ceilings. Only then does [`Self::admit`] need the
    /// image's digest.
    pub fn has_exemptions(&self) -> bool {
        !self.exemptions.is_empty()
    }

    /// Whether the policy of the task's image counts as a part of `request`.
    pub fn accepts_image_policy(&self, request: &Request) -> bool {
        self.image_consent_for(request) == Consent::Accept
    }

    /// The task's setting overrides its namespace's, which overrides the node's. None of them
    /// overrides `forbid`.
    fn image_consent_for(&self, request: &Request) -> Consent {
        let of_namespace =
            request.namespace.as_ref().and_then(|name| self.namespace_image_consents.get(name));
        let of_constraints = self.constraints.image_consent.as_ref().map(|(consent, _)| consent);
        match (self.image_consent, of_namespace.max(of_constraints).copied()) {
            (Consent::Forbid, _) | (_, Some(Consent::Forbid)) => Consent::Forbid,
            (of_node, of_namespace) => request.image_consent.or(of_namespace).unwrap_or(of_node),
        }
    }

    /// Adds the image's policy to the rules of `request` if it is accepted, and otherwise takes it
    /// out of the request.
    fn decide_image_policy(&self, request: &mut Request) -> Result<ImagePolicy, Refusal> {
        match self.image_consent_for(request) {
            Consent::Accept => {
                request.accept_image_policy();
                Ok(ImagePolicy::Accepted)
            }
            Consent::Forbid if request.image_consent == Some(Consent::Accept) => {
                let cause = match &self.constraints.image_consent {
                    Some((Consent::Forbid, name)) => {
                        format!(
                            "SandboxConstraint {name} does not allow it (`imagePolicy: forbid`)"
                        )
                    }
                    _ => "this node does not allow it (`image-policy = \"forbid\"`)".into(),
                };
                Err(Refusal::new(format!(
                    "`image-policy=accept`: {cause}; remove it, and give the rules as annotations"
                )))
            }
            consent => Ok(request.image_policy.take().map_or(ImagePolicy::Absent, |policy| {
                let is_forbidden = consent == Consent::Forbid;
                ImagePolicy::Ignored(Box::new(UnacceptedPolicy { is_forbidden, ..policy }))
            })),
        }
    }

    /// Combines a task's `request` with the node's configuration, and returns the policy to
    /// enforce. `digest` is the digest of the task's image.
    pub fn admit(&self, mut request: Request, digest: Option<&str>) -> Result<Policy, Refusal> {
        let is_pause = request.is_pause;
        let mut policy = if is_pause {
            Policy::default()
        } else {
            let image_policy = self.decide_image_policy(&mut request)?;
            Policy { image_policy, ..self.apply_default_and_ceilings(request, digest)? }
        };
        policy.wasm_only = (!self.native || self.constraints.forbids_native) && !is_pause;
        policy.any_unix_socket = self.any_unix_socket;
        if self.always_bpf {
            if policy.bpf == BpfMode::Off {
                return Err(Refusal::new(
                    "`bpf=off`: this node registers every task with the BPF LSM; remove it".into(),
                ));
            }
            policy.bpf = BpfMode::Required;
        }
        self.bounds.apply_to(&mut policy.http, &mut policy.wasm_stack)?;
        crate::limits::check_count(&policy)?;
        if let (Mode::Audit, Some(name)) = (policy.mode, &self.constraints.audit_mode_forbidden_by)
        {
            return Err(Refusal::new(format!(
                "`mode=audit`: SandboxConstraint {name} does not allow it (`auditMode: false`); \
                 remove it, and learn the policy in another namespace"
            )));
        }
        match policy.mode {
            Mode::Enforce => Ok(policy),
            Mode::Audit if self.audit_mode => Ok(policy.into_audit_mode()),
            Mode::Audit => Err(Refusal::new(
                "`mode=audit`: this node does not allow it (`audit-mode = false`); remove it, and \
                 learn the policy on another node"
                    .into(),
            )),
        }
    }

    /// Adds the default policy to the request unless the request replaces it, and applies the
    /// ceilings.
    fn apply_default_and_ceilings(
        &self,
        request: Request,
        digest: Option<&str>,
    ) -> Result<Policy, Refusal> {
        let exempt = digest.and_then(|digest| self.exemptions.get(digest));
        // An exempt image's policy is both its default and its only ceiling.
        let exempt_ceiling = exempt.map(|(name, policy)| Ceiling::new(name, policy.clone()));
        let ceilings: Vec<_> = match &exempt_ceiling {
            Some(ceiling) => vec![ceiling],
            None => {
                let of_namespace =
                    request.namespace.as_ref().and_then(|name| self.namespace_ceilings.get(name));
                self.ceiling.iter().chain(of_namespace).chain(&self.constraints.ceilings).collect()
            }
        };
        let is_ephemeral = request.is_ephemeral;
        // An exempt image does not get the pod's allow rules, which were not written for a
        // container that was injected into the pod.
        let (mut policy, replaces_default) = request.merge(exempt.is_none());
        if !replaces_default {
            let mut default = match exempt {
                Some((_, policy)) => policy.clone(),
                None => (self.constraints.default_policy()?)
                    .unwrap_or_else(|| self.default_policy.clone()),
            };
            if is_ephemeral {
                default.make_paths_optional();
            }
            let name = policy.name.clone();
            policy.has_default_rules = default.grants_anything();
            policy.add(default);
            policy.name = name.or(policy.name);
        }
        ceilings.into_iter().try_for_each(|ceiling| ceiling.apply_to(&mut policy))?;
        crate::ceiling::inherit_ipc(&mut policy);
        Ok(policy)
    }
}

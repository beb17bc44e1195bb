//! Parses a task's `wasmlsm.io/` annotations into the policy that the task requests.

use std::collections::BTreeMap;
use std::path::Path;

use crate::diagnostic::{Source, suggest};
use crate::document::{self, Format};
use crate::ephemeral::{self, DEBUGGER};
use crate::image::{Consent, UnacceptedPolicy};
use crate::library::{self, BuiltIn, Library};
use crate::origins::{self, Entry, Origins};
use crate::rule::{ParseError, Rule, RulePath, SpannedText, parse_list};
use crate::{
    BpfMode, Diagnostic, Diagnostics, LogMode, Mode, Policy, limits, misleading_allows, resources,
};

/// The prefix of every wasmlsm annotation.
pub const PREFIX: &str = "wasmlsm.io/";
/// The annotation in which containerd's CRI plugin gives the name of a pod's container.
pub const CONTAINER_NAME: &str = "io.kubernetes.cri.container-name";
/// The annotation in which containerd's CRI plugin gives the pod's Kubernetes namespace.
pub const POD_NAMESPACE: &str = "io.kubernetes.cri.sandbox-namespace";
/// The annotation in which containerd's CRI plugin gives the pod's UID.
pub const POD_UID: &str = "io.kubernetes.cri.sandbox-uid";
/// The annotation and value with which containerd's CRI plugin marks a pod's pause container.
const PAUSE_ANNOTATION: (&str, &str) = ("io.kubernetes.cri.container-type", "sandbox");

/// The annotation keys without their prefix, in the order in which their rules are added.
pub const KEYS: [&str; 24] = [
    "policy",
    "policy-inline",
    "fs-allow",
    "fs-deny",
    "net-allow",
    "net-deny",
    "dev-allow",
    "dev-deny",
    "ipc-allow",
    "ipc-deny",
    "image-policy",
    "mode",
    "bpf",
    "log",
    "ca-file",
    "fs-review",
    "http-reuse",
    "http-listen",
    "http-timeout",
    "http-concurrency",
    "http-memory",
    "http-connections",
    "http-health",
    "wasm-stack",
];

const MODES: [(&str, Mode); 2] = [("enforce", Mode::Enforce), ("audit", Mode::Audit)];

const BPF_MODES: [(&str, BpfMode); 3] =
    [("auto", BpfMode::Auto), ("required", BpfMode::Required), ("off", BpfMode::Off)];
const LOG_MODES: [(&str, LogMode); 2] = [("stderr", LogMode::Stderr), ("node", LogMode::Node)];

/// The policy that a task's annotations request, before the node's default policy and ceilings are
/// applied.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// The rules for this container alone, and all settings.
    container_policy: Policy,
    /// The rules for every container of the pod.
    pod_policy: Policy,
    /// Whether the container has a `policy`, `policy-inline` or allow annotation to itself. If so,
    /// it does not get the pod's allow rules.
    has_container_grants: bool,
    /// Whether the container's annotations include `policy=none`.
    container_names_none: bool,
    /// Whether the pod's annotations include `policy=none`.
    pod_names_none: bool,
    /// The `image-policy` annotation.
    pub(crate) image_consent: Option<Consent>,
    /// The policy that the task's image carries.
    pub(crate) image_policy: Option<UnacceptedPolicy>,
    pub(crate) is_pause: bool,
    pub(crate) is_ephemeral: bool,
    pub(crate) namespace: Option<String>,
    /// In a pod, the rules of each annotation, and whether that annotation is for the whole pod.
    sources: Vec<(origins::Source, bool)>,
    /// The annotations that are settings.
    settings: Vec<Entry>,
}

/// A parsed annotation key. The derived order puts the pod's keys before those of a container.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The container that a key of the form `KEY.CONTAINER` applies to.
    container: Option<String>,
    /// The index of the key in [`KEYS`].
    position: usize,
}

impl Request {
    /// Parses `annotations`, and ignores those of other programs.
    ///
    /// `cwd` is the directory that relative paths start from, if it is already known.
    pub fn parse<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
        library: &dyn Library,
    ) -> Result<Self, Diagnostics> {
        Self::parse_in_pod(annotations, cwd, library, &[])
    }

    /// Like [`Self::parse`], for a caller that knows the names of the pod's ephemeral containers.
    pub fn parse_in_pod<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
        library: &dyn Library,
        ephemeral_containers: &[String],
    ) -> Result<Self, Diagnostics> {
        let annotations: BTreeMap<_, _> = annotations.into_iter().collect();
        if annotations.get(PAUSE_ANNOTATION.0) == Some(&PAUSE_ANNOTATION.1) {
            return Ok(Self { is_pause: true, ..Self::default() });
        }
        let container = annotations.get(CONTAINER_NAME).copied();
        let (mut errors, mut known) = (Vec::new(), Vec::new());
        for (&text, &value) in &annotations {
            match Key::parse(text, container.is_some()) {
                Ok(key) => known.extend(key.map(|key| (key, text, value))),
                Err(error) => errors.push(error.within(&Source::new("annotation", text))),
            }
        }
        known.sort();
        let is_ephemeral = container.is_some_and(|name| {
            ephemeral::is_generated_name(name)
                || ephemeral_containers.iter().any(|known| known == name)
        });
        // A container's own settings come last, to overwrite those for every ephemeral container.
        known.sort_by_key(|(key, ..)| key.container.as_deref() == container);

        let namespace = annotations.get(POD_NAMESPACE).map(|name| (*name).into());
        let mut request = Self { namespace, is_ephemeral, ..Self::default() };
        request.container_policy.annotated = !known.is_empty();
        request.container_policy.in_pod = container.is_some();
        for (key, text, value) in known {
            let applies = |name| Some(name) == container || (is_ephemeral && name == DEBUGGER);
            if !key.container.as_deref().is_none_or(applies) {
                continue;
            }
            let name = KEYS[key.position];
            let is_rule =
                name.starts_with("policy") || name.ends_with("allow") || name.ends_with("deny");
            if !is_rule {
                request.settings.push(Entry::new(
                    name,
                    value.trim(),
                    &format!("annotation {text}"),
                ));
            }
            if name == "image-policy" {
                match SpannedText::new(value).keyword("value", &Consent::FOR_TASK) {
                    Ok(consent) => request.image_consent = Some(consent),
                    Err(error) => errors.push(error.within(&Source::new(text, value))),
                }
                continue;
            }
            let is_pod_wide = container.is_some() && key.container.is_none();
            request.has_container_grants |=
                !is_pod_wide && (name.starts_with("policy") || name.ends_with("allow"));
            let names_none = if is_pod_wide {
                &mut request.pod_names_none
            } else {
                &mut request.container_names_none
            };
            *names_none |= name == "policy" && value.trim().eq_ignore_ascii_case("none");
            if is_rule {
                let mut policy = Policy::default();
                errors.extend(policy.apply(name, text, value, cwd, library));
                let origin = || match name {
                    "policy" => origins::of_named_policy(library, value.trim()),
                    _ => format!("annotation {text}"),
                };
                request.add_rules(policy, is_pod_wide, origin);
            } else {
                // All settings go into the container's policy. The pod's keys are sorted first, so
                // the container's settings overwrite them.
                errors.extend(request.container_policy.apply(name, text, value, cwd, library));
            }
        }
        if is_ephemeral && let Err(more) = request.adapt_to_ephemeral(library) {
            errors.extend(more.0);
        }
        Diagnostics::into_result(errors, request)
    }

    fn add_rules(&mut self, policy: Policy, is_pod_wide: bool, origin: impl FnOnce() -> String) {
        if self.container_policy.in_pod {
            let source = origins::Source { origin: origin(), policy: policy.clone() };
            self.sources.push((source, is_pod_wide));
        }
        let merged = if is_pod_wide { &mut self.pod_policy } else { &mut self.container_policy };
        merged.add(policy);
    }

    /// The annotations as sources, without the rules that [`Self::merge`] leaves out.
    pub(crate) fn origins(&self, takes_pod_allows: bool) -> Origins {
        let requested = self.sources.iter().cloned().map(|(mut source, is_pod_wide)| {
            if is_pod_wide && (self.has_container_grants || !takes_pod_allows) {
                source.policy = source.policy.restrictions();
            }
            source
        });
        Origins {
            requested: requested.collect(),
            settings: self.settings.clone(),
            ..Origins::default()
        }
    }

    /// Gives an ephemeral container that has no grants of its own the policy [`DEBUGGER`], if there
    /// is one, and lets the container lack the paths of the pod's rules.
    fn adapt_to_ephemeral(&mut self, library: &dyn Library) -> Result<(), Diagnostics> {
        if !self.has_container_grants
            && let Some(policy) = library.find(DEBUGGER)?
        {
            self.add_rules(policy, false, || origins::of_named_policy(library, DEBUGGER));
            self.has_container_grants = true;
        }
        self.pod_policy.make_paths_optional();
        self.container_policy.has_inherited_grants = !self.has_container_grants;
        Ok(())
    }

    /// Adds the policy that the task's image carries, whose relative paths start from `cwd`. It takes
    /// effect only if [`accepts_image_policy`](crate::node::Config::accepts_image_policy) is true.
    pub fn with_image_policy(self, policy: Policy, cwd: &Path) -> Self {
        let image_policy = Some(UnacceptedPolicy { policy, cwd: cwd.into(), is_forbidden: false });
        Self { image_policy, ..self }
    }

    /// Adds the rules of the image's policy to those of the container. A name that an annotation
    /// gives the task takes precedence over the image's.
    pub(crate) fn accept_image_policy(&mut self) {
        if let Some(UnacceptedPolicy { mut policy, .. }) = self.image_policy.take() {
            let is_named = self.container_policy.name.is_some()
                || (self.pod_policy.name.is_some() && !self.has_container_grants);
            policy.name.take_if(|_| is_named);
            self.container_policy.add(policy);
            self.container_policy.has_inherited_grants = false;
        }
    }

    /// Whether the task is an ephemeral container of a pod.
    pub fn is_ephemeral(&self) -> bool {
        self.is_ephemeral
    }

    /// Whether the annotations say that this is a pod's pause container.
    pub fn is_pause(&self) -> bool {
        self.is_pause
    }

    /// Finds the keys of the form `KEY.CONTAINER` among `keys`, and returns each container name
    /// with its key.
    pub fn containers_named<'a>(keys: impl IntoIterator<Item = &'a str>) -> Vec<(String, &'a str)> {
        keys.into_iter()
            .filter_map(|text| Some((Key::parse(text, true).ok()??.container?, text)))
            .collect()
    }

    /// Merges the pod's rules with the container's. Also returns whether the result replaces the
    /// node's default policy.
    pub(crate) fn merge(self, takes_pod_allows: bool) -> (Policy, bool) {
        let Self { container_policy, mut pod_policy, mut pod_names_none, .. } = self;
        if self.has_container_grants || !takes_pod_allows {
            pod_policy = pod_policy.restrictions();
            pod_names_none = false;
        }
        let mut policy = container_policy.settings();
        policy.add(pod_policy);
        policy.add(container_policy);
        let replaces_default =
            policy.grants_anything() || self.container_names_none || pod_names_none;
        (policy, replaces_default)
    }
}

impl Policy {
    /// The policy that `annotations` request on a node that has no configuration.
    pub fn from_annotations<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
    ) -> Result<Self, Diagnostics> {
        Ok(Request::parse(annotations, cwd, &BuiltIn)?.merge(true).0)
    }

    /// Sets `wasm-stack` or one of the [`http`](Self::http) settings. `name` is the annotation's
    /// key without its prefix, and an error refers to the input as `source`.
    pub fn set_limit(&mut self, name: &str, source: &str, value: &str) -> Result<(), Diagnostics> {
        let text = SpannedText::new(value);
        let result = match name {
            "wasm-stack" => resources::STACK.parse(text).map(|size| self.wasm_stack = Some(size)),
            _ => self.http.set(name, text),
        };
        result.map_err(|error| Diagnostics(vec![error.within(&Source::new(source, value))]))
    }

    /// Applies one annotation, and returns its errors. `name` is its entry in [`KEYS`], and `key`
    /// is the key as it was written.
    fn apply(
        &mut self,
        name: &str,
        key: &str,
        value: &str,
        cwd: Option<&Path>,
        library: &dyn Library,
    ) -> Vec<Diagnostic> {
        if let Err(errors) = limits::check_size(key, value.len()) {
            return errors.0;
        }
        let (text, source) = (SpannedText::new(value), Source::new(key, value));
        let mut errors = Vec::new();
        match name {
            "policy" | "policy-inline" => {
                let found = match name {
                    "policy" => library::look_up(library, value, &source, None),
                    _ => document::parse(key, value, Format::Yaml, cwd),
                };
                return found
                    .map(|found| self.add(found))
                    .err()
                    .map(|errors| errors.0)
                    .unwrap_or_default();
            }
            "fs-allow" => {
                let rules = parse_list(value).into_iter();
                let rules: Vec<_> = rules
                    .filter_map(|rule| rule.map_err(|error| errors.push(error)).ok())
                    .collect();
                errors.extend(misleading_allows::check(&rules, cwd));
                self.allow.fs.extend(rules.into_iter().map(|(rule, _)| rule));
            }
            "fs-deny" => errors = add_rules(&mut self.deny.fs, value),
            "net-allow" => errors = add_rules(&mut self.allow.net, value),
            "net-deny" => errors = add_rules(&mut self.deny.net, value),
            "dev-allow" => errors = add_rules(&mut self.allow.dev, value),
            "dev-deny" => errors = add_rules(&mut self.deny.dev, value),
            "ipc-allow" => errors = add_rules(&mut self.allow.ipc, value),
            "ipc-deny" => errors = add_rules(&mut self.deny.ipc, value),
            "bpf" => {
                errors.extend(text.keyword("value", &BPF_MODES).map(|mode| self.bpf = mode).err())
            }
            "log" => {
                errors.extend(text.keyword("value", &LOG_MODES).map(|mode| self.log = mode).err())
            }
            "mode" => {
                errors.extend(text.keyword("value", &MODES).map(|mode| self.mode = mode).err())
            }
            "fs-review" => errors = add_reviewed(&mut self.reviewed, value),
            "http-reuse" => match text.number() {
                Some(count) => self.http_reuse = Some(count),
                None => errors.push(text.error(
                    "this is not a number of requests",
                    "write how many an instance serves, such as `100`",
                )),
            },
            "ca-file" => {
                self.ca_file = Some(value.trim().to_owned()).filter(|path| !path.is_empty())
            }
            _ => {
                return self
                    .set_limit(name, key, value)
                    .err()
                    .map_or(Vec::new(), |errors| errors.0);
            }
        }
        errors.into_iter().map(|error| error.within(&source)).collect()
    }
}

impl Key {
    /// Parses an annotation key. Returns `None` if the key belongs to another program.
    fn parse(key: &str, in_pod: bool) -> Result<Option<Self>, ParseError> {
        let lower = key.trim().to_ascii_lowercase();
        let Some(rest) = lower.strip_prefix(PREFIX) else {
            return Ok(None);
        };
        let (name, container) = rest
            .split_once('.')
            .map_or((rest, None), |(name, container)| (name, Some(container.into())));
        let text = SpannedText::new(key);
        match KEYS.iter().position(|known| *known == name) {
            Some(position) if in_pod || container.is_none() => {
                Ok(Some(Self { container, position }))
            }
            Some(_) => Err(text.error(
                format!("`{key}` is for one container of a pod, and this task is in no pod"),
                format!("use `{PREFIX}{name}`"),
            )),

            None => Err(text.error(format!("unknown key `{key}`"), suggest(name, KEYS))),
        }
    }
}

fn add_rules<R: Rule>(rules: &mut Vec<R>, value: &str) -> Vec<ParseError> {
    let parsed = parse_list(value).into_iter();
    parsed.filter_map(|rule| rule.map(|(rule, _)| rules.push(rule)).err()).collect()
}

/// Adds the mount points of an `fs-review` annotation.
///
/// A container's list extends the pod's list instead of replacing it, because a mount that was
/// dropped from the list would be written to directly.
fn add_reviewed(mounts: &mut Vec<String>, value: &str) -> Vec<ParseError> {
    let mut errors = Vec::new();
    for item in SpannedText::new(value).rules() {
        match RulePath::parse(item) {
            Ok(RulePath::Literal(path)) if path.starts_with('/') => mounts.push(path),
            Ok(_) => errors.push(item.error(
                "this is not the mount point of a volume",
                "write its absolute path, with no flags and no pattern, such as `/data`",
            )),
            Err(error) => errors.push(error),
        }
    }
    errors
}

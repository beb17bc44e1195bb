//! From a task's annotations to what it asks for.

use std::collections::BTreeMap;
use std::path::Path;

use crate::diagnostic::{Source, suggest};
use crate::document::{self, Format};
use crate::library::{self, BuiltIn, Library};
use crate::rule::{Fault, Rule, RulePath, Text, parse_list};
use crate::{BpfMode, Diagnostic, Diagnostics, LogMode, Mode, Policy, limits, narrowing};

/// What every annotation of ours starts with.
pub const PREFIX: &str = "wasmlsm.io/";
/// What containerd's CRI calls a container of a pod.
pub const CONTAINER_NAME: &str = "io.kubernetes.cri.container-name";
/// What it calls the pod's Kubernetes namespace.
pub const POD_NAMESPACE: &str = "io.kubernetes.cri.sandbox-namespace";
const PAUSE: (&str, &str) = ("io.kubernetes.cri.container-type", "sandbox");

/// In the order that their rules are added.
const KEYS: [&str; 16] = [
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
    "mode",
    "bpf",
    "log",
    "ca-file",
    "fs-review",
    "http-reuse",
];

const MODES: [(&str, Mode); 2] = [("enforce", Mode::Enforce), ("audit", Mode::Audit)];

const BPF_MODES: [(&str, BpfMode); 3] =
    [("auto", BpfMode::Auto), ("required", BpfMode::Required), ("off", BpfMode::Off)];
const LOG_MODES: [(&str, LogMode); 2] = [("stderr", LogMode::Stderr), ("node", LogMode::Node)];

/// What a task's annotations ask for, before the node has had its say.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// The rules for this container alone, and every setting.
    own: Policy,
    /// The rules for its whole pod.
    shared: Policy,
    has_own_grants: bool,
    /// Whether `policy=none` is among its own keys, and among the pod's.
    names_none: [bool; 2],
    pub(crate) is_pause: bool,
    pub(crate) namespace: Option<String>,
}

/// One of our keys.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    container: Option<String>,
    /// In [`KEYS`].
    position: usize,
}

impl Request {
    /// Reads `annotations`; those of other programs are passed over.
    ///
    /// `cwd` is where relative paths start, if that is known yet.
    pub fn parse<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
        library: &dyn Library,
    ) -> Result<Self, Diagnostics> {
        let annotations: BTreeMap<_, _> = annotations.into_iter().collect();
        if annotations.get(PAUSE.0) == Some(&PAUSE.1) {
            return Ok(Self { is_pause: true, ..Self::default() });
        }
        let container = annotations.get(CONTAINER_NAME).copied();
        let (mut errors, mut known) = (Vec::new(), Vec::new());
        for (&text, &value) in &annotations {
            match Key::parse(text, container.is_some()) {
                Ok(key) => known.extend(key.map(|key| (key, text, value))),
                Err(fault) => errors.push(fault.within(&Source::new("annotation", text))),
            }
        }
        known.sort();

        let namespace = annotations.get(POD_NAMESPACE).map(|name| (*name).into());
        let mut request = Self { namespace, ..Self::default() };
        request.own.annotated = !known.is_empty();
        for (key, text, value) in known {
            if key.container.is_some() && key.container.as_deref() != container {
                continue;
            }
            let name = KEYS[key.position];
            let is_shared = container.is_some() && key.container.is_none();
            request.has_own_grants |=
                !is_shared && (name.starts_with("policy") || name.ends_with("allow"));
            request.names_none[usize::from(is_shared)] |=
                name == "policy" && value.trim().eq_ignore_ascii_case("none");
            // The pod's settings come first, and the container's replace them.
            let is_rule =
                name.starts_with("policy") || name.ends_with("allow") || name.ends_with("deny");
            let policy = if is_shared && is_rule { &mut request.shared } else { &mut request.own };
            errors.extend(policy.apply(name, text, value, cwd, library));
        }
        Diagnostics::or(errors, request)
    }

    /// Whether the annotations say that this is a pod's pause container.
    pub fn is_pause(&self) -> bool {
        self.is_pause
    }

    /// The containers for which `keys` have a `KEY.CONTAINER`, each with that key.
    pub fn containers_named<'a>(keys: impl IntoIterator<Item = &'a str>) -> Vec<(String, &'a str)> {
        keys.into_iter()
            .filter_map(|text| Some((Key::parse(text, true).ok()??.container?, text)))
            .collect()
    }

    /// The rules added up, and whether they replace the node's default policy.
    pub(crate) fn merge(self, takes_pod_allows: bool) -> (Policy, bool) {
        let Self { own, mut shared, has_own_grants, mut names_none, .. } = self;
        if has_own_grants || !takes_pod_allows {
            shared = shared.restrictions();
            names_none[1] = false;
        }
        let mut policy = own.settings();
        policy.add(shared);
        policy.add(own);
        let replaces_default = policy.grants_anything() || names_none.contains(&true);
        (policy, replaces_default)
    }
}

impl Policy {
    /// The policy that `annotations` ask for, on a node with no configuration.
    pub fn from_annotations<'a>(
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        cwd: Option<&Path>,
    ) -> Result<Self, Diagnostics> {
        Ok(Request::parse(annotations, cwd, &BuiltIn)?.merge(true).0)
    }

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
        let (text, source) = (Text::new(value), Source::new(key, value));
        let mut faults = Vec::new();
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
                let rules: Vec<_> =
                    rules.filter_map(|r| r.map_err(|f| faults.push(f)).ok()).collect();
                faults.extend(narrowing::check(&rules, cwd));
                self.allow.fs.extend(rules.into_iter().map(|(rule, _)| rule));
            }
            "fs-deny" => faults = add_rules(&mut self.deny.fs, value),
            "net-allow" => faults = add_rules(&mut self.allow.net, value),
            "net-deny" => faults = add_rules(&mut self.deny.net, value),
            "dev-allow" => faults = add_rules(&mut self.allow.dev, value),
            "dev-deny" => faults = add_rules(&mut self.deny.dev, value),
            "ipc-allow" => faults = add_rules(&mut self.allow.ipc, value),
            "ipc-deny" => faults = add_rules(&mut self.deny.ipc, value),
            "bpf" => faults.extend(text.keyword("value", &BPF_MODES).map(|m| self.bpf = m).err()),
            "log" => faults.extend(text.keyword("value", &LOG_MODES).map(|m| self.log = m).err()),
            "mode" => faults.extend(text.keyword("value", &MODES).map(|m| self.mode = m).err()),
            "fs-review" => faults = add_reviewed(&mut self.reviewed, value),
            "http-reuse" => match text.number() {
                Some(count) => self.http_reuse = Some(count),
                None => faults.push(text.fault(
                    "this is not a number of requests",
                    "write how many an instance serves, such as `100`",
                )),
            },
            "ca-file" => {
                self.ca_file = Some(value.trim().to_owned()).filter(|path| !path.is_empty())
            }
            _ => unreachable!("`{name}` is in KEYS and has no arm"),
        }
        faults.into_iter().map(|fault| fault.within(&source)).collect()
    }
}

impl Key {
    /// `None` if it is another program's.
    fn parse(key: &str, in_pod: bool) -> Result<Option<Self>, Fault> {
        let lower = key.trim().to_ascii_lowercase();
        let Some(rest) = lower.strip_prefix(PREFIX) else {
            return Ok(None);
        };
        let (name, container) =
            rest.split_once('.').map_or((rest, None), |(name, own)| (name, Some(own.into())));
        let text = Text::new(key);
        match KEYS.iter().position(|known| *known == name) {
            Some(position) if in_pod || container.is_none() => {
                Ok(Some(Self { container, position }))
            }
            Some(_) => Err(text.fault(
                format!("`{key}` is for one container of a pod, and this task is in no pod"),
                format!("use `{PREFIX}{name}`"),
            )),

            None => Err(text.fault(format!("unknown key `{key}`"), suggest(name, KEYS))),
        }
    }
}

fn add_rules<R: Rule>(rules: &mut Vec<R>, value: &str) -> Vec<Fault> {
    let parsed = parse_list(value).into_iter();
    parsed.filter_map(|rule| rule.map(|(rule, _)| rules.push(rule)).err()).collect()
}

/// A pod's mounts and a container's add up, since leaving one out would write to the original.
fn add_reviewed(mounts: &mut Vec<String>, value: &str) -> Vec<Fault> {
    let mut faults = Vec::new();
    for item in Text::new(value).rules() {
        match RulePath::parse(item) {
            Ok(RulePath::Literal(path)) if path.starts_with('/') => mounts.push(path),
            Ok(_) => faults.push(item.fault(
                "this is not where a volume is mounted",
                "write its absolute path, with no flags and no pattern, such as `/data`",
            )),
            Err(fault) => faults.push(fault),
        }
    }
    faults
}

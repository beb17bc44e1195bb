//! Reads the policy that a command is given, as a document or as annotations, together with the
//! node configuration that applies to it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use wasmlsm_confine::cluster::StateDirectory;
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_policy::cluster::state;
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::{PREFIX, Policy, printable};

use super::cluster_resources::{ClusterResources, parse_manifest};
use super::node_settings::NodeSettings;

/// The most bytes that are read from a file. It is far more than any valid policy, and stops the
/// read of an endless file such as `/dev/zero`.
const MAX_FILE_SIZE: u64 = 16 << 20;

/// The arguments that name a policy and the node configuration to check it against.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").required(true))]
pub struct PolicyInput {
    /// A policy document in YAML, JSON or TOML (`check` also accepts a Kubernetes manifest, a
    /// Compose file, a Wasm module or component, or an image archive), or `-` for stdin
    #[arg(group = "rules")]
    file: Option<PathBuf>,
    /// An annotation, as you would pass it to a container client. The `wasmlsm.io/` prefix is
    /// optional
    #[arg(long, short, value_name = "KEY=VALUE", num_args = 1.., group = "rules")]
    annotation: Vec<String>,
    /// Read the node configuration from this file instead of /etc/wasmlsm/config.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Read the node's named policies from this directory instead of /etc/wasmlsm/policies
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
    /// Apply the constraints and the named policies of this Kubernetes namespace. They are read from
    /// --resources, or else from the files that the agent keeps on this node
    #[arg(long, short, value_name = "NAME", value_parser = parse_namespace)]
    namespace: Option<String>,
    /// A manifest with the cluster's namespaces, policies and constraints, such as the output of
    /// `kubectl get namespaces,wasmlsm -A -o yaml`, or `-` for stdin. May be repeated
    #[arg(long, value_name = "FILE")]
    resources: Vec<PathBuf>,
}

fn parse_namespace(name: &str) -> Result<String, &'static str> {
    let help = "a namespace has up to 63 lower-case letters, digits and `-`";
    state::is_valid_name(name).then(|| name.into()).ok_or(help)
}

impl PolicyInput {
    pub fn load_node(&self) -> Result<NodeSettings> {
        let policies = self.policies.clone().map(PolicyDirectory).unwrap_or_default();
        let config = node::load(self.config.as_deref(), &policies)?;
        let state = StateDirectory::default();
        let reads_state = self.has_namespace() && self.resources.is_empty() && state.exists();
        let mut node = NodeSettings {
            config,
            policies,
            cluster: if reads_state {
                ClusterResources::of_node(state)?
            } else {
                Default::default()
            },
            knows_cluster: reads_state || !self.resources.is_empty(),
            namespace: self.namespace.clone(),
        };
        let namespace = node.default_namespace().to_owned();
        for path in &self.resources {
            let name = path.to_string_lossy();
            let objects = parse_manifest(&name, &read(path)?)?;
            ensure!(
                objects.iter().any(|object| object["kind"].is_string()),
                "{name} has no Kubernetes object; give --resources a manifest"
            );
            objects.iter().for_each(|object| node.cluster.add(object, &namespace));
        }
        Ok(node)
    }

    pub fn has_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// Returns the file argument, or `None` if annotations were given.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Returns the path and the text of the file argument, or `None` if annotations were given.
    pub fn document(&self) -> Result<Option<(&Path, String)>> {
        self.file.as_deref().map(|path| Ok((path, read(path)?))).transpose()
    }

    /// Returns the policy. Annotations are combined with the node configuration as they would be
    /// for a task. So is a document if a namespace is given, and otherwise it is used as written.
    pub fn policy(&self) -> Result<Policy> {
        self.policy_from(self.document()?)
    }

    /// Like [`Self::policy`], for a caller that has already called [`Self::document`]. Stdin can be
    /// read only once.
    pub fn policy_from(&self, document: Option<(&Path, String)>) -> Result<Policy> {
        if let Some((path, text)) = document {
            let policy = document::parse(&path.to_string_lossy(), &text, Format::of(path), None)?;
            let Some(namespace) = &self.namespace else { return Ok(policy) };
            let node = self.load_node()?;
            node.check_namespace()?;
            return node.admit_document(&policy, namespace);
        }
        let mut pairs: Vec<(String, &str)> = Vec::new();
        for annotation in &self.annotation {
            let Some((key, value)) = annotation.split_once('=') else {
                bail!("`{}` has no value; write KEY=VALUE", printable(annotation));
            };
            let key = if key.contains('/') { key.into() } else { format!("{PREFIX}{key}") };
            ensure!(
                key.to_ascii_lowercase().starts_with(PREFIX),
                "`{}` is not an annotation of wasmlsm, whose keys start with `{PREFIX}`",
                printable(&key)
            );
            ensure!(
                pairs.iter().all(|(earlier, _)| *earlier != key),
                "`{key}` is given twice, and clients keep only the last; join the rules with `;`"
            );
            pairs.push((key, value));
        }
        let (node, namespace) = (self.load_node()?, self.namespace.as_deref());
        node.check_namespace()?;
        let annotations = pairs.iter().map(|(key, value)| (&**key, *value));
        node.admit(node.request(annotations, namespace, None, &[])?, namespace, None)
    }
}

/// Parses the policy document at `path`. Also returns its text, so that callers can keep its
/// comments.
pub fn read_document(path: &Path) -> Result<(Policy, String)> {
    let text = read(path)?;
    Ok((document::parse(&path.to_string_lossy(), &text, Format::of(path), None)?, text))
}

/// Reads the file at `path`, or stdin for `-`, and decodes it to text.
pub fn read(path: &Path) -> Result<String> {
    let error_context = || format!("cannot read {}", path.display());
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path).with_context(error_context)?)
    };
    let mut bytes = Vec::new();
    let length = source.take(MAX_FILE_SIZE).read_to_end(&mut bytes).with_context(error_context)?;
    ensure!(
        (length as u64) < MAX_FILE_SIZE,
        "{} is too large to be a policy, which may have {} MiB",
        path.display(),
        wasmlsm_policy::limits::MAX_BYTES >> 20
    );
    Ok(document::decode(&path.to_string_lossy(), &bytes)?)
}

//! Reads the policy that a command is given, as a document or as annotations, together with the
//! node configuration that applies to it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{PREFIX, Policy, Request, printable};

/// The most bytes that are read from a file. It is far more than any valid policy, and stops the
/// read of an endless file such as `/dev/zero`.
const MAX_FILE_SIZE: u64 = 16 << 20;

/// The arguments that name a policy and the node configuration to check it against.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").required(true))]
pub struct PolicyInput {
    /// A policy document in YAML, JSON or TOML (`check` also accepts a Kubernetes manifest, a
    /// Wasm module or component, or an image archive), or `-` for stdin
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
}

/// The configuration and the named policies that the operator has set up on a node.
pub struct NodeSettings {
    pub config: Config,
    pub policies: PolicyDirectory,
}

impl PolicyInput {
    pub fn load_node(&self) -> Result<NodeSettings> {
        let policies = self.policies.clone().map(PolicyDirectory).unwrap_or_default();
        Ok(NodeSettings { config: node::load(self.config.as_deref(), &policies)?, policies })
    }

    /// Returns the file argument, or `None` if annotations were given.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Returns the path and the text of the file argument, or `None` if annotations were given.
    pub fn document(&self) -> Result<Option<(&Path, String)>> {
        self.file.as_deref().map(|path| Ok((path, read(path)?))).transpose()
    }

    /// Returns the policy. A document is used as written, while annotations are combined with the
    /// node configuration as they would be for a task.
    pub fn policy(&self) -> Result<Policy> {
        self.policy_from(self.document()?)
    }

    /// Like [`Self::policy`], for a caller that has already called [`Self::document`]. Stdin can be
    /// read only once.
    pub fn policy_from(&self, document: Option<(&Path, String)>) -> Result<Policy> {
        if let Some((path, text)) = document {
            return Ok(document::parse(&path.to_string_lossy(), &text, Format::of(path), None)?);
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
        let NodeSettings { config, policies } = self.load_node()?;
        let request =
            Request::parse(pairs.iter().map(|(key, value)| (&**key, *value)), None, &policies)?;
        Ok(config.admit(request, None)?)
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

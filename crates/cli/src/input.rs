//! What a command is about: a document, a manifest or annotations, on some node.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Diagnostics, PREFIX, Policy, Request, printable};

use crate::install::HANDLER;
use crate::{manifest, table};

/// Far more than any policy, and far less than `/dev/zero`.
const LARGEST_FILE: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("rules").required(true))]
pub struct Input {
    /// A policy document in YAML, JSON or TOML or, for `check`, a Kubernetes manifest; `-` for stdin
    #[arg(group = "rules")]
    file: Option<PathBuf>,
    /// An annotation, as a client takes it. The `wasmlsm.io/` may be left out
    #[arg(long, short, value_name = "KEY=VALUE", num_args = 1.., group = "rules")]
    annotation: Vec<String>,
    /// The node's configuration, in place of /etc/wasmlsm/config.toml
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The node's named policies, in place of /etc/wasmlsm/policies
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    input: Input,
    /// The RuntimeClass that a manifest's pods must have
    #[arg(long, value_name = "NAME", default_value = HANDLER)]
    runtime_class: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// What the operator of a node has said.
pub struct Node {
    pub config: Config,
    pub policies: PolicyFolder,
}

impl Check {
    pub fn run(&self) -> Result<bool> {
        self.check().or_else(|error| {
            let Some(Diagnostics(errors)) = error.downcast_ref().filter(|_| self.json) else {
                return Err(error);
            };
            table::json(&json!({ "ok": false, "errors": errors }));
            Ok(false)
        })
    }

    fn check(&self) -> Result<bool> {
        let document = self.input.document()?;
        if let Some((path, text)) = document.as_ref().filter(|(_, text)| manifest::is_one(text)) {
            return manifest::check(
                &path.to_string_lossy(),
                text,
                &self.input.node()?,
                &self.runtime_class,
                self.json,
            );
        }
        let policy = self.input.policy_of(document)?;
        let policy = policy.stated();
        if self.json {
            table::json(
                &json!({ "ok": true, "errors": [], "allow": policy.allow.len(), "deny": policy.deny.len(), "rules": policy.rule_count() }),
            );
            return Ok(true);
        }
        let others = match policy.rule_count() - policy.allow.len() - policy.deny.len() {
            0 => String::new(),
            count => format!(", and {}", table::counted(count, "other")),
        };
        outln!("ok: {} allow and {} deny rules{others}", policy.allow.len(), policy.deny.len());
        if !policy.ceilings.is_empty() && !policy.allow.fs.is_empty() {
            outln!("Whether the file rules are within the ceiling shows only at Create.");
        }
        Ok(true)
    }
}

impl Input {
    pub fn node(&self) -> Result<Node> {
        let policies = self.policies.clone().map(PolicyFolder).unwrap_or_default();
        Ok(Node { config: node::load(self.config.as_deref(), &policies)?, policies })
    }

    fn document(&self) -> Result<Option<(&Path, String)>> {
        self.file.as_deref().map(|path| Ok((path, read(path)?))).transpose()
    }

    /// A document as it stands, or what annotations come to on the node.
    pub fn policy(&self) -> Result<Policy> {
        self.policy_of(self.document()?)
    }

    fn policy_of(&self, document: Option<(&Path, String)>) -> Result<Policy> {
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
        let Node { config, policies } = self.node()?;
        let request =
            Request::parse(pairs.iter().map(|(key, value)| (&**key, *value)), None, &policies)?;
        Ok(config.admit(request, None)?)
    }
}

/// The document at `path`, and its text.
pub fn read_document(path: &Path) -> Result<(Policy, String)> {
    let text = read(path)?;
    Ok((document::parse(&path.to_string_lossy(), &text, Format::of(path), None)?, text))
}

pub fn read(path: &Path) -> Result<String> {
    let failed = || format!("cannot read {}", path.display());
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path).with_context(failed)?)
    };
    let mut bytes = Vec::new();
    let length = source.take(LARGEST_FILE).read_to_end(&mut bytes).with_context(failed)?;
    ensure!(
        (length as u64) < LARGEST_FILE,
        "{} is too large to be a policy, which may have {} MiB",
        path.display(),
        wasmlsm_policy::limits::SIZE >> 20
    );
    Ok(document::decode(&path.to_string_lossy(), &bytes)?)
}

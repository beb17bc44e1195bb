//! The policy that a command is about: a document, or annotations.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::{PREFIX, Policy, printable};

/// Far more than any policy, and far less than `/dev/zero`.
const LARGEST_FILE: u64 = 16 << 20;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Input {
    /// A policy document in YAML, JSON or TOML; `-` for stdin
    file: Option<PathBuf>,
    /// An annotation, as a client takes it. The `wasmlsm.io/` may be left out
    #[arg(long, short, value_name = "KEY=VALUE", num_args = 1..)]
    annotation: Vec<String>,
}

impl Input {
    pub fn check(&self) -> Result<bool> {
        let policy = self.policy()?;
        anstream::println!("ok: {} allow and {} deny rules", policy.allow.len(), policy.deny.len());
        Ok(true)
    }

    pub fn policy(&self) -> Result<Policy> {
        if let Some(file) = &self.file {
            let name = file.display().to_string();
            return Ok(document::parse(&name, &read(file)?, Format::of(file), None)?);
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
        Ok(Policy::from_annotations(pairs.iter().map(|(key, value)| (&**key, *value)), None)?)
    }
}

fn read(path: &Path) -> Result<String> {
    let failed = || format!("cannot read {}", path.display());
    let source: Box<dyn Read> = if path == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path).with_context(failed)?)
    };
    let mut bytes = Vec::new();
    let length = source.take(LARGEST_FILE).read_to_end(&mut bytes).with_context(failed)?;
    ensure!((length as u64) < LARGEST_FILE, "{} is too large to be a policy", path.display());
    Ok(document::decode(&path.display().to_string(), &bytes)?)
}

//! `wasmlsm check`: validates a policy document, annotations, the objects of a Kubernetes manifest,
//! the services of a Compose file, a Wasm module, or the policy in an image archive.

mod compose;
mod image;
mod kubernetes;
mod manifest;
pub mod module;
mod report;
mod resource;
mod secrets;

use anyhow::Result;
use serde_json::json;
use wasmlsm_policy::Diagnostics;

use crate::support::policy_input::PolicyInput;
use crate::support::runtime_names::HANDLER;
use crate::support::{image_archive, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: PolicyInput,
    /// The RuntimeClass that a manifest's pods must have
    #[arg(long, value_name = "NAME", default_value = HANDLER)]
    runtime_class: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Returns whether the input is valid. With `--json`, errors in the policy are printed as JSON.
    pub fn run(&self) -> Result<bool> {
        self.check().or_else(|error| {
            let Some(Diagnostics(errors)) = error.downcast_ref().filter(|_| self.json) else {
                return Err(error);
            };
            output::print_json(&json!({ "ok": false, "errors": errors }));
            Ok(false)
        })
    }

    fn check(&self) -> Result<bool> {
        if let Some(path) = self.input.file().filter(|path| module::is_wasm(path)) {
            return module::check(path, self.json);
        }
        if let Some(path) = self.input.file().filter(|path| image_archive::is_archive(path)) {
            let node = self.input.load_node()?;
            node.check_namespace()?;
            return image::check(path, &node, self.json);
        }
        let document = self.input.document()?;
        if let Some((path, text)) =
            document.as_ref().filter(|(_, text)| manifest::is_manifest(text))
        {
            return manifest::check(
                &path.to_string_lossy(),
                text,
                self.input.load_node()?,
                &self.runtime_class,
                self.json,
            );
        }
        if let Some((path, text)) =
            document.as_ref().filter(|(_, text)| compose::is_compose_file(text))
        {
            let (name, node) = (path.to_string_lossy(), self.input.load_node()?);
            return compose::check(&name, text, &node, &self.runtime_class, self.json);
        }
        let policy = self.input.policy_from(document)?;
        let policy = policy.requested();
        if self.json {
            output::print_json(
                &json!({ "ok": true, "errors": [], "allow": policy.allow.len(), "deny": policy.deny.len(), "rules": policy.rule_count() }),
            );
            return Ok(true);
        }
        let others = match policy.rule_count() - policy.allow.len() - policy.deny.len() {
            0 => String::new(),
            count => format!(", and {}", output::format_count(count, "other")),
        };
        outln!("ok: {} allow and {} deny rules{others}", policy.allow.len(), policy.deny.len());
        if !policy.ceilings.is_empty() && !policy.allow.fs.is_empty() {
            let extent = if self.input.has_namespace() { "in full " } else { "" };
            outln!(
                "The file rules are checked against the ceiling {extent}only when a task is created."
            );
        }
        Ok(true)
    }
}

//! The result of checking one object of a file: a pod, a resource or a Compose service.

use serde_json::{Value, json};
use wasmlsm_policy::{Diagnostics, printable};

/// What is wrong with one object, and what may surprise its author.
#[derive(Default)]
pub struct Report {
    /// Whether the object runs under wasmlsm, or `None` if it runs nothing.
    pub uses_wasmlsm: Option<bool>,
    pub errors: Vec<anyhow::Error>,
    pub warnings: Vec<String>,
}

impl Report {
    /// Prints the result for the object `title` of the file `name`.
    pub fn print(&self, name: &str, title: &str) {
        self.messages().iter().for_each(|error| anstream::eprintln!("{name}: {title}: {error}\n"));
        for warning in &self.warnings {
            anstream::eprintln!("{name}: {title}: warning: {warning}");
        }
        if self.errors.is_empty() {
            let remark =
                if self.uses_wasmlsm == Some(false) { " does not use wasmlsm" } else { "" };
            outln!("ok: {title}{remark}");
        }
    }

    pub fn json(&self, title: &str) -> Value {
        let plain = |error: &String| anstream::adapter::strip_str(error).to_string();
        let errors = Vec::from_iter(self.messages().iter().map(plain));
        match self.uses_wasmlsm {
            Some(uses) => {
                json!({ "name": title, "uses_wasmlsm": uses, "errors": errors, "warnings": self.warnings })
            }
            None => json!({ "name": title, "errors": errors }),
        }
    }

    /// Renders the errors. An error in a pod-wide annotation is found once for each container, but is
    /// reported only once.
    fn messages(&self) -> Vec<String> {
        let render = |error: &anyhow::Error| match error.downcast_ref() {
            Some(Diagnostics(all)) => {
                all.iter().map(|diagnostic| diagnostic.underlined()).collect()
            }
            None => vec![format!("error: {}", printable(&error.to_string()))],
        };
        let mut messages = Vec::new();
        for message in self.errors.iter().flat_map(render) {
            if !messages.contains(&message) {
                messages.push(message);
            }
        }
        messages
    }
}

//! Parses and validates the node's `config.toml`.

use std::path::PathBuf;
use std::sync::Arc;

use super::config::Config;
use crate::diagnostic::Source;
use crate::document::Format;
use crate::document::tree::{Node, Value};
use crate::image::Consent;
use crate::library::{self, Library};
use crate::quantity::parse_size;
use crate::rule::{ParseError, SpannedText};
use crate::{Bounds, Ceiling, Diagnostic, Diagnostics, Policy};

const KEYS: [&str; 16] = [
    "version",
    "default-policy",
    "ceiling",
    "audit-mode",
    "image-policy",
    "native",
    "unix-sockets",
    "bpf",
    "landlock",
    "cache",
    "compile",
    "limits",
    "namespaces",
    "exempt",
    "logs",
    "reviews",
];
const BOOLEANS: [(&str, bool); 2] = [("true", true), ("false", false)];
/// The lowest memory limit for the compiler, which could not start with less.
const MIN_COMPILE_MEMORY: u64 = 16 << 20;

impl Config {
    /// Parses the configuration `text`, and loads the policies that it names from `library`. Errors
    /// refer to the file as `name`.
    pub fn parse(name: &str, text: &str, library: &dyn Library) -> Result<Self, Diagnostics> {
        crate::limits::check_size(name, text.len())?;
        let source = Source::new(name, text);
        let mut parser = Parser { source, library, errors: Vec::new(), policy_errors: Vec::new() };
        let mut config = Self::default();
        match Node::parse(text, Format::Toml) {
            Ok(root) => parser.top_level(&root, &mut config),
            Err(error) => parser.errors.push(error),
        }
        parser.errors.sort_by_key(|error| error.span.start);
        let config_errors = parser.errors.into_iter().map(|error| error.within(&parser.source));
        Diagnostics::into_result(config_errors.chain(parser.policy_errors).collect(), config)
    }
}

struct Parser<'a> {
    source: Arc<Source>,
    library: &'a dyn Library,
    errors: Vec<ParseError>,
    /// The errors in the policies that the configuration names.
    policy_errors: Vec<Diagnostic>,
}

impl Parser<'_> {
    fn top_level(&mut self, root: &Node, config: &mut Config) {
        for (name, _, value) in root.entries(&KEYS, &mut self.errors) {
            match name {
                "version" => _ = self.choice(value, "version", &[("1", true)]),
                "default-policy" => config.default_policy = self.policy(value).1,
                "ceiling" => config.ceiling = Some(self.ceiling(value)),
                "audit-mode" => config.audit_mode = self.choice(value, "value", &BOOLEANS),
                "image-policy" => {
                    config.image_consent = self.choice(value, "value", &Consent::FOR_NODE)
                }
                "native" => config.native = self.choice(value, "value", &BOOLEANS),
                "unix-sockets" => {
                    config.any_unix_socket =
                        self.choice(value, "value", &[("by-rule", false), ("any", true)]);
                }
                "bpf" => {
                    config.always_bpf =
                        self.choice(value, "value", &[("auto", false), ("always", true)])
                }
                "landlock" => {
                    config.landlock_is_optional =
                        self.choice(value, "value", &[("required", false), ("optional", true)]);
                }
                "cache" => self.storage(value, &mut config.cache, &mut config.cache_size),
                "logs" => self.storage(value, &mut config.logs.dir, &mut config.logs.max_size),
                "reviews" => {
                    self.storage(value, &mut config.reviews.dir, &mut config.reviews.max_size)
                }
                "compile" => self.compile(value, config),
                "limits" => self.bounds(value, &mut config.bounds),
                "namespaces" => self.namespaces(value, config),
                _ => value.items().iter().for_each(|item| self.exemption(item, config)),
            }
        }
    }

    fn choice<T: Copy + Default>(&mut self, node: &Node, what: &str, table: &[(&str, T)]) -> T {
        let chosen = SpannedText::new(node.scalar().unwrap_or_default()).keyword(what, table);
        chosen
            .map_err(|error| self.errors.push(node.error(error.message, error.help)))
            .unwrap_or_default()
    }

    fn value<T: Default>(
        &mut self,
        node: &Node,
        help: &str,
        read: impl Fn(&str) -> Option<T>,
    ) -> T {
        node.scalar().and_then(read).unwrap_or_else(|| {
            self.errors.push(node.error("invalid value", help));
            T::default()
        })
    }

    fn policy(&mut self, node: &Node) -> (String, Policy) {
        let name = node.scalar().unwrap_or_default();
        let found = library::look_up(self.library, name, &self.source, Some(node.span.clone()));
        (
            name.into(),
            found.map_err(|errors| self.policy_errors.extend(errors.0)).unwrap_or_default(),
        )
    }

    /// Loads a policy that will serve as a ceiling. It must not have relative paths, because a task
    /// chooses its own working directory.
    fn ceiling_policy(&mut self, node: &Node) -> (String, Policy) {
        let (name, policy) = self.policy(node);
        let faults = Ceiling::faults(&name, &policy).into_iter();
        self.errors.extend(faults.map(|(message, help)| node.error(message, help)));
        (name, policy)
    }

    fn ceiling(&mut self, node: &Node) -> Ceiling {
        let (name, policy) = self.ceiling_policy(node);
        Ceiling::new(&name, policy)
    }

    fn storage(&mut self, table: &Node, dir: &mut PathBuf, max_size: &mut u64) {
        for (name, _, value) in table.entries(&["dir", "max-size"], &mut self.errors) {
            if name == "dir" {
                let absolute = |path: &str| path.starts_with('/').then(|| path.into());
                *dir = self.value(value, "give an absolute path", absolute);
            } else {
                let help = r#"give a size from "1MiB" up, such as "2GiB""#;
                *max_size = self
                    .value(value, help, |text| parse_size(text).filter(|size| *size >= 1 << 20));
            }
        }
    }

    fn compile(&mut self, table: &Node, config: &mut Config) {
        let budget = &mut config.compile;
        for (name, _, value) in table.entries(&["cpus", "memory", "concurrency"], &mut self.errors)
        {
            match name {
                "cpus" => {
                    budget.millicpus = self.value(
                        value,
                        "give a number from 0.01 up, such as 0.5 or 2",
                        parse_millicpus,
                    )
                }
                "memory" => {
                    budget.memory = self.value(
                        value,
                        r#"give a size from "16MiB" up, such as "2GiB""#,
                        |text| parse_size(text).filter(|size| *size >= MIN_COMPILE_MEMORY),
                    )
                }
                _ => {
                    let count =
                        |text: &str| text.parse().ok().filter(|count| (1..=1024).contains(count));
                    budget.concurrency = self.value(value, "give a number from 1 to 1024", count);
                }
            }
        }
    }

    fn bounds(&mut self, table: &Node, bounds: &mut Bounds) {
        for (name, _, value) in table.entries(&Bounds::KEYS, &mut self.errors) {
            let text = SpannedText::new(value.scalar().unwrap_or_default());
            if name == "http-health" {
                bounds.forbids_health = !self.choice(value, "value", &BOOLEANS);
            } else if let Err(error) = bounds.set(name, text) {
                self.errors.push(value.error(error.message, error.help));
            }
        }
    }

    fn namespaces(&mut self, table: &Node, config: &mut Config) {
        let Value::Map(namespaces) = &table.value else {
            return self.errors.push(table.error("expected a table", "write `[namespaces.NAME]`"));
        };
        for (namespace, settings) in namespaces {
            for (name, _, value) in settings.entries(&["ceiling", "image-policy"], &mut self.errors)
            {
                let namespace = namespace.scalar().unwrap_or_default().into();
                if name == "ceiling" {
                    config.namespace_ceilings.insert(namespace, self.ceiling(value));
                } else {
                    let consent = self.choice(value, "value", &Consent::FOR_NODE);
                    config.namespace_image_consents.insert(namespace, consent);
                }
            }
        }
    }

    fn exemption(&mut self, table: &Node, config: &mut Config) {
        let entries = table.entries(&["image", "policy"], &mut self.errors);
        let named =
            |wanted| entries.iter().find(|(name, ..)| *name == wanted).map(|(_, _, value)| *value);
        let Some((image, policy)) = named("image").zip(named("policy")) else {
            return self.errors.push(
                table.error("an exemption is incomplete", "give it an `image` and a `policy`"),
            );
        };
        let digest = self.value(
            image,
            "give the image's digest: `sha256:` and 64 hexadecimal digits",
            |text| {
                let digest = text.rsplit('@').next()?;
                let hex = digest.strip_prefix("sha256:")?;
                (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
                    .then(|| digest.to_ascii_lowercase())
            },
        );
        if config.exemptions.insert(digest.clone(), self.ceiling_policy(policy)).is_some()
            && !digest.is_empty()
        {
            self.errors
                .push(image.error("this image has an exemption already", "keep one of the two"));
        }
    }
}

fn parse_millicpus(text: &str) -> Option<u32> {
    format!("{:.0}", text.parse::<f64>().ok()? * 1000.0).parse().ok().filter(|count| *count >= 10)
}

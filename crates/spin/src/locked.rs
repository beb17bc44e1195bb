//! The locked application: the JSON form of `spin.toml` that `spin registry push` puts in an image.
//!
//! Unknown fields are ignored, as in Spin. A field that a host must not ignore is listed under
//! `must_understand` or `host_requirements`, and those are checked.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::text::{printable, quoted};

/// The most components that an application may have.
pub const MAX_COMPONENTS: usize = 128;
const MAX_TRIGGERS: usize = 1024;
const MAX_ID_LENGTH: usize = 128;
/// Parsed JSON can take over a hundred times as much memory as its text, so these two bound it. Each
/// of an application's files is one object.
const MAX_OBJECTS: usize = 65_536;
const MAX_VALUES: usize = 500_000;
const UNDERSTOOD: [&str; 2] = ["host_requirements", "component_host_requirements"];
/// `spin registry push` composes middleware into its component, so the host has nothing to add.
const MET_REQUIREMENTS: [&str; 2] = ["local_service_chaining", "middleware"];

#[derive(Debug, Deserialize)]
pub(crate) struct LockedApp {
    spin_lock_version: u64,
    #[serde(default)]
    must_understand: Vec<String>,
    #[serde(default)]
    host_requirements: BTreeMap<String, Value>,
    #[serde(default)]
    pub metadata: AppMetadata,
    #[serde(default)]
    pub variables: BTreeMap<String, Variable>,
    pub triggers: Vec<Trigger>,
    pub components: Vec<LockedComponent>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AppMetadata {
    pub name: String,
    pub version: Option<String>,
    /// The settings of each type of trigger.
    triggers: BTreeMap<String, TriggerSettings>,
    /// Older versions of Spin have the settings of an application's only type of trigger here.
    trigger: TriggerSettings,
}

#[derive(Debug, Default, Deserialize)]
struct TriggerSettings {
    base: Option<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Variable {
    /// A variable without a default is required.
    pub default: Option<String>,
    #[serde(default)]
    pub secret: bool,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Trigger {
    pub id: String,
    trigger_type: String,
    pub trigger_config: Value,
    #[serde(default)]
    trigger_dependencies: BTreeMap<String, Vec<IgnoredAny>>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct LockedComponent {
    pub id: String,
    #[serde(default)]
    pub metadata: ComponentMetadata,
    pub source: Source,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub files: Vec<LockedFile>,
    /// The component's variables, each as a template.
    #[serde(default)]
    pub config: BTreeMap<String, String>,
    #[serde(default)]
    dependencies: BTreeMap<String, IgnoredAny>,
    #[serde(default)]
    trigger_dependencies: BTreeMap<String, Vec<IgnoredAny>>,
    #[serde(default)]
    host_requirements: BTreeMap<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ComponentMetadata {
    pub allowed_outbound_hosts: Vec<String>,
    pub key_value_stores: Vec<String>,
    databases: Vec<String>,
    ai_models: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Source {
    pub digest: String,
}

#[derive(Debug, Deserialize)]
pub(crate) struct LockedFile {
    pub path: String,
    /// The content of a small file, in base64.
    pub inline: Option<String>,
    pub digest: Option<String>,
}

impl LockedApp {
    /// Parses `json`, and checks that the application is consistent.
    pub fn parse(json: &[u8]) -> Result<Self> {
        check_value_count(json)?;
        let app: Self = serde_json::from_slice(json).map_err(|error| {
            let error = printable(&error.to_string());
            anyhow!("the locked application cannot be read ({error}); push the image again")
        })?;
        ensure!(
            app.spin_lock_version <= 1,
            "the locked application has version {}, and wasmlsm reads 0 and 1; push the image with \
             an older Spin",
            app.spin_lock_version
        );
        for (count, max, name) in [
            (app.components.len(), MAX_COMPONENTS, "components"),
            (app.triggers.len(), MAX_TRIGGERS, "triggers"),
        ] {
            ensure!(count <= max, "it has {count} {name}, and the limit is {max}; split it");
        }
        let mut ids = BTreeSet::new();
        for LockedComponent { id, .. } in &app.components {
            // An id becomes the name of a directory, and a part of a host name.
            let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            ensure!(
                (1..=MAX_ID_LENGTH).contains(&id.len()) && id.bytes().all(is_valid),
                "{} is not a component's id; use up to {MAX_ID_LENGTH} letters, digits and dashes",
                quoted(id)
            );
            ensure!(ids.insert(&**id), "two components are called `{id}`; rename one");
        }
        for id in app.triggers.iter().filter_map(Trigger::component) {
            ensure!(
                ids.contains(id),
                "a trigger names the component {}, which does not exist; push the image again",
                quoted(id)
            );
        }
        Ok(app)
    }

    /// The prefix of every HTTP route.
    pub fn base(&self) -> &str {
        let settings = self.metadata.triggers.get("http").unwrap_or(&self.metadata.trigger);
        settings.base.as_deref().unwrap_or("/")
    }

    /// Fails if the application as a whole needs a feature that wasmlsm lacks.
    pub fn check_supported(&self) -> Result<()> {
        if let Some(field) = self.must_understand.iter().find(|it| !UNDERSTOOD.contains(&&***it)) {
            bail!("it needs {}, which wasmlsm does not support; run it with Spin", quoted(field));
        }
        check_requirements(&self.host_requirements)
    }
}

impl Trigger {
    /// The id of the component that the trigger runs. A static response has none.
    pub fn component(&self) -> Option<&str> {
        self.trigger_config["component"].as_str()
    }

    /// Fails if the trigger needs a feature that wasmlsm lacks.
    pub fn check_supported(&self) -> Result<()> {
        ensure!(
            self.trigger_type == "http",
            "it has a trigger of type {}, and wasmlsm supports only `http`; remove that trigger, \
             or list the other components in SPIN_COMPONENTS_TO_RETAIN",
            quoted(&self.trigger_type)
        );
        check_composed(self.trigger_dependencies.values().all(Vec::is_empty))
    }
}

impl LockedComponent {
    /// Fails if the component needs a feature that wasmlsm lacks.
    pub fn check_supported(&self) -> Result<()> {
        let ComponentMetadata { databases, ai_models, .. } = &self.metadata;
        for (key, list, feature) in
            [("sqlite_databases", databases, "SQLite"), ("ai_models", ai_models, "AI models")]
        {
            ensure!(
                list.is_empty(),
                "it lists `{key}`, and wasmlsm does not provide {feature}; remove that key, or run \
                 the application with Spin"
            );
        }
        check_composed(
            self.dependencies.is_empty() && self.trigger_dependencies.values().all(Vec::is_empty),
        )?;
        check_requirements(&self.host_requirements)
    }
}

/// Counts the objects and the values in `json`, without building them.
fn check_value_count(json: &[u8]) -> Result<()> {
    let (mut objects, mut values, mut in_string) = (0, 0, false);
    let mut bytes = json.iter();
    while let Some(&byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'{', false) => objects += 1,
            (b'[' | b',', false) => values += 1,
            _ => {}
        }
    }
    ensure!(
        objects <= MAX_OBJECTS && values <= MAX_VALUES,
        "the locked application is over the limit of {MAX_OBJECTS} JSON objects or {MAX_VALUES} \
         values; put its files in a volume"
    );
    Ok(())
}

fn check_composed(is_composed: bool) -> Result<()> {
    ensure!(
        is_composed,
        "it has `dependencies` that were not composed into it; push the image again with \
         a current Spin, and without `--compose=false`"
    );
    Ok(())
}

fn check_requirements(requirements: &BTreeMap<String, Value>) -> Result<()> {
    for (name, level) in requirements {
        ensure!(
            level == "optional" || MET_REQUIREMENTS.contains(&&**name),
            "it requires the host feature {}, which wasmlsm lacks; run it with Spin",
            quoted(name)
        );
    }
    Ok(())
}

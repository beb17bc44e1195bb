//! [`Application`]: a locked application combined with the environment of one task.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use wasmlsm_policy::rule::NetRule;
use wasmlsm_policy::{Policy, Preopen};

use crate::allowed_hosts::AllowedHosts;
use crate::image::Image;
use crate::locked::{LockedApp, LockedComponent, Trigger};
use crate::text::quoted;
use crate::variables::{self, Variables};

/// The environment variable that has the address on which an application listens.
pub const LISTEN_VARIABLE: &str = "SPIN_HTTP_LISTEN_ADDR";
/// The address on which an application listens by default, as under Spin's own shim.
pub const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 80);
const RETAIN_VARIABLE: &str = "SPIN_COMPONENTS_TO_RETAIN";
const MEMORY_VARIABLE: &str = "SPIN_MAX_INSTANCE_MEMORY";
/// The most entries in the `allowed_outbound_hosts` of all components together.
const MAX_ALLOWED_HOSTS: usize = 1024;

/// A Spin application that is ready to be served.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Application {
    /// The name in the application's manifest.
    pub name: String,
    /// The version in the application's manifest.
    pub version: Option<String>,
    /// The digest of the image's manifest, if the caller knows it.
    pub digest: Option<String>,
    /// The prefix of every route.
    pub base: String,
    /// The HTTP triggers. The component that each one names exists.
    pub triggers: Vec<HttpTrigger>,
    /// The components, whose ids are unique.
    pub components: Vec<Component>,
    /// The value of [`LISTEN_VARIABLE`], or [`DEFAULT_LISTEN`].
    pub listen: SocketAddr,
    /// The value of `SPIN_MAX_INSTANCE_MEMORY`, in bytes.
    pub instance_memory: Option<u64>,
}

/// One `[[trigger.http]]` of the manifest.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HttpTrigger {
    /// The trigger's id, which Spin generates if the manifest has none.
    pub id: String,
    /// The trigger's `route`, its `component` or `static_response`, and its `executor`.
    pub config: serde_json::Value,
}

/// One component, with everything that it may see and use.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Component {
    /// The component's name in the manifest.
    pub id: String,
    /// The digest of its Wasm.
    pub digest: String,
    /// Its whole environment, as `NAME=VALUE`. It gets nothing from the task's environment.
    pub environment: Vec<String>,
    /// Its variables, with their templates filled in.
    pub variables: BTreeMap<String, String>,
    /// The labels of the key-value stores that it may open.
    pub key_value_stores: Vec<String>,
    /// The destinations that it may reach, if the task's rules allow them too.
    pub allowed_hosts: AllowedHosts,
    /// The directory of its files in the guest's process, if it has any.
    pub files: Option<PathBuf>,
}

/// Shows only the id, because the component's variables may be secret.
impl fmt::Debug for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Component").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Image {
    /// Combines the application with a task's `environment`, in which each item is `NAME=VALUE`.
    ///
    /// The guest's process is to find the directory that [`Self::unpack_files`] fills at `files`.
    pub fn load(&self, environment: &[String], files: &Path) -> Result<Application> {
        let environment: BTreeMap<_, _> =
            environment.iter().filter_map(|pair| pair.split_once('=')).collect();
        let variables = Variables::new(&self.locked.variables, &environment)?;
        let application = Application::new(&self.locked, &variables, &environment, files)?;
        variables.check_required()?;
        Ok(application)
    }
}

impl Application {
    /// Leaves out each value that depends on a variable without a value.
    pub(crate) fn new(
        locked: &LockedApp,
        variables: &Variables<'_>,
        environment: &BTreeMap<&str, &str>,
        files: &Path,
    ) -> Result<Self> {
        let setting = |name| environment.get(name).map(|it| it.trim()).filter(|it| !it.is_empty());
        let retained =
            setting(RETAIN_VARIABLE).map(|ids| parse_retained(locked, ids)).transpose()?;
        let is_retained = |id: Option<&str>| {
            retained.as_ref().is_none_or(|retained| id.is_some_and(|id| retained.contains(id)))
        };
        locked.check_supported()?;
        let triggers = locked.triggers.iter().filter(|trigger| is_retained(trigger.component()));
        let triggers: Vec<_> = triggers.map(HttpTrigger::new).collect::<Result<_>>()?;
        ensure!(!triggers.is_empty(), "it has no HTTP trigger; add a `[[trigger.http]]`");

        let lists = locked.components.iter().map(|it| it.metadata.allowed_outbound_hosts.len());
        ensure!(
            lists.sum::<usize>() <= MAX_ALLOWED_HOSTS,
            "it has over {MAX_ALLOWED_HOSTS} `allowed_outbound_hosts`; use `*.DOMAIN` or ranges"
        );
        let load = |locked_component: &LockedComponent| {
            let component = Component::new(locked_component, variables, files)?;
            for id in component.allowed_hosts.chained_components() {
                ensure!(
                    is_retained(Some(&id)),
                    "it may call the component `{id}`; add that to {RETAIN_VARIABLE}"
                );
            }
            Ok(component)
        };
        let components = (locked.components.iter().filter(|it| is_retained(Some(&it.id))))
            .map(|it| load(it).with_context(|| format!("the component `{}`", it.id)))
            .collect::<Result<_>>()?;

        let instance_memory = setting(MEMORY_VARIABLE).map(str::parse).transpose().ok();
        Ok(Self {
            name: locked.metadata.name.clone(),
            version: locked.metadata.version.clone(),
            digest: None,
            base: locked.base().into(),
            triggers,
            components,
            listen: setting(LISTEN_VARIABLE).map_or(Ok(DEFAULT_LISTEN), parse_listen)?,
            instance_memory: instance_memory.with_context(|| {
                format!("{MEMORY_VARIABLE} is not a number of bytes; write it as `67108864`")
            })?,
        })
    }

    /// The union of the components' `allowed_outbound_hosts`, as network rules.
    pub fn outbound_rules(&self) -> Vec<NetRule> {
        let mut rules = Vec::new();
        for rule in self.components.iter().flat_map(|it| it.allowed_hosts.rules()) {
            if !rules.contains(&rule) {
                rules.push(rule);
            }
        }
        rules
    }

    /// The policy that the image asks for, which allows the [`Self::outbound_rules`].
    pub fn requested_policy(&self) -> Policy {
        let mut policy = Policy::default();
        policy.allow.net = self.outbound_rules();
        policy
    }

    /// Narrows the admitted `policy` of the application's task, so that every layer of enforcement
    /// allows only connections that some component lists. Also applies [`Self::instance_memory`].
    pub fn restrict(&self, policy: &mut Policy) -> Result<()> {
        policy.narrow_connections(&self.outbound_rules())?;
        if let Some(bytes) = self.instance_memory {
            // This checks the range. `http-memory` and the node's bound take precedence.
            Policy::default().set_limit("http-memory", MEMORY_VARIABLE, &bytes.to_string())?;
            policy.http.memory = Some(policy.http.memory_or(bytes));
        }
        Ok(())
    }
}

impl HttpTrigger {
    fn new(trigger: &Trigger) -> Result<Self> {
        trigger.check_supported()?;
        Ok(Self { id: trigger.id.clone(), config: trigger.trigger_config.clone() })
    }
}

impl Component {
    fn new(locked: &LockedComponent, values: &Variables<'_>, files: &Path) -> Result<Self> {
        locked.check_supported()?;
        let mut component = Self {
            id: locked.id.clone(),
            digest: locked.source.digest.clone(),
            key_value_stores: locked.metadata.key_value_stores.clone(),
            files: (!locked.files.is_empty()).then(|| files.join(&locked.id)),
            ..Self::default()
        };
        for (name, value) in &locked.env {
            ensure!(
                !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0'),
                "its environment variable {} is not valid; remove each `=` and NUL byte",
                quoted(name)
            );
            component.environment.push(format!("{name}={value}"));
        }
        for (name, template) in &locked.config {
            variables::check_name(name)?;
            let value = values
                .expand(template)
                .with_context(|| format!("its variable {}", quoted(name)))?;
            component.variables.extend(value.map(|value| (name.clone(), value)));
        }
        for template in &locked.metadata.allowed_outbound_hosts {
            let added = values.expand(template).and_then(|entry| match entry.as_deref() {
                None => Ok(()),
                // An empty variable makes its entry optional.
                Some(entry @ ("" | "http://" | "https://")) if entry != template => Ok(()),
                Some(entry) => component.allowed_hosts.add(entry),
            });
            added.with_context(|| format!("{} in `allowed_outbound_hosts`", quoted(template)))?;
        }
        Ok(component)
    }

    /// The component's own files as `/`, and then the volumes among the preopens of its `task`.
    ///
    /// The task's root is left out, because the files of the other components are beneath it.
    pub fn preopens(&self, task: &[Preopen]) -> Vec<Preopen> {
        let own = self.files.iter().map(|files| Preopen::new(Path::new("/"), files).read_only());
        let volumes = task.iter().filter(|preopen| !["/", "."].contains(&preopen.name()));
        own.chain(volumes.cloned()).collect()
    }
}

fn parse_retained<'a>(locked: &LockedApp, list: &'a str) -> Result<BTreeSet<&'a str>> {
    let ids: BTreeSet<_> = list.split(',').map(str::trim).filter(|id| !id.is_empty()).collect();
    for id in &ids {
        ensure!(
            locked.components.iter().any(|component| component.id == *id),
            "{RETAIN_VARIABLE} names the component {}, which does not exist; remove it",
            quoted(id)
        );
    }
    Ok(ids)
}

/// No host name but `localhost` is accepted, because resolving one would use the node's network.
fn parse_listen(text: &str) -> Result<SocketAddr> {
    let text = text.strip_prefix("localhost:").map_or(text.into(), |it| format!("127.0.0.1:{it}"));
    (text.parse().ok())
        .with_context(|| format!("{LISTEN_VARIABLE} is not an address; write it as `0.0.0.0:80`"))
}

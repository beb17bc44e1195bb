//! Where code, logs and reviews are kept: on the node, and for the user of `wasmlsm run`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_policy::node::{Config, Storage};

#[derive(clap::Args)]
pub struct Places {
    /// The node's configuration, in place of /etc/wasmlsm/config.toml
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl Places {
    pub fn is_named(&self) -> bool {
        self.config.is_some()
    }

    pub fn node(&self) -> Result<Config> {
        Ok(node::load(self.config.as_deref(), &PolicyFolder::default())?)
    }

    /// The folders that `pick` gives of the node, if this user may read that, and of this user.
    pub fn both(&self, pick: fn(Config) -> Storage) -> Result<Vec<PathBuf>> {
        let is_optional = self.config.is_none() && !rustix::process::geteuid().is_root();
        let of_node = match self.node().map(|config| pick(config).dir) {
            found if is_optional => found.ok().filter(|dir| dir.read_dir().is_ok()),
            found => Some(found?),
        };
        Ok(of_node.into_iter().chain(user().ok().map(|own| pick(own).dir)).collect())
    }
}

/// The node's defaults, with folders of this user.
pub fn user() -> Result<Config> {
    let base = |variable, beneath_home| {
        let named = std::env::var_os(variable).map(PathBuf::from).filter(|own| own.is_absolute());
        let found = named.or_else(|| {
            std::env::home_dir().filter(|own| own.is_absolute()).map(|home| home.join(beneath_home))
        });
        found
            .map(|own| own.join("wasmlsm"))
            .with_context(|| format!("this user has no home; set HOME or {variable}"))
    };
    let (mut config, state) = (Config::default(), base("XDG_STATE_HOME", ".local/state")?);
    config.cache = base("XDG_CACHE_HOME", ".cache")?;
    (config.logs.dir, config.reviews.dir) = (state.join("logs"), state.join("reviews"));
    Ok(config)
}

/// What to add to a message that something was not found.
pub fn unless_root() -> &'static str {
    if rustix::process::geteuid().is_root() { "" } else { " (only root sees those of containers)" }
}

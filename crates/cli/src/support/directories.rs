//! Locates the code cache, the audit logs and the reviews. The node has one set of these
//! directories for containers, and each user has another for `wasmlsm run`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_policy::node::{Config, Storage};

/// The `--config` flag, which selects the node configuration and thus the node's directories.
#[derive(clap::Args)]
pub struct ConfigArg {
    /// Read the node configuration from this file instead of /etc/wasmlsm/config.toml
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
}

impl ConfigArg {
    pub fn is_given(&self) -> bool {
        self.config.is_some()
    }

    pub fn node_config(&self) -> Result<Config> {
        Ok(node::load(self.config.as_deref(), &PolicyDirectory::default())?)
    }

    /// Returns the node's and the user's directory for the storage that `select` chooses (logs or
    /// reviews). For a user other than root who gave no `--config`, the node's directory is skipped
    /// if it cannot be read.
    pub fn storage_directories(&self, select: fn(Config) -> Storage) -> Result<Vec<PathBuf>> {
        let is_optional = self.config.is_none() && !rustix::process::geteuid().is_root();
        let node_directory = match self.node_config().map(|config| select(config).dir) {
            found if is_optional => found.ok().filter(|dir| dir.read_dir().is_ok()),
            found => Some(found?),
        };
        Ok(node_directory
            .into_iter()
            .chain(user_config().ok().map(|config| select(config).dir))
            .collect())
    }
}

/// Returns the default configuration, with its directories moved to this user's XDG directories.
pub fn user_config() -> Result<Config> {
    let xdg_directory = |variable, beneath_home| {
        let from_variable =
            std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        let found = from_variable.or_else(|| {
            std::env::home_dir()
                .filter(|path| path.is_absolute())
                .map(|home| home.join(beneath_home))
        });
        found
            .map(|path| path.join("wasmlsm"))
            .with_context(|| format!("this user has no home directory; set HOME or {variable}"))
    };
    let (mut config, state) = (Config::default(), xdg_directory("XDG_STATE_HOME", ".local/state")?);
    config.cache = xdg_directory("XDG_CACHE_HOME", ".cache")?;
    (config.logs.dir, config.reviews.dir) = (state.join("logs"), state.join("reviews"));
    Ok(config)
}

/// Returns a hint to append to a "not found" message if the user is not root.
pub fn non_root_hint() -> &'static str {
    if rustix::process::geteuid().is_root() {
        ""
    } else {
        " (only root can see those of containers)"
    }
}

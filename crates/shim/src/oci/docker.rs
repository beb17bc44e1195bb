//! Finds the names that Docker and Compose have given a container.
//!
//! Docker tells a runtime only the container's id. It keeps the name in a file of its own, in the
//! directory from which it mounts `/etc/hostname`, and removes that file with the container. The
//! name is therefore read at Create, so that the audit log has it after `docker run --rm`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde::Deserialize;

const CONFIG_FILE: &str = "config.v2.json";
const MAX_CONFIG_BYTES: u64 = 16 << 20;
const PROJECT_LABEL: &str = "com.docker.compose.project";
const SERVICE_LABEL: &str = "com.docker.compose.service";

/// The part of Docker's description of a container that names it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DockerContainer {
    name: String,
    config: Config,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    labels: Option<HashMap<String, String>>,
}

impl DockerContainer {
    /// Reads the description of the container `id`, given the sources of its mounts. Returns `None`
    /// for a container of another client.
    pub fn find<'a>(id: &str, mut sources: impl Iterator<Item = &'a Path>) -> Option<Self> {
        // A container that shares the network of another one has that container's `hostname` file.
        let file = sources.find_map(|source| {
            let containers =
                source.parent()?.parent().filter(|path| path.ends_with("containers"))?;
            Some(containers.join(id).join(CONFIG_FILE)).filter(|file| file.is_file())
        })?;
        serde_json::from_reader(BufReader::new(File::open(file).ok()?.take(MAX_CONFIG_BYTES))).ok()
    }

    /// The name that `docker ps` shows.
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    /// `PROJECT/SERVICE`, if Compose has created the container.
    pub fn compose_service(&self) -> Option<String> {
        let labels = self.config.labels.as_ref()?;
        Some(format!("{}/{}", labels.get(PROJECT_LABEL)?, labels.get(SERVICE_LABEL)?))
    }
}

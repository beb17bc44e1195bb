//! Loads images that are kept in memory.

mod allowed_hosts;
mod files;
mod loading;

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use wasmlsm_spin::{Application, Blobs, Image, Layer};

const APPLICATION: &str = "application/vnd.fermyon.spin.application.v1+config";

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

#[derive(Default)]
struct Store {
    layers: Vec<Layer>,
    blobs: HashMap<String, Vec<u8>>,
}

impl Store {
    fn with(mut self, media_type: &str, bytes: &[u8]) -> Self {
        let (media_type, size) = (media_type.into(), bytes.len() as u64);
        self.layers.push(Layer { media_type, digest: digest(bytes), size });
        self.blobs.insert(digest(bytes), bytes.into());
        self
    }

    fn of(locked: &Value) -> Self {
        Self::default().with(APPLICATION, locked.to_string().as_bytes())
    }

    fn open(&self) -> Result<Image> {
        Image::open(self.layers.clone(), &json!({}), self)
    }
}

impl Blobs for Store {
    fn contains(&self, digest: &str) -> Result<bool> {
        Ok(self.blobs.contains_key(digest))
    }

    fn read(&self, digest: &str, _max_size: u64) -> Result<Option<Vec<u8>>> {
        Ok(self.blobs.get(digest).cloned())
    }
}

/// A locked application with the components `a` and `b`, each with a route.
fn locked() -> Value {
    let trigger = |id| {
        let config = json!({ "route": format!("/{id}"), "component": id });
        json!({ "id": id, "trigger_type": "http", "trigger_config": config })
    };
    let component = |id: &str| json!({ "id": id, "source": { "digest": digest(id.as_bytes()) } });
    json!({
        "spin_lock_version": 1,
        "triggers": (["a", "b"].map(trigger)),
        "components": (["a", "b"].map(component)),
    })
}

fn load(locked: &Value, environment: &[&str]) -> Result<Application> {
    let environment = Vec::from_iter(environment.iter().map(ToString::to_string));
    Store::of(locked).open()?.load(&environment, Path::new("/files"))
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, cause: &str) -> String {
    let error = format!("{:#}", result.err().unwrap_or_else(|| panic!("no error about {cause}")));
    assert!(error.contains(cause), "no {cause:?} in {error:?}");
    error
}

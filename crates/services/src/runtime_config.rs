//! Reads the key-value stores from a runtime configuration file in Spin's format.
//!
//! The file contains passwords, so no error quotes a value from it.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::{ConnectionAddr, IntoConnectionInfo};
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use toml::{Table, Value};
use wasmlsm_policy::{document, printable, quoted, suggest};

use crate::protocol::Label;
use crate::stores::{DEFAULT_LABEL, undefined_store};

const MAX_FILE_SIZE: usize = 1 << 20;
const MAX_STORES: usize = 64;
const MAX_LABEL_SIZE: usize = 255;

const STORES: &str = "key_value_store";
const PROVIDERS: [&str; 2] = ["variables_provider", "config_provider"];
/// The settings of Spin that concern only its own files, or interfaces that always fail here.
const WITHOUT_EFFECT: [&str; 8] = [
    "llm_compute",
    "log_dir",
    "outbound_mqtt",
    "outbound_mysql",
    "outbound_pg",
    "outbound_redis",
    "sqlite_database",
    "state_dir",
];
/// The settings of Spin that restrict or authenticate a guest, and so must not be ignored. Each
/// has what to use in its place.
const UNSUPPORTED: [(&str, &str); 4] = [
    ("client_tls", "`ca-file` for a private certificate authority"),
    ("max_instance_memory", "`http-memory`"),
    ("outbound_http", "`http-concurrency`"),
    ("outbound_networking", "`net-deny` rules"),
];

/// The stores that a runtime configuration defines. It has no `Debug`, since it holds passwords.
#[derive(Serialize, Deserialize)]
pub struct RuntimeConfig {
    labels: Vec<Label>,
    /// The URL of each server, by its number.
    pub(crate) urls: Vec<String>,
}

impl RuntimeConfig {
    /// Reads as much of a file as [`Self::parse`] needs.
    pub fn read(path: &Path) -> std::io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE_SIZE as u64 + 1).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Whether a file tries to define a store, even if it is not valid.
    pub fn mentions_stores(bytes: &[u8]) -> bool {
        // Without the zeros, the ASCII characters of UTF-16 are found too.
        String::from_utf8_lossy(bytes).replace('\0', "").to_ascii_lowercase().contains(STORES)
    }

    /// Parses the contents of a file.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() <= MAX_FILE_SIZE, "it is larger than 1 MiB");
        let text = document::decode("", bytes)
            .map_err(|_| anyhow!("it is not UTF-8 text; save the file as UTF-8"))?;
        let table: Table = text.parse().map_err(|error: toml::de::Error| {
            let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
            let line = before.matches('\n').count() + 1;
            anyhow!("line {line} is not valid TOML: {}", printable(error.message()))
        })?;
        let mut config = Self { labels: Vec::new(), urls: Vec::new() };
        for (key, value) in &table {
            match key.as_str() {
                STORES => config.add_stores(value)?,
                key if PROVIDERS.contains(&key) => check_providers(key, value)?,
                key if WITHOUT_EFFECT.contains(&key) => {}
                key => return Err(refuse_setting(key)),
            }
        }
        Ok(config)
    }

    fn add_stores(&mut self, stores: &Value) -> Result<()> {
        let stores = stores.as_table().context("write each store as `[key_value_store.LABEL]`")?;
        ensure!(stores.len() <= MAX_STORES, "it defines more than {MAX_STORES} stores");
        for (name, store) in stores {
            ensure!(name.len() <= MAX_LABEL_SIZE, "a label is longer than {MAX_LABEL_SIZE} bytes");
            let url = url_of(store).with_context(|| format!("the store {}", quoted(name)))?;
            self.add(name, url)?;
        }
        Ok(())
    }

    fn add(&mut self, name: &str, url: Option<&str>) -> Result<()> {
        let server = url.is_some().then_some(u8::try_from(self.urls.len())?);
        self.urls.extend(url.map(String::from));
        self.labels.push(Label { name: name.into(), server });
        Ok(())
    }

    /// Keeps only the stores that an application's components list, so that not even escaped code
    /// can use another. `listed` has a component's id and a label for each. Fails for a label that
    /// is not defined.
    pub fn narrow_to(self, listed: &[(&str, &str)]) -> Result<Self> {
        let is_defined =
            |name| name == DEFAULT_LABEL || self.labels.iter().any(|label| label.name == name);
        if let Some((id, label)) = listed.iter().find(|(_, label)| !is_defined(*label)) {
            return Err(undefined_store(id, label));
        }
        let mut narrowed = Self { labels: Vec::new(), urls: Vec::new() };
        for Label { name, server } in &self.labels {
            if listed.iter().any(|(_, label)| label == name) {
                narrowed.add(name, server.map(|server| &*self.urls[usize::from(server)]))?;
            }
        }
        Ok(narrowed)
    }

    /// Whether any store is outside the guest's memory, and so needs a [`crate::StoreServer`].
    pub fn has_servers(&self) -> bool {
        !self.urls.is_empty()
    }

    /// Sends the labels of the stores to the [`crate::Stores`] at the other end of a packet socket.
    pub fn announce(&self, socket: impl AsFd) -> Result<()> {
        let packet = postcard::to_allocvec(&self.labels).map_err(anyhow::Error::msg)?;
        rustix::net::send(socket, &packet, SendFlags::NOSIGNAL)
            .context("cannot list the stores")?;
        Ok(())
    }
}

/// Returns the URL of a store's server, or `None` for a store in memory.
fn url_of(store: &Value) -> Result<Option<&str>> {
    let store = store.as_table().context("write it as `[key_value_store.LABEL]`")?;
    let check_keys = |known: &[&str]| match store.keys().find(|key| !known.contains(&key.as_str()))
    {
        Some(key) => bail!("{} is unknown; {}", quoted(key), suggest(key, known.iter().copied())),
        None => Ok(()),
    };
    match store.get("type").and_then(Value::as_str) {
        Some("spin") => {
            ensure!(
                !store.contains_key("path"),
                "a store in a file is not supported; remove `path` to keep it in memory, or use Redis"
            );
            check_keys(&["type"]).map(|()| None)
        }
        Some("redis") => {
            check_keys(&["type", "url"])?;
            let url = store.get("url").and_then(Value::as_str).context("it has no `url`")?;
            match url.into_connection_info().as_ref().map(|server| server.addr()) {
                Ok(ConnectionAddr::Tcp(..) | ConnectionAddr::TcpTls { insecure: false, .. }) => {
                    Ok(Some(url))
                }
                Ok(ConnectionAddr::TcpTls { .. }) => {
                    bail!("`#insecure` is not supported; name the server's authority in `ca-file`")
                }
                _ => bail!(
                    "its `url` is not of the form `redis://[USER:PASSWORD@]HOST[:PORT][/DB]` or `rediss://…`; percent-encode special characters in the password"
                ),
            }
        }
        _ => bail!("its `type` must be \"redis\", for Redis or Valkey, or \"spin\", for memory"),
    }
}

/// Accepts only the provider that is always in effect, which reads `SPIN_VARIABLE_*`.
fn check_providers(key: &str, providers: &Value) -> Result<()> {
    let is_default = |(key, value): (&String, &Value)| {
        matches!(
            (key.as_str(), value.as_str()),
            ("type", Some("env")) | ("prefix", Some("SPIN_VARIABLE" | "SPIN_VARIABLE_"))
        )
    };
    let is_default =
        |provider: &Value| provider.as_table().is_some_and(|it| it.iter().all(is_default));
    ensure!(
        providers.as_array().is_some_and(|providers| providers.iter().all(is_default)),
        "`[[{key}]]` is supported only with `type = \"env\"` and no other setting; pass each value as `SPIN_VARIABLE_NAME`"
    );
    Ok(())
}

fn refuse_setting(key: &str) -> anyhow::Error {
    match UNSUPPORTED.iter().find(|(name, _)| *name == key) {
        Some((_, instead)) => anyhow!("`{key}` is not supported; remove it, and use {instead}"),
        None => anyhow!("{} is unknown; {}", quoted(key), suggest(key, [STORES, PROVIDERS[0]])),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REDIS: &str =
        "[key_value_store.default]\ntype = \"redis\"\nurl = \"redis://:hunter2@db.test:6379/1\"\n";

    fn error_of(text: &str) -> String {
        format!("{:#}", RuntimeConfig::parse(text.as_bytes()).err().expect(text))
    }

    #[test]
    fn a_file_as_editors_save_it_gives_the_same_stores() {
        let text = format!("{REDIS}\n[key_value_store.cache]\ntype = 'spin'\n");
        let windows = format!("\u{feff}\r\n{}", text.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.into_bytes(), windows.into_bytes(), utf16] {
            assert!(RuntimeConfig::mentions_stores(&bytes));
            let config = RuntimeConfig::parse(&bytes).unwrap();
            let labels = config.labels.iter().map(|label| (&*label.name, label.server));
            let mut labels = Vec::from_iter(labels);
            labels.sort_unstable();
            assert_eq!(labels, [("cache", None), ("default", Some(0))]);
            assert_eq!(config.urls, ["redis://:hunter2@db.test:6379/1"]);
        }
    }

    #[test]
    fn narrowing_leaves_each_listed_store_with_its_own_server() {
        let text =
            REDIS.replace("default", "a") + &REDIS.replace("default", "b").replace("/1", "/2");
        let config = RuntimeConfig::parse(text.as_bytes()).unwrap();
        let config = config.narrow_to(&[("api", "b"), ("api", "default")]).unwrap();
        assert!(matches!(&config.labels[..], [Label { name, server: Some(0) }] if name == "b"));
        assert_eq!(config.urls, ["redis://:hunter2@db.test:6379/2"]);
    }

    #[test]
    fn settings_that_change_nothing_here_are_accepted() {
        let text = "log_dir = ''\n[[config_provider]]\ntype = 'env'\n[llm_compute]\ntype = 'spin'";
        for text in ["", text] {
            assert!(!RuntimeConfig::parse(text.as_bytes()).unwrap().has_servers());
        }
    }

    #[test]
    fn each_mistake_is_named_without_the_address_or_the_password() {
        let changed = |from, to| REDIS.replace(from, to);
        let added = |more| format!("{REDIS}{more}");
        let many = (0..=MAX_STORES).map(|n| format!("key_value_store.s{n}.type = 'spin'\n"));
        for (text, cause) in [
            (changed("/1\"", "/1"), "line 3 is not valid TOML"),
            (changed("\"redis:", "redis:"), "line 3 is not valid TOML"),
            (changed("redis://", "http://"), "its `url` is not of the form"),
            (changed("hunter2", "hunter2/#"), "its `url` is not of the form"),
            (changed("redis://:hunter2@", "unix:///"), "its `url` is not of the form"),
            (changed("redis://", "rediss://").replace("/1", "#insecure"), "`#insecure`"),
            (changed("\"redis\"", "\"azure_cosmos\""), "the store \"default\": its `type` must be"),
            (changed("\"redis\"", "\"spin\""), "\"url\" is unknown"),
            (changed("url =", "URL ="), "did you mean `url`"),
            (changed("key_value", "keyvalue"), "did you mean `key_value_store`"),
            (changed(".default", ""), "write it as `[key_value_store.LABEL]`"),
            (added("[key_value_store.a]\ntype = 'spin'\npath = 'a.db'"), "remove `path`"),
            (added("[[config_provider]]\ntype = 'vault'\ntoken = 'hunter2'"), "SPIN_VARIABLE_"),
            (added("[outbound_networking]\nblock_networks = ['private']"), "`net-deny`"),
            (added(&"#".repeat(MAX_FILE_SIZE)), "larger than 1 MiB"),
            (many.collect(), "more than 64 stores"),
        ] {
            let error = error_of(&text);
            assert!(error.contains(cause), "{error}");
            assert!(!error.contains("hunter2") && !error.contains("db.test"), "{error}");
        }
    }
}

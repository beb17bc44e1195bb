//! Reads a task's `/etc/hosts` and `/etc/resolv.conf`, again for each lookup.
//!
//! Clients fill these files in after Create. Docker writes the address of its embedded resolver
//! once the task has joined a network, and nerdctl adds a line for each container that joins later.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};

use crate::oci::bundle::Bundle;
use crate::sys::lock;

const HOSTS: &str = "/etc/hosts";
/// The files that configure the C library's resolver.
pub const FILES: [&str; 2] = [HOSTS, "/etc/resolv.conf"];
const DEFAULT_HOSTS: &[u8] = b"127.0.0.1 localhost\n::1 localhost\n";
const MAX_SIZE: u64 = 16 << 20;

/// One of [`FILES`], as a task's lookups see it.
pub struct ResolverFile {
    name: &'static str,
    source: Mutex<Source>,
}

enum Source {
    /// The file that the client has mounted. It is kept open, so that it stays the file that the
    /// container sees, whatever takes its place on the node.
    Mounted {
        file: File,
        is_writable: bool,
    },
    /// The node's file of the same name.
    Node,
    Fixed(Vec<u8>),
}

impl ResolverFile {
    /// Only a file that the client has mounted is used, because the image's own could point an
    /// allowed name at any address. The task could do the same with one that `is_writable`.
    pub fn open(bundle: &Bundle, name: &'static str, is_writable: bool) -> Result<Self> {
        let source = match bundle.source_of(Path::new(name))? {
            Some(path) => {
                let file =
                    File::open(path).with_context(|| format!("cannot open the task's {name}"))?;
                Source::Mounted { file, is_writable }
            }
            None if name == HOSTS => Source::Fixed(DEFAULT_HOSTS.into()),
            None => Source::Node,
        };
        Ok(Self { name, source: Mutex::new(source) })
    }

    /// If the task could change the file, keeps its present contents for all later lookups.
    pub fn freeze_if_writable(&self) -> Result<()> {
        let mut source = lock(&self.source);
        if matches!(*source, Source::Mounted { is_writable: true, .. }) {
            *source = Source::Fixed(self.read_from(&mut source)?);
        }
        Ok(())
    }

    pub fn read(&self) -> Result<Vec<u8>> {
        self.read_from(&mut lock(&self.source))
    }

    fn read_from(&self, source: &mut Source) -> Result<Vec<u8>> {
        let (owner, contents) = match source {
            Source::Fixed(contents) => return Ok(contents.clone()),
            Source::Mounted { file, .. } => ("task", read_from_start(file)),
            Source::Node => match File::open(self.name) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                file => ("node", file.and_then(|mut file| read_from_start(&mut file))),
            },
        };
        let name = self.name;
        let contents = contents.with_context(|| format!("cannot read the {owner}'s {name}"))?;
        ensure!(
            contents.len() as u64 <= MAX_SIZE,
            "the {owner}'s {name} is larger than {} MiB; shorten it",
            MAX_SIZE >> 20
        );
        // The C library misreads a line that has a byte order mark or a carriage return.
        Ok(String::from_utf8_lossy(&contents).replace(['\u{feff}', '\r'], "").into_bytes())
    }
}

/// Reads at most one byte more than [`MAX_SIZE`].
fn read_from_start(file: &mut File) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    file.rewind()?;
    file.take(MAX_SIZE + 1).read_to_end(&mut contents)?;
    Ok(contents)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;
    use tempfile::NamedTempFile;

    use super::*;

    fn mounted(source: &NamedTempFile) -> ResolverFile {
        let mount = json!({ "destination": HOSTS, "type": "bind", "source": source.path() });
        ResolverFile::open(&Bundle::for_test(json!({ "mounts": [mount] })), HOSTS, false).unwrap()
    }

    #[test]
    fn a_file_that_replaces_the_mounted_one_on_the_node_is_not_read() {
        let (source, other) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let hosts = mounted(&source);
        fs::write(&source, "mounted").unwrap();
        fs::write(&other, "other").unwrap();
        fs::rename(&other, &source).unwrap();
        assert_eq!(hosts.read().unwrap(), b"mounted");
    }

    #[test]
    fn a_file_past_the_limit_is_an_error() {
        let source = NamedTempFile::new().unwrap();
        source.as_file().set_len(MAX_SIZE).unwrap();
        assert!(mounted(&source).read().is_ok());
        source.as_file().set_len(MAX_SIZE + 1).unwrap();
        let error = mounted(&source).read().unwrap_err().to_string();
        assert_eq!(error, "the task's /etc/hosts is larger than 16 MiB; shorten it");
    }
}

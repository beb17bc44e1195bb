//! Opens the places that stdout and stderr go to.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use url::Url;

use super::Addresses;
use super::logger::Logger;

pub fn open(
    addresses: &Addresses,
    namespace: &str,
    id: &str,
) -> Result<(Option<File>, Option<File>, Option<Logger>)> {
    if let Some(url) = Url::parse(&addresses.stdout).ok().filter(|url| url.scheme() == "binary") {
        let started = Logger::start(&path_of(&url)?, &url, namespace, id);
        let (logger, [stdout, stderr]) =
            started.with_context(|| format!("cannot start the logger {}", url.path()))?;
        return Ok((Some(stdout), Some(stderr), Some(logger)));
    }
    let sink = |address: &str| {
        let opened = (!address.is_empty()).then(|| open_one(address)).transpose();
        opened.with_context(|| format!("cannot open the output at {address}"))
    };
    // With a terminal, some clients name a FIFO for stderr and never make it.
    Ok((
        sink(&addresses.stdout)?,
        sink(if addresses.terminal { "" } else { &addresses.stderr })?,
        None,
    ))
}

fn open_one(address: &str) -> Result<File> {
    // As a reader too, so that a client may go away and come back.
    let fifo = |path: &Path| Ok(File::options().read(true).write(true).open(path)?);
    let Ok(url) = Url::parse(address) else { return fifo(Path::new(address)) };
    let path = path_of(&url)?;
    match url.scheme() {
        "fifo" => fifo(&path),
        "file" => {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            Ok(File::options().append(true).create(true).mode(0o644).open(path)?)
        }
        other => bail!("`{other}` is not a kind of log; use `fifo`, `file` or `binary`"),
    }
}

fn path_of(url: &Url) -> Result<PathBuf> {
    url.to_file_path().map_err(|()| anyhow!("{url} has no absolute path"))
}

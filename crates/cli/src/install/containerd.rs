//! A containerd that reads `/etc/containerd/config.toml`.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::{Table, Value};
use wildmatch::WildMatch;

use super::change::{self, Change};
use super::{Root, stanza};

const CONFIG: &str = "/etc/containerd/config.toml";

pub fn add(root: &Root) -> Result<Vec<Change>> {
    let main = root.at(CONFIG);
    // Every containerd from 1.6 on reads version 2.
    let mut text = change::read(&main)?.unwrap_or_else(|| stanza::MADE.into());
    if stanza::parse(&main, &text)?.is_empty() {
        text += if text.is_empty() || text.ends_with('\n') {
            "version = 2\n"
        } else {
            "\nversion = 2\n"
        };
    }
    let config = stanza::parse(&main, &stanza::strip(&text))?;
    let version = stanza::version_of(&config);
    let disabled = config.get("disabled_plugins").and_then(Value::as_array).into_iter().flatten();
    if disabled.filter_map(Value::as_str).any(|name| name == "cri" || name == stanza::plugin(2)) {
        outln!("{} disables the CRI, and ctr and nerdctl need no configuration.", main.display());
        return Ok(Vec::new());
    }
    ensure!(
        version >= 2,
        "{} is of version 1; replace it by what `containerd config dump` prints",
        main.display()
    );

    let mut files = vec![(main, text, config.clone())];
    for path in imported(root, &config)? {
        let text = change::read(&path)?.unwrap_or_default();
        files.push((path.clone(), text.clone(), stanza::parse(&path, &stanza::strip(&text))?));
    }
    for (path, _, config) in &files {
        if stanza::is_configured(path, config, version)? {
            return Ok(Vec::new());
        }
    }

    // containerd 1, which may be what reads version 2, lets an import replace a plugin's whole
    // section. So there a drop-in would undo the user's settings, and the last section is what counts.
    let takes_drop_in = |pattern: &&Path| matches(pattern, stanza::DROP_IN);
    let patterns: Vec<_> = stanza::imports_of(&config).map(absolute).collect();
    if let Some(folder) = patterns
        .iter()
        .map(PathBuf::as_path)
        .find(takes_drop_in)
        .and_then(Path::parent)
        .filter(|_| version > 2)
        && stanza::strip(&files[0].1) == files[0].1
    {
        return Ok(vec![stanza::drop_in(root.at(folder.join(stanza::DROP_IN)), version)?]);
    }
    let has_section = |config: &Table| {
        config.get("plugins").is_some_and(|plugins| plugins.get(stanza::plugin(2)).is_some())
    };
    let (path, text, config) =
        files.iter().rfind(|(_, _, own)| version == 2 && has_section(own)).unwrap_or(&files[0]);
    // It also forgets runc as soon as any runtime is listed.
    let with_runc =
        version == 2 && (stanza::runtimes_of(config, version).is_none() || stanza::has_runc(text));
    let changed = stanza::add(text, version, with_runc);
    changed.parse::<Table>().with_context(|| {
        format!("{} has its runtimes in an inline table; write them as sections", path.display())
    })?;
    Ok(vec![Change::text(path.clone(), changed)])
}

pub fn remove(root: &Root) -> Result<Vec<Change>> {
    let main = root.at(CONFIG);
    let config = stanza::parse(&main, &change::read(&main)?.unwrap_or_default())?;
    stanza::remove_from(imported(root, &config)?.into_iter().chain([main]))
}

fn absolute(pattern: &str) -> PathBuf {
    Path::new(CONFIG).with_file_name("").join(pattern)
}

fn matches(pattern: &Path, name: &str) -> bool {
    pattern.file_name().is_some_and(|own| WildMatch::new(&own.to_string_lossy()).matches(name))
}

/// The files that `config` imports, in containerd's order.
fn imported(root: &Root, config: &Table) -> Result<Vec<PathBuf>> {
    // containerd 1 does not look for a relative pattern beside its configuration.
    let is_read = |pattern: &&str| {
        stanza::version_of(config) > 2 || pattern.starts_with('/') || !pattern.contains('*')
    };
    let mut files = Vec::new();
    for pattern in stanza::imports_of(config).filter(is_read).map(absolute) {
        let directory = root.at(pattern.parent().unwrap_or(&pattern));
        let mut names = names_in(&directory).with_context(|| {
            format!("cannot list {}, from which {CONFIG} imports", directory.display())
        })?;
        names.retain(|name| matches(&pattern, &name.to_string_lossy()));
        names.sort();
        files.extend(names.into_iter().map(|name| root.at(pattern.with_file_name(name))));
    }
    // `containerd config dump` writes a file that imports itself.
    files.retain(|file| *file != root.at(CONFIG));
    Ok(files)
}

fn names_in(directory: &Path) -> io::Result<Vec<OsString>> {
    match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.file_name())).collect(),
    }
}

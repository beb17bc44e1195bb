//! A containerd whose configuration is the operator's to edit.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::Table;

use super::change::{self, Change};
use super::root::{Root, matches};
use super::stanza::{self, Stanza};
use super::target::{Edit, Layout, Outcome, Target};
use super::{microk8s, service};

const CONFIG: &str = "/etc/containerd/config.toml";
pub const SOCKET: &str = "/run/containerd/containerd.sock";

/// One file of a configuration.
struct File {
    path: PathBuf,
    text: String,
    /// What it says without our part.
    config: Table,
}

pub fn locate(root: &Root) -> Result<Layout> {
    let unit = service::units(root, &["containerd"])?.pop().unwrap_or_default();
    let config = PathBuf::from(unit.flag(&["config", "c"]).unwrap_or(CONFIG.into()));
    let started =
        unit.command.first().map(PathBuf::from).filter(|path| path.ends_with("containerd"));
    let program =
        started.filter(|path| path.is_absolute()).or_else(|| root.find_program("containerd"));
    // A file that cannot be read or parsed is reported when it is to be changed.
    let configured = || {
        let settings: Table = root.read(&config).ok()??.parse().ok()?;
        let server = || settings.get("plugins")?.get("io.containerd.server.v1.grpc");
        let address = server().or(settings.get("grpc"))?.get("address")?.as_str()?;
        (!address.is_empty()).then(|| address.into())
    };
    let socket = unit.flag(&["address", "a"]).or_else(configured).unwrap_or(SOCKET.into()).into();
    let services = vec!["containerd".into()];
    Ok(Layout { target: Target::Containerd, config, program, socket, services })
}

pub fn add(root: &Root, main: &Path) -> Result<Edit> {
    let path = root.at(main);
    // Every containerd from 1.6 on reads version 2.
    let mut text = change::read(&path)?.unwrap_or_else(|| stanza::MADE.into());
    if stanza::parse(&path, &text)?.is_empty() {
        text += if text.is_empty() || text.ends_with('\n') {
            "version = 2\n"
        } else {
            "\nversion = 2\n"
        };
    }
    let files = load(root, main, text)?;
    if let Some(File { path, .. }) = files.iter().find(|file| stanza::disables_cri(&file.config)) {
        outln!("{} disables the CRI, and ctr and nerdctl need no configuration.", path.display());
        return Ok(Edit::new([], Outcome::WithoutCri));
    }
    ensure!(
        stanza::version_of(&files[0].config) >= 2,
        "{} is of version 1; replace it by what `containerd config dump` prints",
        path.display()
    );

    let mixed = place_among_mixed_versions(&files);
    let version = stanza::version_of(&mixed.unwrap_or(&files[0]).config);
    for File { path, config, .. } in &files {
        if stanza::is_configured(path, config, version)? {
            return Ok(Edit::default());
        }
    }

    // containerd 1, which may be what reads version 2, lets an import replace a plugin's whole
    // section. So there a drop-in would undo the user's settings, and the last section is what counts.
    let mut patterns = stanza::imports_of(&files[0].config).map(|pattern| absolute(main, pattern));
    if mixed.is_none()
        && version > 2
        && !stanza::is_in(&files[0].text)
        && let Some(pattern) = patterns.find(|pattern| matches(pattern, stanza::DROP_IN))
    {
        let drop_in =
            Stanza::new(version).drop_in(root.at(pattern.with_file_name(stanza::DROP_IN)))?;
        return Ok(Edit::new([drop_in], Outcome::Config));
    }
    let has_section = |file: &&File| {
        let plugins = file.config.get("plugins");
        version == 2 && plugins.is_some_and(|plugins| plugins.get(stanza::plugin(2)).is_some())
    };
    let File { path, text, config } =
        mixed.or_else(|| files.iter().rfind(has_section)).unwrap_or(&files[0]);
    // It also forgets runc as soon as any runtime is listed.
    let with_runc = version == 2
        && (stanza::has_runc(text)
            || (mixed.is_none() && stanza::runtimes_of(config, 2).is_none()));
    let changed = Stanza { with_runc, ..Stanza::new(version) }.add_to(text);
    changed.parse::<Table>().with_context(|| {
        format!("{} has its runtimes in an inline table; write them as sections", path.display())
    })?;
    Ok(Edit::new([Change::text(path.clone(), changed)], Outcome::Config))
}

pub fn remove(root: &Root, main: &Path) -> Result<Vec<Change>> {
    let files = load(root, main, root.read(main)?.unwrap_or_default())?;
    stanza::remove_from(files.into_iter().rev().map(|file| file.path))
}

/// The file for the runtime, if some files are of version 2 and others of a later one.
///
/// containerd 2.0 and 2.1 merge the files first, and take the version of the last for the whole.
/// They convert version 2's runtimes only if that version is 2 and no file has later ones.
fn place_among_mixed_versions(files: &[File]) -> Option<&File> {
    let version = |file: &File| stanza::version_of(&file.config);
    let is_mixed =
        files.iter().any(|file| version(file) == 2) && files.iter().any(|file| version(file) > 2);
    let has_new_runtimes =
        |file: &&File| version(file) > 2 && stanza::runtimes_of(&file.config, 3).is_some();
    let last = || files.iter().rfind(|file| version(file) >= 2);
    files.iter().rfind(has_new_runtimes).or_else(last).filter(|_| is_mixed)
}

/// The file `main`, which has `text`, and all that it imports, in containerd's order.
fn load(root: &Root, main: &Path, text: String) -> Result<Vec<File>> {
    let parse = |path: PathBuf, text: String| {
        stanza::parse(&path, &stanza::strip(&text)).map(|config| File { path, text, config })
    };
    let (mut names, mut files) = (vec![main.to_owned()], vec![parse(root.at(main), text)?]);
    // containerd 1 does not look for a relative pattern beside its configuration.
    let is_new = stanza::version_of(&files[0].config) > 2;
    let is_read =
        |pattern: &&str| is_new || pattern.starts_with(['/', '$']) || !pattern.contains('*');
    // `containerd config dump` writes a file that imports itself.
    let mut seen = BTreeSet::from([root.at(main)]);
    let mut next = 0;
    while let Some(file) = files.get(next) {
        let patterns = stanza::imports_of(&file.config).filter(is_read);
        for pattern in Vec::from_iter(patterns.map(|pattern| absolute(&names[next], pattern))) {
            for name in root.glob(&pattern)? {
                if seen.insert(root.at(&name)) {
                    files.push(parse(root.at(&name), root.read(&name)?.unwrap_or_default())?);
                    names.push(name);
                }
            }
        }
        next += 1;
    }
    Ok(files)
}

/// A pattern of `imports` in the file `importer`, which may be MicroK8s's template.
fn absolute(importer: &Path, pattern: &str) -> PathBuf {
    importer.with_file_name("").join(microk8s::render(pattern))
}

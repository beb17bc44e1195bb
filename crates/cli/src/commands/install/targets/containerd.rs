//! Configures a containerd whose configuration files are edited by the operator, not generated.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use toml::Table;

use super::snap;
use crate::commands::install::change::{self, Change};
use crate::commands::install::config_block::{self, ConfigBlock};
use crate::commands::install::layout::{ExpectedConfig, InstallPlan, Layout, Target};
use crate::commands::install::root::{Root, matches_file_name};
use crate::commands::install::systemd;

const CONFIG: &str = "/etc/containerd/config.toml";
pub const SOCKET: &str = "/run/containerd/containerd.sock";

/// The main configuration file, or a file that it imports.
struct ConfigFile {
    path: PathBuf,
    text: String,
    /// The parsed file, without the wasmlsm block.
    config: Table,
}

pub fn locate(root: &Root) -> Result<Layout> {
    let unit = systemd::units(root, &["containerd"])?.pop().unwrap_or_default();
    let config = PathBuf::from(unit.flag(&["config", "c"]).unwrap_or(CONFIG.into()));
    let unit_program =
        unit.command.first().map(PathBuf::from).filter(|path| path.ends_with("containerd"));
    let program =
        unit_program.filter(|path| path.is_absolute()).or_else(|| root.find_program("containerd"));
    // Read and parse errors are ignored here. They are reported when the file is to be changed.
    let configured_socket = || {
        let settings: Table = root.read(&config).ok()??.parse().ok()?;
        let server = || settings.get("plugins")?.get("io.containerd.server.v1.grpc");
        let address = server().or(settings.get("grpc"))?.get("address")?.as_str()?;
        (!address.is_empty()).then(|| address.into())
    };
    let socket =
        unit.flag(&["address", "a"]).or_else(configured_socket).unwrap_or(SOCKET.into()).into();
    let services = vec!["containerd".into()];
    Ok(Layout { target: Target::Containerd, config, program, socket, services })
}

/// Plans the change that adds the runtime to the file `main`, to one of its imports, or to a
/// drop-in.
pub fn plan_install(root: &Root, main: &Path) -> Result<InstallPlan> {
    let path = root.resolve(main);
    // Every containerd from 1.6 on reads version 2.
    let mut text = change::read(&path)?.unwrap_or_else(|| config_block::CREATED_HEADER.into());
    if config_block::parse(&path, &text)?.is_empty() {
        text += if text.is_empty() || text.ends_with('\n') {
            "version = 2\n"
        } else {
            "\nversion = 2\n"
        };
    }
    let files = load(root, main, text)?;
    if let Some(ConfigFile { path, .. }) =
        files.iter().find(|file| config_block::disables_cri(&file.config))
    {
        outln!("{} disables the CRI, and ctr and nerdctl need no configuration.", path.display());
        return Ok(InstallPlan::new([], ExpectedConfig::WithoutCri));
    }
    ensure!(
        config_block::version_of(&files[0].config) >= 2,
        "{} is of version 1; replace it by what `containerd config dump` prints",
        path.display()
    );

    let mixed = file_for_mixed_versions(&files);
    let version = config_block::version_of(&mixed.unwrap_or(&files[0]).config);
    for ConfigFile { path, config, .. } in &files {
        if config_block::is_configured(path, config, version)? {
            return Ok(InstallPlan::default());
        }
    }

    // A version 2 configuration may be read by containerd 1, where an import replaces a plugin's
    // whole section. A drop-in would then discard the user's settings, so the runtime goes into the
    // last file that has the section.
    let mut patterns =
        config_block::imports_of(&files[0].config).map(|pattern| absolute_import(main, pattern));
    if mixed.is_none()
        && version > 2
        && !config_block::is_present(&files[0].text)
        && let Some(pattern) =
            patterns.find(|pattern| matches_file_name(pattern, config_block::DROP_IN))
    {
        let drop_in = ConfigBlock::new(version)
            .drop_in(root.resolve(pattern.with_file_name(config_block::DROP_IN)))?;
        return Ok(InstallPlan::new([drop_in], ExpectedConfig::MainFile));
    }
    let has_section = |file: &&ConfigFile| {
        let plugins = file.config.get("plugins");
        version == 2
            && plugins
                .is_some_and(|plugins| plugins.get(config_block::runtimes_plugin(2)).is_some())
    };
    let ConfigFile { path, text, config } =
        mixed.or_else(|| files.iter().rfind(has_section)).unwrap_or(&files[0]);
    // containerd 1 also drops its default runc runtime as soon as any runtime is listed.
    let with_runc = version == 2
        && (config_block::defines_runc(text)
            || (mixed.is_none() && config_block::runtimes_of(config, 2).is_none()));
    let changed = ConfigBlock { with_runc, ..ConfigBlock::new(version) }.add_to(text);
    changed.parse::<Table>().with_context(|| {
        format!("{} has its runtimes in an inline table; write them as sections", path.display())
    })?;
    Ok(InstallPlan::new([Change::text(path.clone(), changed)], ExpectedConfig::MainFile))
}

pub fn plan_uninstall(root: &Root, main: &Path) -> Result<Vec<Change>> {
    let files = load(root, main, root.read(main)?.unwrap_or_default())?;
    config_block::remove_from(files.into_iter().rev().map(|file| file.path))
}

/// Chooses the file for the runtime if some files have version 2 and others a later version.
///
/// containerd 2.0 and 2.1 merge the files first, and use the last file's version for the result.
/// They migrate version 2 runtimes only if that version is 2 and no file has runtimes in the later
/// format.
fn file_for_mixed_versions(files: &[ConfigFile]) -> Option<&ConfigFile> {
    let version = |file: &ConfigFile| config_block::version_of(&file.config);
    let is_mixed =
        files.iter().any(|file| version(file) == 2) && files.iter().any(|file| version(file) > 2);
    let has_new_runtimes = |file: &&ConfigFile| {
        version(file) > 2 && config_block::runtimes_of(&file.config, 3).is_some()
    };
    let last = || files.iter().rfind(|file| version(file) >= 2);
    files.iter().rfind(has_new_runtimes).or_else(last).filter(|_| is_mixed)
}

/// Parses the file `main`, whose content is `text`, and all of its imports, in containerd's order.
fn load(root: &Root, main: &Path, text: String) -> Result<Vec<ConfigFile>> {
    let parse = |path: PathBuf, text: String| {
        config_block::parse(&path, &config_block::strip(&text)).map(|config| ConfigFile {
            path,
            text,
            config,
        })
    };
    let (mut names, mut files) = (vec![main.to_owned()], vec![parse(root.resolve(main), text)?]);
    // containerd 1 does not resolve a relative glob against the directory of its configuration.
    let is_containerd_2 = config_block::version_of(&files[0].config) > 2;
    let is_imported = |pattern: &&str| {
        is_containerd_2 || pattern.starts_with(['/', '$']) || !pattern.contains('*')
    };
    // `containerd config dump` writes a file that imports itself.
    let mut seen = BTreeSet::from([root.resolve(main)]);
    let mut next = 0;
    while let Some(file) = files.get(next) {
        let patterns = config_block::imports_of(&file.config).filter(is_imported);
        for pattern in
            Vec::from_iter(patterns.map(|pattern| absolute_import(&names[next], pattern)))
        {
            for name in root.glob(&pattern)? {
                if seen.insert(root.resolve(&name)) {
                    files.push(parse(root.resolve(&name), root.read(&name)?.unwrap_or_default())?);
                    names.push(name);
                }
            }
        }
        next += 1;
    }
    Ok(files)
}

/// Makes an `imports` pattern of the file `importer` absolute. MicroK8s's variables are expanded,
/// because `importer` may be its template.
fn absolute_import(importer: &Path, pattern: &str) -> PathBuf {
    importer.with_file_name("").join(snap::expand_variables(pattern))
}

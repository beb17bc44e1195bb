//! Manages the programs and maps that are pinned in the BPF file system:
//!
//! ```text
//! /sys/fs/bpf/wasmlsm/VERSION/FAMILY/PROGRAM   a BPF link; FAMILY appears once all are attached
//! /sys/fs/bpf/wasmlsm/VERSION/maps/MAP
//! /sys/fs/bpf/wasmlsm/shared/MAP               the maps that all versions share
//! ```
//!
//! Each build has its own `VERSION`, so a new shim never changes the programs that confine the
//! tasks of an older shim.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use serde::Serialize;

use super::programs::{Family, version, with_causes};
use super::skeletons::map_names::{DRAFTS, OWNERS, PEERS, TASKS, WATCHES};
use crate::cgroup2::Hierarchy;
use crate::error::Context;
use crate::{Error, Result};

pub(super) const BPF_FS: &str = "/sys/fs/bpf";
const ROOT: &str = "/sys/fs/bpf/wasmlsm";
const SHARED: &str = "shared";
const MAPS: &str = "maps";
/// The directory in which a family's links are pinned before it is renamed to the family's name.
const STAGING: &str = "loading";

/// The pinned programs and maps of one build.
#[derive(Debug, Clone, Serialize)]
pub struct PinnedVersion {
    /// The name of the build's directory in the BPF file system.
    pub version: String,
    /// Whether this is the build that is running.
    pub current: bool,
    /// The hook families that are attached.
    pub families: Vec<String>,
    /// The number of tasks whose rules the programs enforce.
    pub tasks: usize,
    /// The number of tasks on which the programs report events.
    pub watched: usize,
    /// The number of entries in each map, including the shared maps.
    pub entries: BTreeMap<String, usize>,
}

/// An exclusive, node-wide lock on the pins. Every change to them goes through this type.
pub(super) struct Pins {
    _lock: File,
}

pub(super) fn lock() -> Result<Pins> {
    let lock = File::open(BPF_FS).path_context("open", Path::new(BPF_FS))?;
    lock.lock().path_context("lock", Path::new(BPF_FS))?;
    Ok(Pins { _lock: lock })
}

/// Removes the map entries of every cgroup that no longer exists, in all versions.
pub fn remove_stale_entries() -> Result<()> {
    if exists(Path::new(ROOT))? { lock()?.remove_stale_entries() } else { Ok(()) }
}

/// Describes every version that is pinned.
pub fn status() -> Result<Vec<PinnedVersion>> {
    if exists(Path::new(ROOT))? { lock()?.versions() } else { Ok(Vec::new()) }
}

/// Detaches the programs of every version that has no tasks, and fails if any version still has
/// some.
pub fn unload() -> Result<()> {
    if status()?.is_empty() {
        return Ok(());
    }
    let pins = lock()?;
    match pins.remove_idle(|_| true)? {
        0 => fs::remove_dir_all(ROOT).path_context("remove", Path::new(ROOT)),
        tasks => Err(Error::refused(
            "the BPF LSM programs",
            format!("{tasks} registered task(s) would lose their rules"),
            "delete those tasks first",
        )),
    }
}

/// Opens the pinned map `name` of this build.
pub(super) fn open_current_map(name: &str) -> Result<MapHandle> {
    open_map(&map_path(name))
}

fn map_path(name: &str) -> PathBuf {
    match name {
        PEERS | OWNERS => [ROOT, SHARED, name].iter().collect(),
        _ => [ROOT, version(), MAPS, name].iter().collect(),
    }
}

fn open_map(path: &Path) -> Result<MapHandle> {
    MapHandle::from_pinned_path(path).map_err(with_causes).path_context("open the BPF map", path)
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().path_context("look for", path)
}

/// Lists every key of a map, or fails. An incomplete list could make a version that has tasks look
/// idle, and its programs would then be detached.
fn keys_of(name: &str, map: &MapHandle) -> Result<Vec<Vec<u8>>> {
    let mut iterator = map.keys();
    let keys = iterator.by_ref().collect();
    // The iterator ends on any error. Only `ENOENT` from its last call means that it saw every key.
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::NotFound => Ok(keys),
        error => Err(error).context(&format!("list the BPF map `{name}`")),
    }
}

fn names_in(directory: &Path) -> Result<Vec<String>> {
    let entries = match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.path_context("list", directory)?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().path_context("list", directory)?;
    names.sort();
    Ok(names)
}

/// Whether `name` is one of the two maps that list tasks. A task that has an entry in any other map
/// also has one in these.
fn is_task_list(name: &str) -> bool {
    name == TASKS || name == WATCHES
}

/// Opens the maps that `version` uses, except `drafts`, whose keys are not cgroup ids and cannot be
/// listed.
///
/// The task lists come last, so that an interrupted clean-up can still find the task again.
fn maps_of(version: &str) -> Result<Vec<(String, MapHandle)>> {
    let mut maps = Vec::new();
    for directory in [Path::new(ROOT).join(SHARED), [ROOT, version, MAPS].iter().collect()] {
        for name in names_in(&directory)?.into_iter().filter(|name| name != DRAFTS) {
            maps.push((name.clone(), open_map(&directory.join(name))?));
        }
    }
    maps.sort_by_key(|(name, _)| is_task_list(name));
    Ok(maps)
}

fn version_names() -> Result<impl Iterator<Item = String>> {
    Ok(names_in(Path::new(ROOT))?.into_iter().filter(|name| name != SHARED))
}

fn parse_cgroup_id(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().copied().map(u64::from_ne_bytes)
}

impl Pins {
    /// Adds an entry for a task to `map`, after attaching `family` if necessary.
    pub fn insert(&self, family: Family, map: &str, key: &[u8], value: &[u8]) -> Result<()> {
        self.ensure_attached(family)?;
        let handle = open_current_map(map)?;
        let is_full = |error: &libbpf_rs::Error| error.kind() == libbpf_rs::ErrorKind::TooBig;
        let mut result = handle.update(key, value, MapFlags::NO_EXIST);
        if result.as_ref().is_err_and(is_full) {
            self.remove_stale_entries()?;
            result = handle.update(key, value, MapFlags::NO_EXIST);
        }
        match result {
            Err(error) if is_full(&error) => Err(Error::refused(
                format!("the BPF LSM's map `{map}`"),
                format!("it is full, with {} entries", handle.max_entries()),
                "stop some tasks on this node",
            )),
            result => result.map_err(io::Error::other).context(&format!("add the task to `{map}`")),
        }
    }

    /// Loads, attaches and pins `family`, unless it is already pinned.
    pub fn ensure_attached(&self, family: Family) -> Result<()> {
        let version_directory = Path::new(ROOT).join(version());
        let family_directory = version_directory.join(family.name());
        if exists(&family_directory)? {
            return Ok(());
        }
        if !exists(&version_directory)? {
            // Without this, every upgrade would add its hooks to those of all earlier versions.
            self.remove_idle(|other| !other.current)?;
        }
        let action = format!("load the `{}` BPF programs", family.name());
        let staged = version_directory.join(STAGING);
        if exists(&staged)? {
            fs::remove_dir_all(&staged).context(&action)?;
        }
        let links = family.attach(|_| true, |map| Some(map_path(map)));
        let hint = "(`WASMLSM_BPF_DEBUG=1 wasmlsm bpf load` shows why)";
        let links = links.context(&format!("{action} {hint}"))?;
        fs::create_dir_all(&staged).context(&action)?;
        for (name, mut link) in links {
            link.pin(staged.join(name)).map_err(with_causes).context(&action)?;
        }
        fs::rename(staged, family_directory).context(&action)
    }

    pub fn remove_stale_entries(&self) -> Result<()> {
        let Some(hierarchy) = Hierarchy::try_find()? else { return Ok(()) };
        let is_removed = hierarchy.removal_checker()?;
        for version in version_names()? {
            let maps = maps_of(&version)?;
            let mut removed = HashSet::new();
            for (name, map) in maps.iter().filter(|(name, _)| is_task_list(name)) {
                let cgroups =
                    keys_of(name, map)?.into_iter().filter_map(|key| parse_cgroup_id(&key));
                removed.extend(cgroups.filter(|id| is_removed(*id)));
            }
            for (name, map) in maps.iter().filter(|_| !removed.is_empty()) {
                for key in keys_of(name, map)? {
                    // `owners` is the only map that has the cgroup id in its values and not in its
                    // keys.
                    let cgroup = if name == OWNERS {
                        let value = map.lookup(&key, MapFlags::ANY).map_err(with_causes);
                        value
                            .context(&format!("read `{name}`"))?
                            .and_then(|value| parse_cgroup_id(&value))
                    } else {
                        parse_cgroup_id(&key)
                    };
                    if !cgroup.is_some_and(|id| removed.contains(&id)) {
                        continue;
                    }
                    match map.delete(&key) {
                        // The BPF programs also delete entries from `owners`, so the key may be
                        // gone.
                        Err(error) if error.kind() == libbpf_rs::ErrorKind::NotFound => {}
                        result => {
                            result.map_err(with_causes).context(&format!("clean up `{name}`"))?
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn versions(&self) -> Result<Vec<PinnedVersion>> {
        let describe = |name: String| {
            let mut entries = BTreeMap::new();
            for (map_name, map) in maps_of(&name)? {
                let count = keys_of(&map_name, &map)?.len();
                entries.insert(map_name, count);
            }
            let mut families = names_in(&Path::new(ROOT).join(&name))?;
            families.retain(|family| family != MAPS && family != STAGING);
            let [tasks, watched] =
                [TASKS, WATCHES].map(|map| entries.get(map).copied().unwrap_or(0));
            Ok(PinnedVersion {
                current: name == version(),
                version: name,
                families,
                tasks,
                watched,
                entries,
            })
        };
        version_names()?.map(describe).collect()
    }

    /// Unpins the versions that have no tasks and that `is_selected` accepts. Returns the number of
    /// tasks that remain in all versions.
    fn remove_idle(&self, is_selected: impl Fn(&PinnedVersion) -> bool) -> Result<usize> {
        self.remove_stale_entries()?;
        let versions = self.versions()?;
        for idle in versions
            .iter()
            .filter(|version| version.tasks + version.watched == 0 && is_selected(version))
        {
            let directory = Path::new(ROOT).join(&idle.version);
            fs::remove_dir_all(&directory).path_context("remove", &directory)?;
        }
        Ok(versions.iter().map(|version| version.tasks.max(version.watched)).sum())
    }
}

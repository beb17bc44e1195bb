//! Manages the programs and maps that are pinned in the BPF file system:
//!
//! ```text
//! /sys/fs/bpf/wasmlsm/VERSION/FAMILY/PROGRAM   a BPF link; FAMILY appears once all are attached
//! /sys/fs/bpf/wasmlsm/VERSION/cgroup/PROGRAM   a program that is attached to tasks' cgroups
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
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::CgroupBitmap;
use super::programs::{Family, version, with_causes};
use super::skeletons::map_names::{
    CALL_COUNTS, DRAFTS, KNOWN_CGROUPS, OWNERS, PEERS, TASKS, WATCHES,
};
use crate::cgroup2::Hierarchy;
use crate::error::Context;
use crate::{Error, Result};

pub(super) const BPF_FS: &str = "/sys/fs/bpf";
const ROOT: &str = "/sys/fs/bpf/wasmlsm";
const SHARED: &str = "shared";
const MAPS: &str = "maps";
/// The name that a family's directory has while only some of its links are in it.
const STAGING: &str = "loading";
/// While this file exists, families stay attached although no task needs them.
const KEEP_ATTACHED: &str = "/run/wasmlsm/keep-attached";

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

/// Removes the map entries of every cgroup that no longer exists, in all versions. Then detaches the
/// families of this build that no task needs.
pub fn remove_stale_entries() -> Result<()> {
    if !exists(Path::new(ROOT))? {
        return Ok(());
    }
    let pins = lock()?;
    pins.remove_stale_entries()?;
    if exists(Path::new(KEEP_ATTACHED))? { Ok(()) } else { pins.detach_unused() }
}

/// Keeps each family attached after its last task has gone, until [`unload`] or a reboot.
pub fn keep_attached() -> Result<()> {
    let path = Path::new(KEEP_ATTACHED);
    let directory = path.parent().map_or(Ok(()), fs::create_dir_all);
    directory.and_then(|()| fs::write(path, "")).path_context("write", path)
}

/// Describes every version that is pinned.
pub fn status() -> Result<Vec<PinnedVersion>> {
    if exists(Path::new(ROOT))? { lock()?.versions() } else { Ok(Vec::new()) }
}

/// Detaches the programs of every version that has no tasks, and fails if any version still has
/// some.
pub fn unload() -> Result<()> {
    if !status()?.is_empty() {
        let pins = lock()?;
        if let tasks @ 1.. = pins.remove_idle(|_| true)? {
            return Err(Error::refused(
                "the BPF programs",
                format!("{tasks} registered task(s) would lose their rules"),
                "delete those tasks first",
            ));
        }
        fs::remove_dir_all(ROOT).path_context("remove", Path::new(ROOT))?;
    }
    let marker = Path::new(KEEP_ATTACHED);
    if exists(marker)? { fs::remove_file(marker).path_context("remove", marker) } else { Ok(()) }
}

/// Opens the pinned map `name` of this build.
pub(super) fn open_current_map(name: &str) -> Result<MapHandle> {
    open_map(&map_path(name))
}

/// The directory in which this build pins `family`.
pub(super) fn directory_of(family: Family) -> PathBuf {
    [ROOT, version(), family.name()].iter().collect()
}

pub(super) fn is_pinned(family: Family) -> Result<bool> {
    exists(&directory_of(family))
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

/// Lists every key of the map `name` of this build, which need not have been created.
fn current_keys(name: &str) -> Result<Vec<Vec<u8>>> {
    if exists(&map_path(name))? { keys_of(name, &open_current_map(name)?) } else { Ok(Vec::new()) }
}

/// Returns the path of [`STAGING`], after removing what an interrupted process has left there.
fn empty_staging_path() -> io::Result<PathBuf> {
    let path = PathBuf::from_iter([ROOT, version(), STAGING]);
    match fs::remove_dir_all(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(path),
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

/// Opens the maps that `version` uses, except those that have no entries for single cgroups.
///
/// The task lists come last, so that an interrupted clean-up can still find the task again.
fn maps_of(version: &str) -> Result<Vec<(String, MapHandle)>> {
    let mut maps = Vec::new();
    for directory in [Path::new(ROOT).join(SHARED), [ROOT, version, MAPS].iter().collect()] {
        let is_by_cgroup = |name: &String| ![DRAFTS, CALL_COUNTS, KNOWN_CGROUPS].contains(&&**name);
        for name in names_in(&directory)?.into_iter().filter(is_by_cgroup) {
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
        // The bit comes first, so that no task is ever listed without it.
        let add = || {
            if let Some(cgroup) = parse_cgroup_id(key).filter(|_| is_task_list(map)) {
                self.change_bitmap(|bitmap| bitmap.insert(cgroup))?;
            }
            Ok::<_, Error>(handle.update(key, value, MapFlags::NO_EXIST))
        };
        let mut result = add()?;
        if result.as_ref().is_err_and(is_full) {
            self.remove_stale_entries()?;
            result = add()?;
        }
        match result {
            Err(error) if is_full(&error) => Err(Error::refused(
                format!("the BPF map `{map}`"),
                format!("it is full, with {} entries", handle.max_entries()),
                "stop some tasks on this node",
            )),
            result => result.map_err(io::Error::other).context(&format!("add the task to `{map}`")),
        }
    }

    /// The kernel overwrites the bitmap in place, so a bit that `change` keeps is never clear.
    fn change_bitmap(&self, change: impl FnOnce(&mut CgroupBitmap)) -> Result<()> {
        let (map, key) = (open_current_map(KNOWN_CGROUPS)?, 0_u32.as_bytes());
        let action = format!("update `{KNOWN_CGROUPS}`");
        let bytes = map.lookup(key, MapFlags::ANY).map_err(with_causes).context(&action)?;
        let bitmap = bytes.and_then(|bytes| CgroupBitmap::read_from_bytes(&bytes).ok());
        let mut bitmap = bitmap.ok_or(io::ErrorKind::InvalidData).context(&action)?;
        change(&mut bitmap);
        map.update(key, bitmap.as_bytes(), MapFlags::ANY).map_err(with_causes).context(&action)
    }

    /// Leaves only the bits of the cgroups that are still in the task lists of this build.
    fn clear_stale_bits(&self) -> Result<()> {
        let keys = [current_keys(TASKS)?, current_keys(WATCHES)?].concat();
        self.change_bitmap(|bitmap| {
            bitmap.zero();
            keys.iter().filter_map(|key| parse_cgroup_id(key)).for_each(|id| bitmap.insert(id));
        })
    }

    /// Detaches each family whose programs would find no task in their maps.
    fn detach_unused(&self) -> Result<()> {
        for (family, maps) in Family::DETACHED_WHEN_UNUSED {
            let entries = maps.iter().map(|name| Ok(current_keys(name)?.len()));
            if is_pinned(family)? && entries.sum::<Result<usize>>()? == 0 {
                // A directory with the family's name must never lack some of its links.
                let action = format!("detach the `{}` BPF programs", family.name());
                let staged = empty_staging_path().context(&action)?;
                fs::rename(directory_of(family), &staged).context(&action)?;
                fs::remove_dir_all(staged).context(&action)?;
            }
        }
        Ok(())
    }

    /// Whether `cgroup` is in the list of tasks with rules, through which
    /// [`Self::remove_stale_entries`] finds its other entries.
    pub fn lists_task(&self, cgroup: u64) -> Result<bool> {
        let entry = open_current_map(TASKS)?.lookup(&cgroup.to_ne_bytes(), MapFlags::ANY);
        Ok(entry.map_err(with_causes).context("look the task up in `tasks`")?.is_some())
    }

    /// Loads, attaches and pins `family`, unless it is already pinned.
    pub fn ensure_attached(&self, family: Family) -> Result<()> {
        let version_directory = Path::new(ROOT).join(version());
        if is_pinned(family)? {
            return Ok(());
        }
        if !exists(&version_directory)? {
            // Without this, every upgrade would add its hooks to those of all earlier versions.
            self.remove_idle(|other| !other.current)?;
        }
        let action = format!("load the `{}` BPF programs", family.name());
        let staged = empty_staging_path().context(&action)?;
        let hint = "(`WASMLSM_BPF_DEBUG=1 wasmlsm bpf load` shows why)";
        family.pin(&staged, |map| Some(map_path(map))).context(&format!("{action} {hint}"))?;
        fs::rename(staged, directory_of(family)).context(&action)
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
            if !removed.is_empty() && version == self::version() {
                self.clear_stale_bits()?;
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

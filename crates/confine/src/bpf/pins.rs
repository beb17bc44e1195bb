//! What is pinned on the node:
//!
//! ```text
//! /sys/fs/bpf/wasmlsm/VERSION/FAMILY/PROGRAM   a link; the folder appears once all are attached
//! /sys/fs/bpf/wasmlsm/VERSION/maps/MAP
//! /sys/fs/bpf/wasmlsm/shared/MAP               the maps in which versions meet
//! ```
//!
//! Each build has its own `VERSION`, so a new shim never touches the programs of an old one's tasks.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use libbpf_rs::{MapCore, MapFlags, MapHandle};
use serde::Serialize;

use super::programs::{Family, version, with_causes};
use crate::cgroup2::Hierarchy;
use crate::error::Doing;
use crate::{Error, Result};

pub(super) const BPF_FS: &str = "/sys/fs/bpf";
const ROOT: &str = "/sys/fs/bpf/wasmlsm";
const SHARED: &str = "shared";
const MAPS: &str = "maps";

pub(super) const TASKS: &str = "tasks";
/// With `tasks`, the maps that every task with any entry is in.
pub(super) const WATCHES: &str = "watches";
/// Its keys are not cgroups, and cannot be listed.
const DRAFTS: &str = "drafts";
pub(super) const PEERS: &str = "peers";
/// The one map that has the cgroup id in its values, not its keys.
const OWNERS: &str = "owners";

/// The pins of one build.
#[derive(Debug, Clone, Serialize)]
pub struct Version {
    /// The name of its folder.
    pub version: String,
    /// Whether it is this build.
    pub current: bool,
    /// The hook families that are attached.
    pub families: Vec<String>,
    /// How many tasks are registered.
    pub tasks: usize,
    /// How many tasks are watched.
    pub watched: usize,
    /// How many entries each map has, the shared ones included.
    pub entries: BTreeMap<String, usize>,
}

/// The right to change the pins, which one process of the node has at a time.
pub(super) struct Pins {
    _lock: File,
}

pub(super) fn lock() -> Result<Pins> {
    let lock = File::open(BPF_FS).doing_to("open", Path::new(BPF_FS))?;
    lock.lock().doing_to("lock", Path::new(BPF_FS))?;
    Ok(Pins { _lock: lock })
}

/// Removes the entries of every cgroup that is gone, whichever version made them.
pub fn collect() -> Result<()> {
    if exists(Path::new(ROOT))? { lock()?.collect() } else { Ok(()) }
}

/// What is pinned, of every version.
pub fn status() -> Result<Vec<Version>> {
    if exists(Path::new(ROOT))? { lock()?.versions() } else { Ok(Vec::new()) }
}

/// Detaches the programs of every version, and fails for those that still have tasks.
pub fn unload() -> Result<()> {
    if status()?.is_empty() {
        return Ok(());
    }
    let pins = lock()?;
    match pins.remove_idle(|_| true)? {
        0 => fs::remove_dir_all(ROOT).doing_to("remove", Path::new(ROOT)),
        tasks => Err(Error::refused(
            "the BPF LSM programs",
            format!("{tasks} registered task(s) would lose their rules"),
            "delete those tasks first",
        )),
    }
}

pub(super) fn own_map(name: &str) -> Result<MapHandle> {
    open_map(&map_path(name))
}

fn map_path(name: &str) -> PathBuf {
    match name {
        PEERS | OWNERS => [ROOT, SHARED, name].iter().collect(),
        _ => [ROOT, version(), MAPS, name].iter().collect(),
    }
}

fn open_map(path: &Path) -> Result<MapHandle> {
    MapHandle::from_pinned_path(path).map_err(with_causes).doing_to("open the BPF map", path)
}

fn exists(path: &Path) -> Result<bool> {
    path.try_exists().doing_to("look for", path)
}

/// Every key of a map. A short list would make a version that has tasks look idle, and its
/// programs would be detached.
fn keys_of(name: &str, map: &MapHandle) -> Result<Vec<Vec<u8>>> {
    let mut iterator = map.keys();
    let keys = iterator.by_ref().collect();
    // The iterator ends on any error. Only the errno of its last call says that it saw every key.
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::NotFound => Ok(keys),
        error => Err(error).doing(&format!("list the BPF map `{name}`")),
    }
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match folder.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.doing_to("list", folder)?,
    };
    let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let mut names = names.collect::<io::Result<Vec<_>>>().doing_to("list", folder)?;
    names.sort();
    Ok(names)
}

fn is_roll(name: &str) -> bool {
    name == TASKS || name == WATCHES
}

/// The maps that `version` uses, those that list its tasks last.
fn maps_of(version: &str) -> Result<Vec<(String, MapHandle)>> {
    let mut maps = Vec::new();
    for folder in [Path::new(ROOT).join(SHARED), [ROOT, version, MAPS].iter().collect()] {
        for name in names_in(&folder)?.into_iter().filter(|name| name != DRAFTS) {
            maps.push((name.clone(), open_map(&folder.join(name))?));
        }
    }
    maps.sort_by_key(|(name, _)| is_roll(name));
    Ok(maps)
}

fn version_names() -> Result<impl Iterator<Item = String>> {
    Ok(names_in(Path::new(ROOT))?.into_iter().filter(|name| name != SHARED))
}

fn cgroup_in(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().copied().map(u64::from_ne_bytes)
}

impl Pins {
    /// Adds an entry for a task to `map` of `family`, which is attached first if need be.
    pub fn insert(&self, family: Family, map: &str, key: &[u8], value: &[u8]) -> Result<()> {
        self.ensure(family)?;
        let handle = own_map(map)?;
        let is_full = |error: &libbpf_rs::Error| error.kind() == libbpf_rs::ErrorKind::TooBig;
        let mut result = handle.update(key, value, MapFlags::NO_EXIST);
        if result.as_ref().is_err_and(is_full) {
            self.collect()?;
            result = handle.update(key, value, MapFlags::NO_EXIST);
        }
        match result {
            Err(error) if is_full(&error) => Err(Error::refused(
                format!("the BPF LSM's map `{map}`"),
                format!("it is full, with {} entries", handle.max_entries()),
                "stop some tasks on this node",
            )),
            result => result.map_err(io::Error::other).doing(&format!("add the task to `{map}`")),
        }
    }

    /// Attaches `family`, unless it is attached.
    pub fn ensure(&self, family: Family) -> Result<()> {
        let own = Path::new(ROOT).join(version());
        let done = own.join(family.name());
        if exists(&done)? {
            return Ok(());
        }
        if !exists(&own)? {
            // Else each upgrade would add its hooks to those of all before it.
            self.remove_idle(|other| !other.current)?;
        }
        let action = format!("load the `{}` BPF programs", family.name());
        let staged = own.join("loading");
        if exists(&staged)? {
            fs::remove_dir_all(&staged).doing(&action)?;
        }
        let links = family.attach(|_| true, |map| Some(map_path(map)));
        let hint = "(`WASMLSM_BPF_DEBUG=1 wasmlsm bpf load` shows why)";
        let links = links.doing(&format!("{action} {hint}"))?;
        fs::create_dir_all(&staged).doing(&action)?;
        for (name, mut link) in links {
            link.pin(staged.join(name)).map_err(with_causes).doing(&action)?;
        }
        fs::rename(staged, done).doing(&action)
    }

    pub fn collect(&self) -> Result<()> {
        let Some(hierarchy) = Hierarchy::try_find()? else { return Ok(()) };
        let is_gone = hierarchy.obituary()?;
        for version in version_names()? {
            let maps = maps_of(&version)?;
            let mut dead = HashSet::new();
            for (name, map) in maps.iter().filter(|(name, _)| is_roll(name)) {
                let cgroups = keys_of(name, map)?.into_iter().filter_map(|key| cgroup_in(&key));
                dead.extend(cgroups.filter(|id| is_gone(*id)));
            }
            for (name, map) in maps.iter().filter(|_| !dead.is_empty()) {
                for key in keys_of(name, map)? {
                    let cgroup = if name == OWNERS {
                        let value = map.lookup(&key, MapFlags::ANY).map_err(with_causes);
                        value.doing(&format!("read `{name}`"))?.and_then(|value| cgroup_in(&value))
                    } else {
                        cgroup_in(&key)
                    };
                    if !cgroup.is_some_and(|id| dead.contains(&id)) {
                        continue;
                    }
                    match map.delete(&key) {
                        // The programs remove owners too.
                        Err(error) if error.kind() == libbpf_rs::ErrorKind::NotFound => {}
                        result => {
                            result.map_err(with_causes).doing(&format!("clean up `{name}`"))?
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn versions(&self) -> Result<Vec<Version>> {
        let describe = |name: String| {
            let mut entries = BTreeMap::new();
            for (map_name, map) in maps_of(&name)? {
                let count = keys_of(&map_name, &map)?.len();
                entries.insert(map_name, count);
            }
            let mut families = names_in(&Path::new(ROOT).join(&name))?;
            families.retain(|family| family != MAPS && family != "loading");
            let [tasks, watched] =
                [TASKS, WATCHES].map(|map| entries.get(map).copied().unwrap_or(0));
            Ok(Version {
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

    /// Unpins the `chosen` versions that have no task, and returns how many tasks the others have.
    fn remove_idle(&self, chosen: impl Fn(&Version) -> bool) -> Result<usize> {
        self.collect()?;
        let versions = self.versions()?;
        for idle in versions.iter().filter(|own| own.tasks + own.watched == 0 && chosen(own)) {
            let folder = Path::new(ROOT).join(&idle.version);
            fs::remove_dir_all(&folder).doing_to("remove", &folder)?;
        }
        Ok(versions.iter().map(|own| own.tasks.max(own.watched)).sum())
    }
}

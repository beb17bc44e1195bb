//! Manages a task's cgroups, under cgroup v1 and v2 and with the cgroupfs and systemd drivers.
//!
//! The server, its workers and the `delete` action run this code, all as root. It may call only
//! [`crate::sys`].

pub mod limits;
mod metrics;
pub mod oom;
mod resources;
mod systemd;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use libcgroups::common::{
    self, AnyCgroupManager, CgroupConfig, CgroupManager, ControllerOpt, FreezerState,
};
use oci_spec::runtime::LinuxResources;
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use wasmlsm_confine::cgroup2::Hierarchy;

pub const ROOT: &str = "/sys/fs/cgroup";
/// How long killed processes may take to leave their cgroup.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The cgroup v1 hierarchies in which libcgroups creates a task's cgroups.
pub const MANAGED_HIERARCHIES: [&str; 12] = [
    "blkio",
    "cpu",
    "cpuacct",
    "cpuset",
    "devices",
    "freezer",
    "hugetlb",
    "memory",
    "net_cls",
    "net_prio",
    "perf_event",
    "pids",
];
/// The other hierarchies of a cgroup v1 node in which runc creates them.
pub const OTHER_HIERARCHIES: [&str; 4] = ["misc", "rdma", "systemd", "unified"];

/// The location of a task's cgroup, which need not exist yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Cgroup {
    /// An absolute path, or `slice:prefix:name` if systemd creates the cgroup.
    path: PathBuf,
    /// Whether the node has only cgroup v2.
    is_unified: bool,
}

impl Cgroup {
    /// Returns the cgroup for the spec's `cgroupsPath`, which is `named`. The form of that path is
    /// the only sign of which driver the client uses.
    pub fn new(named: Option<&Path>, namespace: &str, id: &str) -> Result<Self> {
        let default = Path::new(namespace).join(id);
        let named = named.filter(|named| !named.as_os_str().is_empty()).unwrap_or(&default);
        let is_unified = Hierarchy::try_find()? == Some(Hierarchy::Unified);
        let path = match named.to_string_lossy().split(':').collect::<Vec<_>>()[..] {
            [slice, _, _] if !slice.contains('/') && is_unified => {
                return Ok(Self { path: named.into(), is_unified });
            }
            // Under cgroup v1, libcontainer does not talk to systemd. The cgroup is placed where
            // systemd would put the unit.
            [slice, prefix, name] if !slice.contains('/') => {
                slice_path(slice).join(format!("{prefix}-{name}.scope"))
            }
            _ => named.into(),
        };
        let path = wasmlsm_policy::path::absolute(Path::new("/"), &path);
        ensure!(path.parent().is_some(), "the task cannot have the root cgroup; name another");
        Ok(Self { path, is_unified })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_unified(&self) -> bool {
        self.is_unified
    }

    pub fn is_systemd(&self) -> bool {
        self.path.is_relative()
    }

    fn manager(&self) -> Result<AnyCgroupManager> {
        let container_name =
            self.path.to_string_lossy().rsplit([':', '/']).next().unwrap_or_default().into();
        let config = CgroupConfig {
            cgroup_path: self.path.clone(),
            systemd_cgroup: self.is_systemd(),
            container_name,
        };
        common::create_cgroup_manager(config)
            .with_context(|| format!("cannot manage the cgroup {}", self.path.display()))
    }

    /// The name of the task's scope unit, if systemd is the driver.
    fn unit(&self) -> Option<String> {
        let path = self.path.to_string_lossy();
        let (_slice, name) = path.split_once(':').filter(|_| self.is_systemd())?;
        Some(format!("{}.scope", name.replace(':', "-")))
    }

    /// The directory of the task's cgroup in the cgroup v1 `hierarchy`, or of its only cgroup under
    /// cgroup v2.
    pub fn directory_in(&self, hierarchy: &str) -> PathBuf {
        let relative = match (self.path.to_string_lossy().split_once(':'), self.unit()) {
            (Some((slice, _)), Some(unit)) => slice_path(slice).join(unit),
            _ => self.path.iter().skip(1).collect(),
        };
        Path::new(ROOT).join(if self.is_unified { "" } else { hierarchy }).join(relative)
    }

    /// The directory whose `cgroup.procs` lists the task's processes.
    fn directory(&self) -> PathBuf {
        self.directory_in("devices")
    }

    /// Moves this worker to the task's cgroups in [`OTHER_HIERARCHIES`], so that init inherits
    /// them. Init cannot be moved afterwards, because its cgroup namespace is rooted at the cgroups
    /// that it starts in.
    pub fn join_other_hierarchies(&self) -> Result<()> {
        for name in OTHER_HIERARCHIES.into_iter().filter(|_| !self.is_unified) {
            if !is_gone(&Path::new(ROOT).join(name).join("cgroup.procs")) {
                let group = self.directory_in(name);
                fs::create_dir_all(&group)
                    .with_context(|| format!("cannot make the cgroup {}", group.display()))?;
                join(&group, rustix::process::getpid())?;
            }
        }
        Ok(())
    }

    pub fn pids(&self) -> Result<Vec<i32>> {
        let directory = self.directory();
        match common::get_all_pids(&directory) {
            Err(_) if is_gone(&directory) => Ok(Vec::new()),
            pids => Ok(pids?.into_iter().map(|pid| pid.as_raw()).collect()),
        }
    }

    /// Fails if the cgroup has processes. They would be killed with the task and be subject to its
    /// rules.
    pub fn check_empty(&self) -> Result<()> {
        ensure!(
            self.pids()?.is_empty(),
            "the cgroup {} has processes in it; give the task its own",
            self.path.display()
        );
        Ok(())
    }

    pub fn signal_all(&self, signal: Signal) -> Result<()> {
        // `cgroup.kill` is the only way to kill that a process cannot escape by forking.
        if signal == Signal::KILL
            && self.is_unified
            && fs::write(self.directory().join("cgroup.kill"), "1").is_ok()
        {
            return Ok(());
        }
        let mut outcome = Ok(());
        for pid in self.pids()?.into_iter().filter_map(Pid::from_raw) {
            match rustix::process::kill_process(pid, signal) {
                // The process may have exited since it was listed.
                Ok(()) | Err(Errno::SRCH) => {}
                Err(error) => outcome = Err(error).context(format!("cannot signal process {pid}")),
            }
        }
        outcome
    }

    pub fn freeze(&self, frozen: bool) -> Result<()> {
        Ok(self.manager()?.freeze(if frozen {
            FreezerState::Frozen
        } else {
            FreezerState::Thawed
        })?)
    }

    /// Creates the cgroup with the limits in `resources`, and moves `pid` into it.
    pub fn create_with_process(&self, pid: Pid, resources: &LinuxResources) -> Result<()> {
        let manager = self.manager()?;
        manager.add_task(nix::unistd::Pid::from_raw(pid.as_raw_pid()))?;
        Ok(manager.apply(&ControllerOpt {
            resources,
            disable_oom_killer: false,
            oom_score_adj: None,
            freezer_state: None,
        })?)
    }

    pub fn kill_and_remove(&self) -> Result<()> {
        let deadline = Instant::now() + KILL_TIMEOUT;
        while !self.pids()?.is_empty() {
            ensure!(
                Instant::now() < deadline,
                "processes in the cgroup {} do not die",
                self.path.display()
            );
            self.signal_all(Signal::KILL)?;
            let _ = self.freeze(false);
            std::thread::sleep(Duration::from_millis(2));
        }
        let mut directories = vec![self.directory()];
        if !self.is_unified {
            let relative: PathBuf = self.path.iter().skip(1).collect();
            let hierarchies = Path::new(ROOT).read_dir()?.collect::<Result<Vec<_>, _>>()?;
            directories = hierarchies.iter().map(|root| root.path().join(&relative)).collect();
        }
        // libcgroups is slow, so it is used only for what is left: it stops a systemd scope, and
        // waits for a cgroup that is still busy.
        let is_left = match self.is_systemd() {
            true => directories
                .iter()
                .inspect(|directory| remove_children(directory))
                .any(|directory| !is_gone(directory)),
            false => directories.iter().filter(|directory| !remove_tree(directory)).count() > 0,
        };
        if is_left {
            let removed = self.manager()?.remove();
            removed.with_context(|| format!("cannot remove the cgroup {}", self.path.display()))?;
        }
        // libcgroups does not know these hierarchies. The worker that joined them may not have
        // exited yet.
        for name in OTHER_HIERARCHIES.into_iter().filter(|_| !self.is_unified) {
            let group = self.directory_in(name);
            while !remove_tree(&group) {
                ensure!(Instant::now() < deadline, "cannot remove the cgroup {}", group.display());
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        Ok(())
    }
}

/// Whether `path` does not exist. Unlike `!path.exists()`, this is false when the lookup fails for
/// another reason.
fn is_gone(path: &Path) -> bool {
    path.metadata()
        .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
}

/// Removes a cgroup and its descendants, and returns whether it is gone.
fn remove_tree(directory: &Path) -> bool {
    let remove = || fs::remove_dir(directory).is_ok() || is_gone(directory);
    remove() || {
        remove_children(directory);
        remove()
    }
}

/// Removes the cgroups that a privileged task has created within its own. Errors are ignored here,
/// because removing the parent then fails.
fn remove_children(directory: &Path) {
    for child in directory
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
    {
        remove_children(&child.path());
        let _ = fs::remove_dir(child.path());
    }
}

/// Returns the path of a systemd slice. For example, `a-b.slice` is inside `a.slice`.
fn slice_path(slice: &str) -> PathBuf {
    let name = if slice.is_empty() { "system" } else { slice.trim_end_matches(".slice") };
    let ends = name.match_indices('-').map(|(at, _)| at).chain([name.len()]);
    ends.filter(|_| name != "-").map(|end| format!("{}.slice", &name[..end])).collect()
}

/// Returns each cgroup of `pid` as its list of controllers and its directory. The list is empty for
/// cgroup v2.
fn cgroups_of(pid: i32) -> Result<Vec<(String, PathBuf)>> {
    let list = fs::read_to_string(format!("/proc/{pid}/cgroup"))
        .context("cannot read the task's cgroups")?;
    let hierarchy = Hierarchy::try_find()?;
    let group = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let root = match controllers.trim_start_matches("name=") {
            "" => hierarchy?.root().into(),
            name => Path::new(ROOT).join(name),
        };
        (!is_gone(&root)).then(|| (controllers.to_owned(), root.join(path)))
    };
    Ok(list.lines().filter_map(group).collect())
}

/// Moves `pid` into every cgroup that `leader` is in.
pub fn join_cgroups_of(leader: i32, pid: Pid) -> Result<()> {
    let current = cgroups_of(pid.as_raw_pid())?;
    for (_, directory) in cgroups_of(leader)?.into_iter().filter(|group| !current.contains(group)) {
        join(&directory, pid)?;
    }
    Ok(())
}

fn join(group: &Path, pid: Pid) -> Result<()> {
    fs::write(group.join("cgroup.procs"), pid.to_string())
        .with_context(|| format!("cannot join the cgroup {}", group.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_is_inside_those_that_its_name_starts_with() {
        assert_eq!(
            slice_path("kubepods-pod1.slice"),
            Path::new("kubepods.slice/kubepods-pod1.slice")
        );
        assert_eq!(slice_path(""), Path::new("system.slice"));
        assert_eq!(slice_path("-.slice"), Path::new(""));
    }

    #[test]
    fn a_task_never_gets_the_root_cgroup() {
        assert!(Cgroup::new(Some(Path::new("/a/..")), "ns", "id").is_err());
        assert_eq!(Cgroup::new(None, "ns", "id").unwrap().path(), Path::new("/ns/id"));
    }
}

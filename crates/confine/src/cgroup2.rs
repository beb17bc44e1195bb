//! The cgroup v2 group by which the BPF LSM knows a task.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::FsWord;
use rustix::io::Errno;

use crate::error::{Doing, checked};
use crate::{Error, Result};

const UNIFIED: &str = "/sys/fs/cgroup";
const HYBRID: &str = "/sys/fs/cgroup/unified";

/// The node's cgroup v2 hierarchy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hierarchy {
    /// It is the only one.
    Unified,
    /// It is beside those of v1, which hold the controllers.
    Hybrid,
}

impl Hierarchy {
    /// Like [`Self::try_find`], but a failure reads as a node with only cgroup v1.
    pub fn find() -> Option<Self> {
        Self::try_find().ok().flatten()
    }

    /// The hierarchy, unless the node has only cgroup v1.
    pub fn try_find() -> Result<Option<Self>> {
        for hierarchy in [Self::Unified, Self::Hybrid] {
            if filesystem_type(hierarchy.root())? == Some(libc::CGROUP2_SUPER_MAGIC) {
                return Ok(Some(hierarchy));
            }
        }
        Ok(None)
    }

    /// Where it is mounted.
    pub fn root(self) -> &'static Path {
        Path::new(if self == Self::Unified { UNIFIED } else { HYBRID })
    }

    /// The group that `pid` is in.
    pub fn group_of(self, pid: i32) -> Result<PathBuf> {
        let list = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let groups = fs::read_to_string(&list).doing_to("read", &list)?;
        let path = groups.lines().find_map(|line| line.strip_prefix("0::/"));
        Ok(self
            .root()
            .join(path.ok_or(io::ErrorKind::NotFound).doing_to("find cgroup v2 in", &list)?))
    }

    /// Gives `pid` a group that it shares with nobody and that can have no children, and returns
    /// its id. On a hybrid node, `name` is made if the container runtime has not made it.
    pub fn isolate(self, pid: i32, name: &Path) -> Result<u64> {
        let id = self.identify(pid, name)?;
        let group = self.group_of(pid)?;
        fs::write(group.join("cgroup.max.descendants"), "0").doing_to("limit", &group)?;
        Ok(id)
    }

    /// The same, but the group may have children.
    pub fn identify(self, pid: i32, name: &Path) -> Result<u64> {
        let group = self.group(name);
        if self == Self::Hybrid && self.group_of(pid)? != group {
            fs::create_dir_all(&group).doing_to("make the cgroup", &group)?;
            fs::write(group.join("cgroup.procs"), pid.to_string()).doing_to("join", &group)?;
        }
        let group = self.group_of(pid)?;
        if self == Self::Hybrid {
            self.move_parent_out(pid, &group)?;
        }
        let members = fs::read_to_string(group.join("cgroup.procs")).doing_to("list", &group)?;
        let mut is_shared = group == self.root();
        for member in members.lines().filter(|member| *member != pid.to_string()) {
            // libcontainer's intermediate process may still be on its way out.
            is_shared |= process_name(member)?.is_some_and(|name| !name.starts_with(b"youki:"));
        }
        if is_shared {
            let item = format!("the cgroup {}", group.display());
            return Err(Error::refused(item, "other processes are in it", "give the task its own"));
        }
        Ok(group.metadata().doing_to("identify", &group)?.ino())
    }

    /// The parent of `pid` may have joined `group` for its child to inherit, and be waiting there.
    fn move_parent_out(self, pid: i32, group: &Path) -> Result<()> {
        let path = PathBuf::from(format!("/proc/{pid}/status"));
        let status = fs::read(&path).doing_to("read", &path)?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).map(str::trim);
        let members = fs::read_to_string(group.join("cgroup.procs")).doing_to("list", group)?;
        let Some(parent) = members.lines().find(|member| Some(*member) == parent) else {
            return Ok(());
        };
        let outside = self.group_of(rustix::process::getpid().as_raw_pid())?;
        match fs::write(outside.join("cgroup.procs"), parent) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            result => result.doing_to("move a process to", &outside),
        }
    }

    /// Removes what [`Self::isolate`] made for `name`, once its processes are gone.
    pub fn release(self, name: &Path) -> Result<()> {
        let group = self.group(name);
        if self == Self::Unified || group == self.root() {
            return Ok(());
        }
        match fs::remove_dir(&group) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.doing_to("remove the cgroup", &group),
        }
    }

    fn group(self, name: &Path) -> PathBuf {
        let name = wasmlsm_policy::path::absolute(Path::new("/"), name);
        self.root().iter().chain(name.iter().skip(1)).collect()
    }

    /// A test of whether the group with some id has been removed. In doubt, it has not.
    pub(crate) fn obituary(self) -> Result<impl Fn(u64) -> bool> {
        const FILEID_KERNFS: i32 = 0xfe;
        #[repr(C)]
        struct Handle {
            bytes: u32,
            kind: i32,
            id: u64,
        }
        let root = fs::File::open(self.root()).doing_to("open", self.root())?;
        Ok(move |id| {
            let handle = Handle { bytes: 8, kind: FILEID_KERNFS, id };
            let flags = libc::O_PATH | libc::O_CLOEXEC;
            // SAFETY: `handle` is a `struct file_handle` with the 8 bytes that it announces, and
            // outlives the call, which only reads it.
            let opened = unsafe {
                libc::syscall(
                    libc::SYS_open_by_handle_at,
                    root.as_raw_fd(),
                    &raw const handle,
                    flags,
                )
            };
            match checked(opened).map(i32::try_from) {
                Ok(Ok(fd)) => {
                    // SAFETY: the kernel has just given us this descriptor, and nothing else has it.
                    drop(unsafe { OwnedFd::from_raw_fd(fd) });
                    false
                }
                Ok(Err(_)) => false,
                Err(error) => error.raw_os_error() == Some(libc::ESTALE),
            }
        })
    }
}

/// The magic number of the file system at `path`, unless there is no such path.
pub(crate) fn filesystem_type(path: &Path) -> Result<Option<FsWord>> {
    match rustix::fs::statfs(path) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result.doing_to("identify the file system at", path)?.f_type)),
    }
}

/// The name of a process, which need not be UTF-8, unless the process is gone.
fn process_name(pid: &str) -> Result<Option<Vec<u8>>> {
    let path = PathBuf::from(format!("/proc/{pid}/comm"));
    match fs::read(&path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        result => result.map(Some).doing_to("read", &path),
    }
}

//! Finds and prepares a task's cgroup v2 group. The BPF programs identify a task by that cgroup's
//! id.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::FsWord;
use rustix::io::Errno;

use crate::error::{Context, syscall_result};
use crate::{Error, Result};

const UNIFIED_ROOT: &str = "/sys/fs/cgroup";
const HYBRID_ROOT: &str = "/sys/fs/cgroup/unified";

/// The node's cgroup v2 hierarchy.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hierarchy {
    /// cgroup v2 is the only hierarchy.
    Unified,
    /// cgroup v2 is mounted next to the v1 hierarchies, which have the controllers.
    Hybrid,
}

impl Hierarchy {
    /// Like [`Self::try_find`], but treats an error as a node that has only cgroup v1.
    pub fn find() -> Option<Self> {
        Self::try_find().ok().flatten()
    }

    /// Detects the hierarchy. Returns `None` if the node has only cgroup v1.
    pub fn try_find() -> Result<Option<Self>> {
        for hierarchy in [Self::Unified, Self::Hybrid] {
            if filesystem_type(hierarchy.root())? == Some(libc::CGROUP2_SUPER_MAGIC) {
                return Ok(Some(hierarchy));
            }
        }
        Ok(None)
    }

    /// The mount point of the hierarchy.
    pub fn root(self) -> &'static Path {
        Path::new(if self == Self::Unified { UNIFIED_ROOT } else { HYBRID_ROOT })
    }

    /// The directory of the cgroup that `pid` belongs to.
    pub fn cgroup_of(self, pid: i32) -> Result<PathBuf> {
        let proc_file = PathBuf::from(format!("/proc/{pid}/cgroup"));
        let memberships = fs::read_to_string(&proc_file).path_context("read", &proc_file)?;
        let path = memberships.lines().find_map(|line| line.strip_prefix("0::/"));
        Ok(self.root().join(
            path.ok_or(io::ErrorKind::NotFound).path_context("find cgroup v2 in", &proc_file)?,
        ))
    }

    /// Like [`Self::ensure_dedicated`], and also forbids child cgroups, in which a process would
    /// have a different cgroup id.
    pub fn isolate(self, pid: i32, name: &Path) -> Result<u64> {
        let id = self.ensure_dedicated(pid, name)?;
        let cgroup = self.cgroup_of(pid)?;
        fs::write(cgroup.join("cgroup.max.descendants"), "0")
            .path_context("forbid child cgroups in", &cgroup)?;
        Ok(id)
    }

    /// Checks that `pid` shares its cgroup with no other process, and returns the cgroup's id.
    ///
    /// On a hybrid node, this first creates the cgroup `name` and moves `pid` into it, unless the
    /// container runtime has done so.
    pub fn ensure_dedicated(self, pid: i32, name: &Path) -> Result<u64> {
        self.ensure_shared_only_with(pid, name, |_| false)
    }

    /// Like [`Self::ensure_dedicated`], for a task that may be running already. Its other processes
    /// are those in the mount namespace of `init`.
    pub fn ensure_dedicated_to_task(self, init: i32, name: &Path) -> Result<u64> {
        let namespace = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
        let of_task = namespace(&init.to_string());
        self.ensure_shared_only_with(init, name, |pid| {
            of_task.is_some() && namespace(pid) == of_task
        })
    }

    fn ensure_shared_only_with(
        self,
        pid: i32,
        name: &Path,
        is_expected: impl Fn(&str) -> bool,
    ) -> Result<u64> {
        let cgroup = self.directory_of(name);
        if self == Self::Hybrid && self.cgroup_of(pid)? != cgroup {
            fs::create_dir_all(&cgroup).path_context("create the cgroup", &cgroup)?;
            fs::write(cgroup.join("cgroup.procs"), pid.to_string())
                .path_context("move the task into the cgroup", &cgroup)?;
        }
        let cgroup = self.cgroup_of(pid)?;
        if self == Self::Hybrid {
            self.move_parent_out(pid, &cgroup)?;
        }
        let members =
            fs::read_to_string(cgroup.join("cgroup.procs")).path_context("list", &cgroup)?;
        let mut is_shared = cgroup == self.root();
        for member in
            members.lines().filter(|member| *member != pid.to_string() && !is_expected(member))
        {
            // libcontainer's intermediate process may not have exited yet.
            is_shared |= process_name(member)?.is_some_and(|name| !name.starts_with(b"youki:"));
        }
        if is_shared {
            let item = format!("the cgroup {}", cgroup.display());
            return Err(Error::refused(item, "other processes are in it", "give the task its own"));
        }
        Ok(cgroup.metadata().path_context("identify", &cgroup)?.ino())
    }

    /// Moves the parent of `pid` out of `cgroup`. The parent may have joined the cgroup so that its
    /// child would inherit it, and may still be waiting there.
    fn move_parent_out(self, pid: i32, cgroup: &Path) -> Result<()> {
        let path = PathBuf::from(format!("/proc/{pid}/status"));
        let status = fs::read(&path).path_context("read", &path)?;
        let status = String::from_utf8_lossy(&status);
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).map(str::trim);
        let members =
            fs::read_to_string(cgroup.join("cgroup.procs")).path_context("list", cgroup)?;
        let Some(parent) = members.lines().find(|member| Some(*member) == parent) else {
            return Ok(());
        };
        let outside = self.cgroup_of(rustix::process::getpid().as_raw_pid())?;
        match fs::write(outside.join("cgroup.procs"), parent) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            result => result.path_context("move a process to", &outside),
        }
    }

    /// Removes the cgroup that [`Self::isolate`] created for `name`. Its processes must have
    /// exited.
    pub fn release(self, name: &Path) -> Result<()> {
        let cgroup = self.directory_of(name);
        if self == Self::Unified || cgroup == self.root() {
            return Ok(());
        }
        match fs::remove_dir(&cgroup) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result.path_context("remove the cgroup", &cgroup),
        }
    }

    fn directory_of(self, name: &Path) -> PathBuf {
        let name = wasmlsm_policy::path::absolute(Path::new("/"), name);
        self.root().iter().chain(name.iter().skip(1)).collect()
    }

    /// Returns a function that tells whether the cgroup with a given id has been removed.
    ///
    /// The function returns `false` when it cannot tell, so that a live task never loses its rules.
    pub(crate) fn removal_checker(self) -> Result<impl Fn(u64) -> bool> {
        const FILEID_KERNFS: i32 = 0xfe;
        #[repr(C)]
        struct FileHandle {
            bytes: u32,
            kind: i32,
            id: u64,
        }
        let root = fs::File::open(self.root()).path_context("open", self.root())?;
        Ok(move |id| {
            let handle = FileHandle { bytes: 8, kind: FILEID_KERNFS, id };
            let flags = libc::O_PATH | libc::O_CLOEXEC;
            // SAFETY: `handle` has the layout of `struct file_handle`, including the 8 bytes of
            // data that it declares. It outlives the call, which only reads it.
            let opened = unsafe {
                libc::syscall(
                    libc::SYS_open_by_handle_at,
                    root.as_raw_fd(),
                    &raw const handle,
                    flags,
                )
            };
            match syscall_result(opened).map(i32::try_from) {
                Ok(Ok(fd)) => {
                    // SAFETY: the kernel has just returned this descriptor, so nothing else owns
                    // it.
                    drop(unsafe { OwnedFd::from_raw_fd(fd) });
                    false
                }
                Ok(Err(_)) => false,
                Err(error) => error.raw_os_error() == Some(libc::ESTALE),
            }
        })
    }
}

/// The magic number of the file system at `path`, or `None` if the path does not exist.
pub(crate) fn filesystem_type(path: &Path) -> Result<Option<FsWord>> {
    match rustix::fs::statfs(path) {
        Err(Errno::NOENT) => Ok(None),
        result => Ok(Some(result.path_context("identify the file system at", path)?.f_type)),
    }
}

/// The name of a process, which need not be UTF-8, or `None` if the process has exited.
fn process_name(pid: &str) -> Result<Option<Vec<u8>>> {
    let path = PathBuf::from(format!("/proc/{pid}/comm"));
    match fs::read(&path) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        result => result.map(Some).path_context("read", &path),
    }
}

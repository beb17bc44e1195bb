//! Asks the kernel to report a task's file calls that a mount has made fail. This is the user-space
//! side of `bpf/failed_calls.h`.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use libbpf_rs::{MapCore, MapFlags, MapHandle, Program};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::layout::{CallFilter, CallLayout, PathPositions};
use super::pins;
use super::probe::CACHE_DIRECTORY;
use super::programs::{Family, version, with_causes};
use super::skeletons::EXIT_PROGRAM;
use super::skeletons::map_names::{CALL_COUNTS, CALL_FILTERS};
use crate::Result;
use crate::error::Context;

/// A system call on files, with its paths as the task wrote them.
#[derive(Debug, Clone)]
pub struct PathCall {
    /// The call's number.
    pub number: libc::c_long,
    /// Its arguments. For `openat2`, the flags replace the pointer to them.
    pub arguments: [u64; 5],
    /// The caller's root directory, which is `/` unless it has called `chroot`.
    pub root: PathBuf,
    /// For each path, the directory at which it starts and the name. The name is empty if the call
    /// acts on a descriptor.
    pub paths: Vec<(PathBuf, OsString)>,
}

/// The indices of the arguments that make up one path of a system call.
#[derive(Debug, Clone, Copy)]
pub struct PathArguments {
    /// A descriptor. Without one, the path starts at the working directory.
    pub directory: Option<u8>,
    /// A pointer to the name. Without one, the call acts on the descriptor itself.
    pub name: Option<u8>,
}

/// The Rust form of `enum call_kind`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallKind {
    /// A call that needs no special treatment.
    Plain = 1,
    /// `open` and its variants, other than `openat2`.
    Open,
    /// `openat2`, whose third argument points to its flags.
    OpenHow,
    /// A call whose name argument points to a `sockaddr`.
    SocketAddress,
}

/// Starts reporting the failures of `calls` for `cgroup`, which must be subscribed already.
///
/// `EROFS` and `EXDEV` are always reported, and `ENOENT` and `EACCES` only if the task `has_covers`.
pub(super) fn report<'a>(
    cgroup: u64,
    calls: impl Iterator<Item = (libc::c_long, CallKind, &'a [PathArguments])>,
    has_covers: bool,
) -> Result<()> {
    let mut filter = CallFilter { has_covers: has_covers.into(), ..CallFilter::new_zeroed() };
    let position = |index: Option<u8>| index.map_or(0, |index| index + 1);
    for (number, kind, paths) in calls {
        let mut layout = CallLayout { kind: kind as u8, ..CallLayout::new_zeroed() };
        for (entry, path) in layout.paths.iter_mut().zip(paths) {
            *entry =
                PathPositions { directory: position(path.directory), name: position(path.name) };
        }
        let entry = usize::try_from(number).ok().and_then(|number| filter.calls.get_mut(number));
        *entry.ok_or(io::ErrorKind::InvalidInput).context("list a system call")? = layout;
    }
    let filters = pins::open_current_map(CALL_FILTERS)?;
    let added = filters.update(cgroup.as_bytes(), filter.as_bytes(), MapFlags::ANY);
    added.map_err(with_causes).context("ask for reports of the task's failed calls")
}

/// Keeps the program on the `sys_exit` tracepoint attached. All shims share one BPF link, which the
/// kernel detaches when the last of them has closed it or died.
pub struct ExitLink {
    _link: OwnedFd,
    counts: MapHandle,
}

impl ExitLink {
    /// Opens the node's link, or attaches the pinned program if there is none.
    pub fn open() -> Result<Self> {
        // The file has the id of the latest link. Its lock keeps two shims from attaching one each.
        let path = Path::new(CACHE_DIRECTORY).join(format!("exit-link-{}", version()));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.path_context("open", &path)?;
        file.lock().path_context("lock", &path)?;
        let mut id = 0_u32;
        file.read_at(id.as_mut_bytes(), 0).path_context("read", &path)?;
        // SAFETY: the call takes a number, and returns a new descriptor or a negated errno.
        let link = match unsafe { adopt(libbpf_sys::bpf_link_get_fd_by_id(id)) } {
            Ok(link) => link,
            Err(_) => {
                let (link, id) =
                    attach().context("attach a program to the `sys_exit` tracepoint")?;
                file.write_all_at(id.as_bytes(), 0).path_context("write", &path)?;
                link
            }
        };
        Ok(Self { _link: link, counts: pins::open_current_map(CALL_COUNTS)? })
    }

    /// For each CPU, how many system calls it has made while the program was attached.
    pub fn call_counts(&self) -> Result<Vec<u64>> {
        let counts = self.counts.lookup_percpu(0_u32.as_bytes(), MapFlags::ANY);
        let counts = counts.map_err(with_causes).context("count the node's system calls")?;
        Ok(counts.iter().flatten().filter_map(|count| u64::read_from_bytes(count).ok()).collect())
    }
}

/// Returns a new link, and its id.
fn attach() -> io::Result<(OwnedFd, u32)> {
    let path = pins::directory_of(Family::WatchExit).join(EXIT_PROGRAM);
    let program = Program::fd_from_pinned_path(path).map_err(with_causes)?;
    // SAFETY: the program names its own tracepoint, so the name may be null. The call returns a new
    // descriptor or a negated errno.
    let link = unsafe {
        adopt(libbpf_sys::bpf_raw_tracepoint_open(std::ptr::null(), program.as_raw_fd()))
    }?;
    let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", link.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("link_id:")?.trim().parse().ok());
    Ok((link, id.ok_or(io::ErrorKind::InvalidData)?))
}

/// # Safety
///
/// `result` must be a negated errno, or a descriptor that nothing else owns.
unsafe fn adopt(result: libc::c_int) -> io::Result<OwnedFd> {
    match result {
        ..0 => Err(io::Error::from_raw_os_error(-result)),
        // SAFETY: the caller guarantees that nothing else owns the descriptor.
        _ => Ok(unsafe { OwnedFd::from_raw_fd(result) }),
    }
}

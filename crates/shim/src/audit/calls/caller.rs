//! Reads the arguments of a system call from the thread that is waiting in it.
//!
//! Every method returns `None` if the thread has gone or the argument is invalid. The call then
//! fails by itself, and needs no record.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

const PATH_MAX: usize = 4096;

pub struct Caller {
    /// The thread and its process, in the shim's pid namespace.
    thread: u32,
    process: Pid,
    pub pid_in_container: u32,
}

impl Caller {
    pub fn of(thread: u32) -> Option<Self> {
        // The file starts with the name of the program, which need not be UTF-8.
        let status = fs::read(format!("/proc/{thread}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let pids = status.lines().find_map(|line| line.strip_prefix("NStgid:"))?;
        let (outermost, innermost) = (pids.split_whitespace().next()?, pids.rsplit('\t').next()?);
        let process = Pid::from_raw(outermost.parse().ok()?)?;
        Some(Self { thread, process, pid_in_container: innermost.parse().ok()? })
    }

    /// Reads `length` bytes, or fewer if the mapping ends. Unlike `process_vm_readv`, this file
    /// never waits for a `userfaultfd` of the task.
    pub fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let memory = File::open(format!("/proc/{}/mem", self.thread)).ok()?;
        let mut bytes = vec![0; length];
        let length = memory.read_at(&mut bytes, address).ok()?;
        bytes.truncate(length);
        Some(bytes)
    }

    pub fn read_u64(&self, address: u64) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.read(address, size_of::<u64>())?.first_chunk()?))
    }

    /// Reads a path. A null pointer gives an empty one.
    pub fn read_name(&self, address: u64) -> Option<OsString> {
        let mut bytes = if address == 0 { vec![0] } else { self.read(address, PATH_MAX)? };
        bytes.truncate(bytes.iter().position(|byte| *byte == 0)?);
        Some(OsString::from_vec(bytes))
    }

    /// The path of `descriptor` in the container, or that of the working directory for `AT_FDCWD`.
    pub fn path_of(&self, descriptor: RawFd) -> Option<PathBuf> {
        match descriptor {
            ..0 => self.read_link("cwd"),
            _ => self.read_link(&format!("fd/{descriptor}")),
        }
    }

    pub fn root(&self) -> Option<PathBuf> {
        self.read_link("root")
    }

    /// The target is not absolute for a pipe or a socket.
    fn read_link(&self, name: &str) -> Option<PathBuf> {
        let target = fs::read_link(format!("/proc/{}/{name}", self.thread));
        target.ok().filter(|target| target.is_absolute())
    }

    /// Returns a copy of the caller's `descriptor`.
    pub fn duplicate(&self, descriptor: RawFd) -> Option<OwnedFd> {
        let process = rustix::process::pidfd_open(self.process, PidfdFlags::empty()).ok()?;
        rustix::process::pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()
    }
}

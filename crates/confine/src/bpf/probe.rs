//! Tests whether the BPF LSM works on this node.
//!
//! A kernel may list the BPF LSM but reject its programs, or attach them but never call them. The
//! only reliable evidence is therefore a real denial. The canary in `bpf/guard.bpf.c` provides one:
//! it denies a `bpf` command that does not exist with a distinctive errno.
//!
//! "The BPF LSM does not work here" and "the test failed" are different results. After the first, a
//! task runs under the other layers if they can enforce its rules. The second must stop the task.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;

use super::pins::{self, BPF_FS};
use super::programs::{Family, is_unsupported, version};
use super::skeletons::CANARY_PROGRAM;
use crate::cgroup2::{Hierarchy, filesystem_type};
use crate::error::{Context, syscall_result};
use crate::{Error, Result};

/// The `bpf` command that the canary denies. `bpf/guard.bpf.c` has the same number.
const CANARY_COMMAND: u32 = 0x7761_736d;
const BTF: &str = "/sys/kernel/btf/vmlinux";
/// This directory is emptied at boot, which is the only time that a cached answer can change.
pub(super) const CACHE_DIRECTORY: &str = "/run/wasmlsm";

/// What a probe leaves behind on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The probe detaches its program again and caches nothing.
    Nothing,
    /// The guard programs stay pinned for the task that is about to need them. If they do not work,
    /// the reason is cached, because finding it out takes a second.
    Outcome,
}

/// A feature of the node, or a message that says what the node lacks and how to get it.
pub type Availability<T = ()> = std::result::Result<T, String>;

/// Like [`try_probe`], but treats a failed test as a node without the BPF LSM. Do not use this to
/// decide how a task is confined.
pub fn probe(keep: Keep) -> Availability {
    try_probe(keep).unwrap_or_else(|error| Err(error.to_string()))
}

/// Tests whether the BPF LSM can deny an operation. The outer error means that the test itself
/// failed, for example for lack of memory.
pub fn try_probe(keep: Keep) -> Result<Availability> {
    let test = || match check_node()? {
        Err(reason) => Ok(Err(reason)),
        Ok(()) if canary_is_denied() => Ok(Ok(())),
        Ok(()) if keep == Keep::Nothing => try_canary(),
        Ok(()) => attach_guard_or_cache(),
    };
    test().map_err(|error| {
        let remedy = "try again, or do without it by setting `bpf=off`";
        Error::refused("cannot tell whether the BPF LSM works", error.to_string(), remedy)
    })
}

/// Checks the requirements that all of our BPF programs have.
pub(super) fn check_node() -> Result<Availability> {
    if !rustix::process::geteuid().is_root() {
        return Ok(Err("only root can test for it; run this as root".into()));
    }
    // Without this check, the error of one unprivileged process would be cached for the whole node.
    let effective = rustix::thread::capabilities(None).context("read the capabilities")?.effective;
    let may_load = effective.contains(CapabilitySet::SYS_ADMIN)
        || effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    let reason = if !may_load {
        "this process lacks CAP_SYS_ADMIN; run it with that capability".into()
    } else if Hierarchy::try_find()?.is_none() {
        "this node has no cgroup v2 hierarchy; boot with `systemd.unified_cgroup_hierarchy=1`"
            .into()
    } else if filesystem_type(Path::new(BPF_FS))? != Some(libc::BPF_FS_MAGIC) {
        format!("{BPF_FS} is not mounted; run `mount -t bpf bpf {BPF_FS}`")
    } else if !fs::exists(BTF).path_context("look for", Path::new(BTF))? {
        format!("this kernel has no {BTF}; use one built with CONFIG_DEBUG_INFO_BTF")
    } else {
        return Ok(Ok(()));
    };
    Ok(Err(reason))
}

/// Attaches only the canary, and detaches it again after the test.
fn try_canary() -> Result<Availability> {
    let links = Family::Guard.attach(|name| name == CANARY_PROGRAM, |_| None);
    match links.context("load a BPF LSM program") {
        Ok(_attached) => Ok(canary_is_denied().then_some(()).ok_or_else(inactive_message)),
        Err(error) if is_unsupported(&error) => Ok(Err(unloadable_message(&error))),
        Err(_) if active_modules().is_some_and(|list| !list.split(',').any(|lsm| lsm == "bpf")) => {
            Ok(Err(inactive_message()))
        }
        Err(error) => Err(error),
    }
}

/// Pins the guard programs and tests the canary. If they do not work, caches the reason.
fn attach_guard_or_cache() -> Result<Availability> {
    let cache = UnsupportedCache::for_programs("bpf");
    // The lock is held until the canary has been tested, so that no other process can unload it.
    let pins = match pins::lock() {
        Ok(pins) => pins,
        Err(error) => return fail_unless_unsupported(error),
    };
    if let Some(reason) = cache.read() {
        return Ok(Err(reason));
    }
    let reason = match pins.ensure_attached(Family::Guard) {
        Ok(()) if canary_is_denied() => return Ok(Ok(())),
        Ok(()) => inactive_message(),
        Err(error) if is_unsupported(&error) => unloadable_message(&error),
        Err(error) => return fail_unless_unsupported(error),
    };
    cache.write(&reason);
    drop(pins);
    // If unloading fails, the remaining pins enforce nothing and do not change the answer.
    let _ = pins::unload();
    Ok(Err(reason))
}

/// Returns `error`, unless the programs would not work on this node even if they could be pinned.
fn fail_unless_unsupported(error: Error) -> Result<Availability> {
    match try_canary() {
        Ok(Err(reason)) => Ok(Err(reason)),
        _ => Err(error),
    }
}

/// A file that records why the kernel does not support some programs. It is only a cache: if it
/// cannot be read or written, the kernel is probed again.
pub(super) struct UnsupportedCache(PathBuf);

impl UnsupportedCache {
    pub fn for_programs(programs: &str) -> Self {
        Self(Path::new(CACHE_DIRECTORY).join(format!("no-{programs}-{}", version())))
    }

    /// Returns the cached reason. A file without a final newline was not written completely, and is
    /// ignored.
    pub fn read(&self) -> Option<String> {
        Some(fs::read_to_string(&self.0).ok()?.strip_suffix('\n')?.into())
    }

    pub fn write(&self, reason: &str) {
        let _ = fs::create_dir_all(CACHE_DIRECTORY)
            .and_then(|()| fs::write(&self.0, format!("{reason}\n")));
    }
}

fn canary_is_denied() -> bool {
    // SAFETY: the size of the attributes is 0, so the kernel reads nothing at the null pointer.
    let result = unsafe { libc::syscall(libc::SYS_bpf, CANARY_COMMAND, std::ptr::null::<u8>(), 0) };
    syscall_result(result).is_err_and(|error| error.raw_os_error() == Some(libc::EXDEV))
}

fn unloadable_message(error: &Error) -> String {
    format!("this kernel refuses its programs ({error}); {}", kernel_needed(std::env::consts::ARCH))
}

/// Before Linux 6.4, arm64 cannot attach a BPF trampoline to a function of the kernel.
fn kernel_needed(architecture: &str) -> String {
    let linux =
        if architecture == "aarch64" { "6.4 or later, which arm64 needs" } else { "5.19 or later" };
    format!("use Linux {linux}, built with CONFIG_BPF_LSM, that lets root load LSM programs")
}

/// The kernel's security modules, separated by commas, if securityfs can be read.
fn active_modules() -> Option<String> {
    Some(fs::read_to_string("/sys/kernel/security/lsm").ok()?.trim().into())
}

fn inactive_message() -> String {
    let active = active_modules().unwrap_or_else(|| "landlock".into());
    let active = active.trim_start_matches("capability,");
    format!(
        "it is not active in this kernel; put `lsm={active},bpf` on the kernel command line and reboot"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_remedy_names_the_kernel_that_the_architecture_needs() {
        assert!(kernel_needed("aarch64").starts_with("use Linux 6.4 or later"));
        assert!(kernel_needed("x86_64").starts_with("use Linux 5.19 or later"));
    }
}

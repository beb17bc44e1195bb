//! Whether the BPF LSM works on this node.
//!
//! A kernel may list it and refuse its programs, or attach them and never call them. So the only
//! evidence that counts is a denial: the canary of `bpf/guard.bpf.c`.
//!
//! "It does not work here" and "the test failed" are different answers. After the first, a task
//! runs under the other layers if they can enforce its rules. The second must stop the task.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;

use super::pins::{self, BPF_FS};
use super::programs::{Family, is_unsupported, version};
use crate::cgroup2::{Hierarchy, filesystem_type};
use crate::error::{Doing, checked};
use crate::{Error, Result};

const CANARY_COMMAND: u32 = 0x7761_736d;
const CANARY_PROGRAM: &str = "on_bpf";
const BTF: &str = "/sys/kernel/btf/vmlinux";
/// Emptied at boot, which is when the answer can change.
const MEMO_FOLDER: &str = "/run/wasmlsm";

/// What a probe leaves on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// Nothing.
    Nothing,
    /// The first programs, for the task that is about to need them; or else a memo of why there
    /// are none, since finding that out takes a second.
    Outcome,
}

/// Something that the node offers, or else what the node lacks and how to get it.
pub type Availability<T = ()> = std::result::Result<T, String>;

/// Like [`try_probe`], but a failed test reads as a node without the BPF LSM. Do not use it to
/// decide how a task is confined.
pub fn probe(keep: Keep) -> Availability {
    try_probe(keep).unwrap_or_else(|error| Err(error.to_string()))
}

/// Tests whether the BPF LSM denies what it is told to. It fails if the test itself does, for
/// example for lack of memory.
pub fn try_probe(keep: Keep) -> Result<Availability> {
    let test = || match check_node()? {
        Err(why) => Ok(Err(why)),
        Ok(()) if canary_is_denied() => Ok(Ok(())),
        Ok(()) if keep == Keep::Nothing => try_canary(),
        Ok(()) => load_or_remember(),
    };
    test().map_err(|error| {
        let remedy = "try again, or do without it by setting `bpf=off`";
        Error::refused("cannot tell whether the BPF LSM works", error.to_string(), remedy)
    })
}

/// What any of our programs need.
pub(super) fn check_node() -> Result<Availability> {
    if !rustix::process::geteuid().is_root() {
        return Ok(Err("only root can test for it; run this as root".into()));
    }
    // Otherwise the refusal that this one process gets would be remembered for the whole node.
    let effective = rustix::thread::capabilities(None).doing("read the capabilities")?.effective;
    let may_load = effective.contains(CapabilitySet::SYS_ADMIN)
        || effective.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    let why = if !may_load {
        "this process lacks CAP_SYS_ADMIN; run it with that capability".into()
    } else if Hierarchy::try_find()?.is_none() {
        "this node has no cgroup v2 hierarchy; boot with `systemd.unified_cgroup_hierarchy=1`"
            .into()
    } else if filesystem_type(Path::new(BPF_FS))? != Some(libc::BPF_FS_MAGIC) {
        format!("{BPF_FS} is not mounted; run `mount -t bpf bpf {BPF_FS}`")
    } else if !fs::exists(BTF).doing_to("look for", Path::new(BTF))? {
        format!("this kernel has no {BTF}; use one built with CONFIG_DEBUG_INFO_BTF")
    } else {
        return Ok(Ok(()));
    };
    Ok(Err(why))
}

/// Attaches the canary alone, for as long as the test takes.
fn try_canary() -> Result<Availability> {
    let links = Family::Guard.attach(|name| name == CANARY_PROGRAM, |_| None);
    match links.doing("load a BPF LSM program") {
        Ok(_attached) => Ok(canary_is_denied().then_some(()).ok_or_else(inactive)),
        Err(error) if is_unsupported(&error) => Ok(Err(unloadable(&error))),
        Err(_) if active_modules().is_some_and(|list| !list.split(',').any(|lsm| lsm == "bpf")) => {
            Ok(Err(inactive()))
        }
        Err(error) => Err(error),
    }
}

fn load_or_remember() -> Result<Availability> {
    let memo = Memo::about("bpf");
    // The lock is held until the canary has been asked, so that nobody unloads it in between.
    let pins = match pins::lock() {
        Ok(pins) => pins,
        Err(error) => return fail_unless_lacking(error),
    };
    if let Some(why) = memo.read() {
        return Ok(Err(why));
    }
    let why = match pins.ensure(Family::Guard) {
        Ok(()) if canary_is_denied() => return Ok(Ok(())),
        Ok(()) => inactive(),
        Err(error) if is_unsupported(&error) => unloadable(&error),
        Err(error) => return fail_unless_lacking(error),
    };
    memo.write(&why);
    drop(pins);
    // Pins that are left behind enforce nothing and do not change the answer.
    let _ = pins::unload();
    Ok(Err(why))
}

/// A failure to pin programs does not matter on a node where they would not work anyway.
fn fail_unless_lacking(error: Error) -> Result<Availability> {
    match try_canary() {
        Ok(Err(why)) => Ok(Err(why)),
        _ => Err(error),
    }
}

/// A file that says why the kernel does not offer some programs. It is only a cache: if it cannot
/// be read or written, the kernel is asked again.
pub(super) struct Memo(PathBuf);

impl Memo {
    pub fn about(programs: &str) -> Self {
        Self(Path::new(MEMO_FOLDER).join(format!("no-{programs}-{}", version())))
    }

    /// The final newline shows that the file was written in full.
    pub fn read(&self) -> Option<String> {
        Some(fs::read_to_string(&self.0).ok()?.strip_suffix('\n')?.into())
    }

    pub fn write(&self, why: &str) {
        let _ =
            fs::create_dir_all(MEMO_FOLDER).and_then(|()| fs::write(&self.0, format!("{why}\n")));
    }
}

fn canary_is_denied() -> bool {
    // SAFETY: the size of the attributes is 0, so the kernel reads nothing at the null pointer.
    let result = unsafe { libc::syscall(libc::SYS_bpf, CANARY_COMMAND, std::ptr::null::<u8>(), 0) };
    checked(result).is_err_and(|error| error.raw_os_error() == Some(libc::EXDEV))
}

fn unloadable(error: &Error) -> String {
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

fn inactive() -> String {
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

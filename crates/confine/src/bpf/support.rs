//! Whether the BPF LSM works on this node.
//!
//! A kernel may list it and refuse its programs, or attach them and never call them. So the only
//! evidence that counts is a denial: the canary of `bpf/guard.bpf.c`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::pins::{self, BPF_FS};
use super::programs::{Family, version, with_causes};
use crate::Error;
use crate::cgroup2::Hierarchy;
use crate::error::checked;

const CANARY_COMMAND: u32 = 0x7761_736d;
const CANARY_PROGRAM: &str = "on_bpf";
const BTF: &str = "/sys/kernel/btf/vmlinux";
/// Emptied at boot, which is when the answer can change.
pub(super) const MEMO_FOLDER: &str = "/run/wasmlsm";

/// What a probe leaves on the node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// Nothing.
    Nothing,
    /// The first programs, for the task that is about to need them; or else a memo of why there
    /// are none, since finding that out takes a second.
    Outcome,
}

/// Succeeds if the BPF LSM denies what it is told to. The error says what is missing and how to
/// get it.
pub fn probe(keep: Keep) -> Result<(), String> {
    check_node()?;
    if canary_is_denied() {
        return Ok(());
    }
    match keep {
        Keep::Nothing => {
            let links = Family::Guard.attach(|name| name == CANARY_PROGRAM, |_| None);
            let action = "load a BPF LSM program".into();
            let _attached = links
                .map_err(|error| unloadable(&Error::Os { action, error: with_causes(error) }))?;
            canary_is_denied().then_some(()).ok_or_else(inactive)
        }
        Keep::Outcome => load_or_remember(),
    }
}

/// What any of our programs need.
pub(super) fn check_node() -> Result<(), String> {
    if !rustix::process::geteuid().is_root() {
        return Err("only root can test for it; run this as root".into());
    }
    if Hierarchy::find().is_none() {
        return Err("this node has no cgroup v2 hierarchy; boot with \
                    `systemd.unified_cgroup_hierarchy=1`"
            .into());
    }
    if !rustix::fs::statfs(BPF_FS).is_ok_and(|fs| fs.f_type == libc::BPF_FS_MAGIC) {
        return Err(format!("{BPF_FS} is not mounted; run `mount -t bpf bpf {BPF_FS}`"));
    }
    if !Path::new(BTF).exists() {
        return Err(format!("this kernel has no {BTF}; use one built with CONFIG_DEBUG_INFO_BTF"));
    }
    Ok(())
}

fn load_or_remember() -> Result<(), String> {
    let memo: PathBuf = [MEMO_FOLDER, &format!("no-bpf-{}", version())].iter().collect();
    let pins = pins::lock().map_err(|error| error.to_string())?;
    if let Ok(why) = fs::read_to_string(&memo) {
        return Err(why);
    }
    let why = match pins.ensure(Family::Guard) {
        Ok(()) if canary_is_denied() => return Ok(()),
        Ok(()) => inactive(),
        Err(error) if is_forbidden(&error) => unloadable(&error),
        // It may work the next time.
        Err(error) => return Err(unloadable(&error)),
    };
    drop(pins);
    // Neither changes the answer.
    let _ = pins::unload();
    let _ = fs::create_dir_all(MEMO_FOLDER).and_then(|()| fs::write(memo, &why));
    Err(why)
}

fn canary_is_denied() -> bool {
    // SAFETY: the size of the attributes is 0, so the kernel reads nothing at the null pointer.
    let result = unsafe { libc::syscall(libc::SYS_bpf, CANARY_COMMAND, std::ptr::null::<u8>(), 0) };
    checked(result).is_err_and(|error| error.raw_os_error() == Some(libc::EXDEV))
}

pub(super) fn is_forbidden(error: &Error) -> bool {
    matches!(error, Error::Os { error, .. } if error.kind() == ErrorKind::PermissionDenied)
}

fn unloadable(error: &Error) -> String {
    format!(
        "this kernel refuses its programs ({error}); use Linux 5.19 or later, built with \
         CONFIG_BPF_LSM, that lets root load LSM programs"
    )
}

fn inactive() -> String {
    let active =
        fs::read_to_string("/sys/kernel/security/lsm").unwrap_or_else(|_| "landlock".into());
    let active = active.trim().trim_start_matches("capability,");
    format!(
        "it is not active in this kernel; put `lsm={active},bpf` on the kernel command line and reboot"
    )
}

//! Builds Landlock rulesets and restricts a process with them.
//!
//! A ruleset is built in the process that can resolve the container's paths, and is passed as a
//! file descriptor to the process that it restricts.

mod feature;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

pub use feature::Feature;
use feature::RESTRICT_SELF_TSYNC;
use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetAccess, Plan, Rights, Workload};

use crate::error::{Context, syscall_result};
use crate::{Result, mount};

/// Each Landlock file access, the policy rights that grant it, and the feature that introduced it.
const FILE_ACCESSES: [(AccessFs, Rights, Option<Feature>); 17] = [
    (AccessFs::ReadFile, Rights::READ, None),
    (AccessFs::WriteFile, Rights::WRITE.union(Rights::APPEND), None),
    (AccessFs::Execute, Rights::EXECUTE, None),
    (AccessFs::ReadDir, Rights::LIST, None),
    (AccessFs::MakeReg, Rights::MAKE_FILE, None),
    (AccessFs::MakeDir, Rights::MAKE_DIR, None),
    (AccessFs::MakeSym, Rights::MAKE_SYMLINK, None),
    (AccessFs::MakeSock, Rights::MAKE_SOCKET, None),
    (AccessFs::MakeFifo, Rights::MAKE_FIFO, None),
    (AccessFs::MakeChar, Rights::MAKE_CHAR, None),
    (AccessFs::MakeBlock, Rights::MAKE_BLOCK, None),
    (AccessFs::RemoveFile, Rights::REMOVE_FILE, None),
    (AccessFs::RemoveDir, Rights::REMOVE_DIR, None),
    (AccessFs::Refer, Rights::REFER, Some(Feature::Refer)),
    (AccessFs::Truncate, Rights::TRUNCATE, Some(Feature::Truncate)),
    (AccessFs::IoctlDev, Rights::IOCTL, Some(Feature::DeviceIoctl)),
    // A policy has no right for connecting to a socket. Any right allows it, so that a rule means
    // the same on kernels that lack this access.
    (AccessFs::ResolveUnix, Rights::all(), Some(Feature::PathSockets)),
];
const PORT_ACCESSES: [(AccessNet, Action, Protocol, Feature); 4] = [
    (AccessNet::ConnectTcp, Action::Connect, Protocol::Tcp, Feature::Tcp),
    (AccessNet::BindTcp, Action::Bind, Protocol::Tcp, Feature::Tcp),
    (AccessNet::ConnectSendUdp, Action::Connect, Protocol::Udp, Feature::Udp),
    (AccessNet::BindUdp, Action::Bind, Protocol::Udp, Feature::Udp),
];
const SCOPES: [(Scope, Feature); 2] = [
    (Scope::Signal, Feature::SignalScope),
    (Scope::AbstractUnixSocket, Feature::AbstractSocketScope),
];

/// The Landlock ABI that a plan can rely on. The error says why Landlock is unavailable and how to
/// enable it.
///
/// The result is lower than [`reported_abi`] if the kernel lacks a feature that plans rely on.
pub fn abi() -> std::result::Result<u32, String> {
    let reported = reported_abi()?;
    Ok(usable_abi(reported, &missing_features(reported)))
}

/// Lowers the `reported` ABI to the last one that has no `missing` feature that plans rely on.
fn usable_abi(reported: u32, missing: &[Feature]) -> u32 {
    let needed = missing.iter().filter(|feature| feature.is_required_by_plans());
    needed.map(|feature| feature.abi() - 1).min().unwrap_or(reported)
}

/// The features that are part of `abi` in the mainline kernel, but that this kernel lacks.
pub fn missing_features(abi: u32) -> Vec<Feature> {
    let is_missing = |feature: &Feature| feature.abi() <= abi && feature.is_unsupported();
    Feature::ALL.into_iter().filter(is_missing).collect()
}

/// The ABI version that the kernel reports. The error says why Landlock is unavailable and how to
/// enable it.
pub fn reported_abi() -> std::result::Result<u32, String> {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes a null pointer and reads no memory.
    let version = unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            std::ptr::null::<u8>(),
            0,
            CREATE_RULESET_VERSION,
        )
    };
    match syscall_result(version) {
        Ok(version) => Ok(u32::try_from(version).unwrap_or(u32::MAX)),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Err("Landlock is turned off in this kernel; add `landlock` to `lsm=` on the kernel \
                 command line and reboot"
                .into())
        }
        Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => Err(format!(
            "this kernel offers no Landlock ({error}); use Linux 5.19 or later, built with \
             CONFIG_SECURITY_LANDLOCK"
        )),
        // Landlock itself returns no other error for a version query.
        Err(error) => Err(format!(
            "a seccomp filter keeps this process from using Landlock ({error}); allow the \
             `landlock_*` calls in the profile that it runs under"
        )),
    }
}

/// Builds a ruleset that allows `grants` and the ports of `network`, and denies everything else
/// that this kernel's Landlock can deny.
pub(crate) fn ruleset<'a>(
    plan: &Plan,
    network: &NetAccess,
    grants: impl Iterator<Item = (&'a Path, Rights)>,
) -> Result<OwnedFd> {
    let reported = reported_abi().unwrap_or(plan.abi());
    // A feature that the plan relies on is used without probing, so that its absence is an error.
    let is_usable = |feature: &Feature| {
        (feature.is_required_by_plans() && feature.abi() <= plan.abi())
            || (feature.abi() <= reported && !feature.is_unsupported())
    };
    let features = (Feature::ALL.into_iter().filter(is_usable))
        .filter(|feature| *feature != Feature::PathSockets || plan.restricts_unix_sockets());
    let features = Vec::from_iter(features);
    let has = |feature: &Feature| features.contains(feature);
    let access = |rights| access_for(rights, &features);

    let ports: Vec<_> =
        (PORT_ACCESSES.iter().filter(|(.., feature)| has(feature) && !network.is_open()))
            .map(|&(access, action, protocol, _)| (access, network.ports(action, protocol)))
            .filter(|(_, ports)| !ports.is_everything())
            .collect();

    let without_paths = || -> std::result::Result<_, RulesetError> {
        let mut ruleset = Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(access(Rights::all()))?;
        for (access, _) in &ports {
            ruleset = ruleset.handle_access(*access)?;
        }
        for (scope, feature) in &SCOPES {
            if plan.workload() == Workload::Wasm && has(feature) {
                ruleset = ruleset.scope(*scope)?;
            }
        }
        let mut ruleset = ruleset.create()?;
        for (access, ports) in &ports {
            for port in ports.iter() {
                ruleset = ruleset.add_rule(NetPort::new(port, *access))?;
            }
        }
        Ok(ruleset)
    };
    let mut ruleset =
        without_paths().map_err(io::Error::other).context("make a Landlock ruleset")?;
    for (path, rights) in grants.filter(|(_, rights)| !access(*rights).is_empty()) {
        let added = ruleset.add_rule(PathBeneath::new(mount::open_path(path)?, access(rights)));
        ruleset = added.map_err(io::Error::other).path_context("add a Landlock rule for", path)?;
    }
    let unsupported = io::Error::from(io::ErrorKind::Unsupported);
    Option::<OwnedFd>::from(ruleset).ok_or(unsupported).context("make a Landlock ruleset")
}

/// Permanently restricts the calling thread, and its future children, with `ruleset`.
pub fn restrict(ruleset: BorrowedFd<'_>) -> Result<()> {
    rustix::thread::set_no_new_privs(true).context("set no_new_privs")?;
    restrict_self(ruleset, 0)
}

/// Adds `ruleset` to every thread of this process, which must already have called [`restrict`].
pub fn restrict_all_threads(ruleset: BorrowedFd<'_>) -> Result<()> {
    restrict_self(ruleset, RESTRICT_SELF_TSYNC)
}

fn restrict_self(ruleset: BorrowedFd<'_>, flags: u32) -> Result<()> {
    // SAFETY: the call takes an open file descriptor and flags, and touches no memory.
    let result =
        unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), flags) };
    syscall_result(result).map(drop).context(
        "enter Landlock (the container's seccomp profile must allow landlock_restrict_self)",
    )
}

/// The Landlock accesses that `rights` grant on a kernel that has `features`.
fn access_for(rights: Rights, features: &[Feature]) -> BitFlags<AccessFs> {
    let granted = FILE_ACCESSES.iter().filter(|(_, granting, feature)| {
        granting.intersects(rights) && feature.is_none_or(|feature| features.contains(&feature))
    });
    granted.map(|(access, ..)| *access).collect()
}

/// The policy rights that correspond to the `LANDLOCK_ACCESS_FS_*` bits in `access`.
pub(crate) fn rights_of(access: u32) -> Rights {
    let matching = FILE_ACCESSES.iter().filter(|(bit, ..)| *bit as u64 & u64::from(access) != 0);
    // Any right allows connecting to a socket, so `R` is the one to suggest to the user.
    matching.map(|(_, rights, _)| if rights.is_all() { Rights::READ } else { *rights }).collect()
}

//! The Landlock ruleset. It is built where paths can be resolved, and travels as a file descriptor.

mod feature;

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

pub use feature::Feature;
use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetAccess, Plan, Rights, Workload};

use crate::error::{Doing, checked};
use crate::{Result, mount};

/// Each access, the rights that grant it, and the feature that brought it.
const FILES: [(AccessFs, Rights, Option<Feature>); 17] = [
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
    // No flag stands for connecting, so that a rule means the same on kernels without this right.
    (AccessFs::ResolveUnix, Rights::all(), Some(Feature::PathSockets)),
];
const PORTS: [(AccessNet, Action, Protocol, Feature); 4] = [
    (AccessNet::ConnectTcp, Action::Connect, Protocol::Tcp, Feature::Tcp),
    (AccessNet::BindTcp, Action::Bind, Protocol::Tcp, Feature::Tcp),
    (AccessNet::ConnectSendUdp, Action::Connect, Protocol::Udp, Feature::Udp),
    (AccessNet::BindUdp, Action::Bind, Protocol::Udp, Feature::Udp),
];
const SCOPES: [(Scope, Feature); 2] = [
    (Scope::Signal, Feature::SignalScope),
    (Scope::AbstractUnixSocket, Feature::AbstractSocketScope),
];
/// `LANDLOCK_RESTRICT_SELF_TSYNC`.
const ALL_THREADS: u32 = 1 << 3;

/// The Landlock ABI that a plan can rely on, or why the kernel has none and how to get one.
///
/// It is below [`reported_abi`] if the kernel lacks a feature that some rule needs.
pub fn abi() -> std::result::Result<u32, String> {
    let reported = reported_abi()?;
    let needed = missing_features(reported).into_iter().filter(|feature| feature.is_in_plans());
    Ok(needed.map(|feature| feature.abi() - 1).min().unwrap_or(reported))
}

/// The features that belong to `abi`, and which this kernel does not have.
pub fn missing_features(abi: u32) -> Vec<Feature> {
    let is_missing = |feature: &Feature| feature.abi() <= abi && feature.is_refused();
    Feature::ALL.into_iter().filter(is_missing).collect()
}

/// The ABI that the kernel says it has, or why it has none and how to get one.
pub fn reported_abi() -> std::result::Result<u32, String> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes a null pointer and reads no memory.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0, ASK_VERSION)
    };
    match checked(version) {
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
        // The kernel itself gives no other error for this question.
        Err(error) => Err(format!(
            "a seccomp filter keeps this process from using Landlock ({error}); allow the \
             `landlock_*` calls in the profile that it runs under"
        )),
    }
}

/// A ruleset that gives `grants` and the ports of `network`, and denies all else that the kernel can.
pub(crate) fn ruleset<'a>(
    plan: &Plan,
    network: &NetAccess,
    grants: impl Iterator<Item = (&'a Path, Rights)>,
) -> Result<OwnedFd> {
    let reported = reported_abi().unwrap_or(plan.abi());
    // What the plan relies on is used without asking, so that a kernel without it is an error.
    let is_usable = |feature: &Feature| {
        (feature.is_in_plans() && feature.abi() <= plan.abi())
            || (feature.abi() <= reported && !feature.is_refused())
    };
    let features = (Feature::ALL.into_iter().filter(is_usable))
        .filter(|feature| *feature != Feature::PathSockets || plan.restricts_unix_sockets());
    let features = Vec::from_iter(features);
    let has = |feature: &Feature| features.contains(feature);
    let access = |rights: Rights| -> BitFlags<AccessFs> {
        let granted = FILES.iter().filter(|(_, granting, feature)| {
            granting.intersects(rights) && feature.as_ref().is_none_or(has)
        });
        granted.map(|(access, ..)| *access).collect()
    };

    let ports: Vec<_> = (PORTS.iter().filter(|(.., feature)| has(feature) && !network.is_open()))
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
    let mut ruleset = without_paths().map_err(io::Error::other).doing("make a Landlock ruleset")?;
    for (path, rights) in grants.filter(|(_, rights)| !access(*rights).is_empty()) {
        let added = ruleset.add_rule(PathBeneath::new(mount::pin(path)?, access(rights)));
        ruleset = added.map_err(io::Error::other).doing_to("add a Landlock rule for", path)?;
    }
    let absent = io::Error::from(io::ErrorKind::Unsupported);
    Option::<OwnedFd>::from(ruleset).ok_or(absent).doing("make a Landlock ruleset")
}

/// Puts the calling thread, and all that it starts, under `ruleset` for good.
pub fn restrict(ruleset: BorrowedFd<'_>) -> Result<()> {
    rustix::thread::set_no_new_privs(true).doing("give up gaining privileges")?;
    enter(ruleset, 0)
}

/// Puts every thread of this process, which is under a ruleset already, under a further one.
pub fn restrict_all_threads(ruleset: BorrowedFd<'_>) -> Result<()> {
    enter(ruleset, ALL_THREADS)
}

fn enter(ruleset: BorrowedFd<'_>, flags: u32) -> Result<()> {
    // SAFETY: the call takes an open file descriptor and flags, and touches no memory.
    let result =
        unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), flags) };
    checked(result)
        .map(drop)
        .doing("enter Landlock (the container's seccomp profile must allow landlock_restrict_self)")
}

/// The rights for which Landlock has the bits `access`.
pub(crate) fn rights_of(access: u32) -> Rights {
    let held = FILES.iter().filter(|(own, ..)| *own as u64 & u64::from(access) != 0);
    // Any right allows connecting to a socket, and `R` is the one to suggest.
    held.map(|(_, rights, _)| if rights.is_all() { Rights::READ } else { *rights }).collect()
}

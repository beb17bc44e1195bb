//! The Landlock ruleset. It is built where paths can be resolved, and travels as a file descriptor.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use landlock::{
    AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetAccess, Plan, Rights, Workload};

use crate::error::{Doing, checked};
use crate::{Result, mount};

/// Each access, the rights that grant it, and the ABI that brought it.
const FILES: [(AccessFs, Rights, u32); 16] = [
    (AccessFs::ReadFile, Rights::READ, 1),
    (AccessFs::WriteFile, Rights::WRITE.union(Rights::APPEND), 1),
    (AccessFs::Execute, Rights::EXECUTE, 1),
    (AccessFs::ReadDir, Rights::LIST, 1),
    (AccessFs::MakeReg, Rights::MAKE_FILE, 1),
    (AccessFs::MakeDir, Rights::MAKE_DIR, 1),
    (AccessFs::MakeSym, Rights::MAKE_SYMLINK, 1),
    (AccessFs::MakeSock, Rights::MAKE_SOCKET, 1),
    (AccessFs::MakeFifo, Rights::MAKE_FIFO, 1),
    (AccessFs::MakeChar, Rights::MAKE_CHAR, 1),
    (AccessFs::MakeBlock, Rights::MAKE_BLOCK, 1),
    (AccessFs::RemoveFile, Rights::REMOVE_FILE, 1),
    (AccessFs::RemoveDir, Rights::REMOVE_DIR, 1),
    (AccessFs::Refer, Rights::REFER, 2),
    (AccessFs::Truncate, Rights::TRUNCATE, 3),
    (AccessFs::IoctlDev, Rights::IOCTL, 5),
];
const PORTS: [(AccessNet, Action, Protocol, u32); 4] = [
    (AccessNet::ConnectTcp, Action::Connect, Protocol::Tcp, 4),
    (AccessNet::BindTcp, Action::Bind, Protocol::Tcp, 4),
    (AccessNet::ConnectSendUdp, Action::Connect, Protocol::Udp, 10),
    (AccessNet::BindUdp, Action::Bind, Protocol::Udp, 10),
];
const ABI_SCOPES: u32 = 6;

/// The kernel's Landlock ABI, or why it has none and how to get one.
pub fn abi() -> std::result::Result<u32, String> {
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
    let abi = plan.abi();
    let access = |rights: Rights| -> BitFlags<AccessFs> {
        let held = FILES.iter().filter(|(_, own, since)| own.intersects(rights) && *since <= abi);
        held.map(|(access, ..)| *access).collect()
    };

    let ports: Vec<_> = (PORTS.iter().filter(|(.., since)| *since <= abi && !network.is_open()))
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
        if plan.workload() == Workload::Wasm && abi >= ABI_SCOPES {
            ruleset = ruleset.scope(Scope::Signal | Scope::AbstractUnixSocket)?;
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
    const ALL_THREADS: u32 = 1 << 3;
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
    held.map(|(_, rights, _)| *rights).collect()
}

//! Landlock's features, each of which is asked of the kernel.
//!
//! The ABI number is not enough, because a distribution may backport part of an ABI and report the
//! whole of it. RHEL 9.7 reports ABI 6 and has no signal scope.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use landlock::{AccessFs, AccessNet, Scope};

use super::ALL_THREADS;
use crate::error::checked;

/// Something that Landlock has gained since its first ABI.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Moving and linking files between directories.
    Refer,
    /// Truncating files.
    Truncate,
    /// TCP ports.
    Tcp,
    /// The ioctls of devices.
    DeviceIoctl,
    /// Abstract unix sockets of other domains.
    AbstractSocketScope,
    /// Signals to other domains.
    SignalScope,
    /// Restricting every thread of a process at once.
    AllThreads,
    /// Connecting to path-named unix sockets.
    PathSockets,
    /// UDP ports.
    Udp,
}

impl Feature {
    pub(super) const ALL: [Self; 9] = [
        Self::Refer,
        Self::Truncate,
        Self::Tcp,
        Self::DeviceIoctl,
        Self::AbstractSocketScope,
        Self::SignalScope,
        Self::AllThreads,
        Self::PathSockets,
        Self::Udp,
    ];

    /// What messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Refer => "the refer right",
            Self::Truncate => "the truncate right",
            Self::Tcp => "TCP ports",
            Self::DeviceIoctl => "the ioctl right",
            Self::AbstractSocketScope => "the abstract socket scope",
            Self::SignalScope => "the signal scope",
            Self::AllThreads => "thread synchronization",
            Self::PathSockets => "the unix socket right",
            Self::Udp => "UDP ports",
        }
    }

    /// The ABI that brought it to the mainline kernel.
    pub(super) fn abi(self) -> u32 {
        match self {
            Self::Refer => 2,
            Self::Truncate => 3,
            Self::Tcp => 4,
            Self::DeviceIoctl => 5,
            Self::AbstractSocketScope | Self::SignalScope => 6,
            Self::AllThreads => 8,
            Self::PathSockets => 9,
            Self::Udp => 10,
        }
    }

    /// Whether a plan counts on it to enforce a rule. The others are used where they exist.
    pub(super) fn is_in_plans(self) -> bool {
        !matches!(self, Self::AbstractSocketScope | Self::SignalScope | Self::PathSockets)
    }

    /// Whether the kernel says that it does not know the feature. Any other error, such as a lack
    /// of memory, is no reason to do without it.
    pub(super) fn is_refused(self) -> bool {
        let answer = match self {
            Self::Refer => try_ruleset(AccessFs::Refer as u64, 0, 0),
            Self::Truncate => try_ruleset(AccessFs::Truncate as u64, 0, 0),
            Self::DeviceIoctl => try_ruleset(AccessFs::IoctlDev as u64, 0, 0),
            Self::PathSockets => try_ruleset(AccessFs::ResolveUnix as u64, 0, 0),
            Self::Tcp => try_ruleset(0, (AccessNet::BindTcp | AccessNet::ConnectTcp).bits(), 0),
            Self::Udp => try_ruleset(0, (AccessNet::BindUdp | AccessNet::ConnectSendUdp).bits(), 0),
            Self::AbstractSocketScope => try_ruleset(0, 0, Scope::AbstractUnixSocket as u64),
            Self::SignalScope => try_ruleset(0, 0, Scope::Signal as u64),
            Self::AllThreads => try_all_threads(),
        };
        // EINVAL is for an unknown bit, and E2BIG for an unknown field.
        answer.is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EINVAL | libc::E2BIG)))
    }
}

/// Makes a ruleset that handles these bits, and drops it.
fn try_ruleset(files: u64, network: u64, scopes: u64) -> io::Result<()> {
    let attributes = [files, network, scopes];
    let size = size_of_val(&attributes);
    // SAFETY: the array has the layout of `landlock_ruleset_attr`, and the kernel reads `size` bytes.
    let made =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, attributes.as_ptr(), size, 0) };
    let ruleset = RawFd::try_from(checked(made)?).map_err(io::Error::other)?;
    // SAFETY: the kernel has just opened this descriptor, so nothing else owns it.
    drop(unsafe { OwnedFd::from_raw_fd(ruleset) });
    Ok(())
}

/// The kernel checks the flags before the descriptor, so a call without one restricts nothing.
fn try_all_threads() -> io::Result<()> {
    let ask = || {
        // SAFETY: the call takes two integers, and touches no memory.
        checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, -1, ALL_THREADS) })
            .map(drop)
    };
    match ask() {
        // An unprivileged caller needs `no_new_privs`, which cannot be unset but ends with its thread.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
            let thread = std::thread::Builder::new().spawn(move || {
                rustix::thread::set_no_new_privs(true)?;
                ask()
            });
            thread?.join().unwrap_or(Err(error))
        }
        answer => answer,
    }
}

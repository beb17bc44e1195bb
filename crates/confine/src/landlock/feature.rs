//! Probes the kernel for each Landlock feature.
//!
//! The ABI number is not enough, because a distribution may backport part of an ABI and report the
//! whole of it. RHEL 9.7 reports ABI 6 and has no signal scope.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use landlock::{AccessFs, AccessNet, Scope};

use crate::error::syscall_result;

/// The flag of `landlock_restrict_self` that restricts every thread of the process.
pub(super) const RESTRICT_SELF_TSYNC: u32 = 1 << 3;

/// A feature that was added to Landlock after its first ABI.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// Renaming and hard-linking files across directories.
    Refer,
    /// Truncating files.
    Truncate,
    /// Rules for TCP ports.
    Tcp,
    /// Calling `ioctl` on devices.
    DeviceIoctl,
    /// Connecting to abstract unix sockets outside the Landlock domain.
    AbstractSocketScope,
    /// Sending signals outside the Landlock domain.
    SignalScope,
    /// Restricting every thread of a process at once.
    AllThreads,
    /// Connecting to path-named unix sockets.
    PathSockets,
    /// Rules for UDP ports.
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

    /// The feature's name in messages.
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

    /// The ABI that introduced the feature in the mainline kernel.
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

    /// Whether a plan relies on the feature to enforce a rule. The other features are only used
    /// where the kernel has them.
    pub(super) fn is_required_by_plans(self) -> bool {
        !matches!(self, Self::AbstractSocketScope | Self::SignalScope | Self::PathSockets)
    }

    /// Whether the kernel rejects the feature as unknown. Any other error, such as `ENOMEM`, does
    /// not count, because it must not weaken the sandbox.
    pub(super) fn is_unsupported(self) -> bool {
        let result = match self {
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
        // The kernel returns EINVAL for an unknown bit, and E2BIG for an unknown field.
        result.is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EINVAL | libc::E2BIG)))
    }
}

/// Creates a ruleset that handles these access bits, and closes it again.
fn try_ruleset(files: u64, network: u64, scopes: u64) -> io::Result<()> {
    let attributes = [files, network, scopes];
    let size = size_of_val(&attributes);
    // SAFETY: the array has the layout of `landlock_ruleset_attr`, and the kernel reads `size` bytes.
    let created =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, attributes.as_ptr(), size, 0) };
    let ruleset = RawFd::try_from(syscall_result(created)?).map_err(io::Error::other)?;
    // SAFETY: the kernel has just opened this descriptor, so nothing else owns it.
    drop(unsafe { OwnedFd::from_raw_fd(ruleset) });
    Ok(())
}

/// Probes for [`RESTRICT_SELF_TSYNC`]. The kernel checks the flags before the descriptor, so a call
/// with an invalid descriptor gives the answer and restricts nothing.
fn try_all_threads() -> io::Result<()> {
    let probe = || {
        // SAFETY: the call takes two integers, and touches no memory.
        syscall_result(unsafe {
            libc::syscall(libc::SYS_landlock_restrict_self, -1, RESTRICT_SELF_TSYNC)
        })
        .map(drop)
    };
    match probe() {
        // An unprivileged caller needs `no_new_privs`. That flag cannot be cleared, so it is set on
        // a temporary thread.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
            let thread = std::thread::Builder::new().spawn(move || {
                rustix::thread::set_no_new_privs(true)?;
                probe()
            });
            thread?.join().unwrap_or(Err(error))
        }
        result => result,
    }
}

//! Lists the system calls on files, and says what each does and which arguments are its paths.

use libc::*;
use wasmlsm_confine::bpf::failed_calls::{CallKind, PathArguments};

use self::Action::*;
use self::Flags::*;

// The `libc` crate does not define these numbers for every architecture.
const RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
const FCHMODAT2: c_long = 452;
const SETXATTRAT: c_long = 463;
const REMOVEXATTRAT: c_long = 466;

/// What a call does to its file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Open,
    Execute,
    /// The flags are the mode of the new file.
    Create,
    Remove,
    Rename,
    Link,
    Truncate,
    SetTimes,
    SetAttributes,
    Ioctl,
    /// Reading a file's metadata, which needs no rule.
    Lookup,
    /// Creating a unix socket.
    Bind,
    Connect,
}

#[derive(Debug, Clone, Copy)]
pub enum Flags {
    /// The call has no flags, and behaves as its more general variant does with these.
    Fixed(c_int),
    /// The index of the argument.
    Argument(usize),
}

#[derive(Debug, Clone, Copy)]
pub struct Signature {
    pub number: c_long,
    pub action: Action,
    pub flags: Flags,
    pub paths: &'static [PathArguments],
}

const fn name(index: u8) -> PathArguments {
    PathArguments { directory: None, name: Some(index) }
}

/// A directory descriptor, which a name follows.
const fn at(index: u8) -> PathArguments {
    PathArguments { directory: Some(index), name: Some(index + 1) }
}

const DESCRIPTOR: PathArguments = PathArguments { directory: Some(0), name: None };
const NONE: Flags = Fixed(0);
const NO_FOLLOW: Flags = Fixed(AT_SYMLINK_NOFOLLOW);
const DIRECTORY: Flags = Fixed(S_IFDIR.cast_signed());
const SYMLINK: Flags = Fixed(S_IFLNK.cast_signed());

type Row = (c_long, Action, Flags, &'static [PathArguments]);

const CALLS: &[Row] = &[
    (SYS_openat, Open, Argument(2), &[at(0)]),
    (SYS_openat2, Open, Argument(2), &[at(0)]),
    (SYS_execve, Execute, NONE, &[name(0)]),
    (SYS_execveat, Execute, Argument(4), &[at(0)]),
    (SYS_mkdirat, Create, DIRECTORY, &[at(0)]),
    (SYS_mknodat, Create, Argument(2), &[at(0)]),
    (SYS_symlinkat, Create, SYMLINK, &[at(1)]),
    (SYS_unlinkat, Remove, Argument(2), &[at(0)]),
    (RENAMEAT, Rename, NONE, &[at(0), at(2)]),
    (SYS_renameat2, Rename, Argument(4), &[at(0), at(2)]),
    (SYS_linkat, Link, Argument(4), &[at(0), at(2)]),
    (SYS_truncate, Truncate, NONE, &[name(0)]),
    (SYS_utimensat, SetTimes, Argument(3), &[at(0)]),
    (SYS_fchmod, SetAttributes, NONE, &[DESCRIPTOR]),
    (SYS_fchmodat, SetAttributes, NONE, &[at(0)]),
    (FCHMODAT2, SetAttributes, Argument(3), &[at(0)]),
    (SYS_fchown, SetAttributes, NONE, &[DESCRIPTOR]),
    (SYS_fchownat, SetAttributes, Argument(4), &[at(0)]),
    (SYS_setxattr, SetAttributes, NONE, &[name(0)]),
    (SYS_lsetxattr, SetAttributes, NO_FOLLOW, &[name(0)]),
    (SYS_fsetxattr, SetAttributes, NONE, &[DESCRIPTOR]),
    (SETXATTRAT, SetAttributes, Argument(2), &[at(0)]),
    (SYS_removexattr, SetAttributes, NONE, &[name(0)]),
    (SYS_lremovexattr, SetAttributes, NO_FOLLOW, &[name(0)]),
    (SYS_fremovexattr, SetAttributes, NONE, &[DESCRIPTOR]),
    (REMOVEXATTRAT, SetAttributes, Argument(2), &[at(0)]),
    (SYS_ioctl, Ioctl, NONE, &[DESCRIPTOR]),
    (SYS_newfstatat, Lookup, Argument(3), &[at(0)]),
    (SYS_statx, Lookup, Argument(2), &[at(0)]),
    (SYS_faccessat, Lookup, NONE, &[at(0)]),
    (SYS_faccessat2, Lookup, Argument(3), &[at(0)]),
    (SYS_readlinkat, Lookup, NO_FOLLOW, &[at(0)]),
    (SYS_chdir, Lookup, NONE, &[name(0)]),
    (SYS_bind, Bind, NONE, &[name(1)]),
    (SYS_connect, Connect, NONE, &[name(1)]),
];

/// The older variants, which arm64 does not have.
#[cfg(target_arch = "x86_64")]
const LEGACY_CALLS: &[Row] = &[
    (SYS_open, Open, Argument(1), &[name(0)]),
    (SYS_creat, Open, Fixed(O_CREAT | O_WRONLY | O_TRUNC), &[name(0)]),
    (SYS_mkdir, Create, DIRECTORY, &[name(0)]),
    (SYS_mknod, Create, Argument(1), &[name(0)]),
    (SYS_symlink, Create, SYMLINK, &[name(1)]),
    (SYS_unlink, Remove, NONE, &[name(0)]),
    (SYS_rmdir, Remove, Fixed(AT_REMOVEDIR), &[name(0)]),
    (SYS_rename, Rename, NONE, &[name(0), name(1)]),
    (SYS_link, Link, NONE, &[name(0), name(1)]),
    (SYS_utime, SetTimes, NONE, &[name(0)]),
    (SYS_utimes, SetTimes, NONE, &[name(0)]),
    (SYS_futimesat, SetTimes, NONE, &[at(0)]),
    (SYS_chmod, SetAttributes, NONE, &[name(0)]),
    (SYS_chown, SetAttributes, NONE, &[name(0)]),
    (SYS_lchown, SetAttributes, NO_FOLLOW, &[name(0)]),
    (SYS_stat, Lookup, NONE, &[name(0)]),
    (SYS_lstat, Lookup, NO_FOLLOW, &[name(0)]),
    (SYS_access, Lookup, NONE, &[name(0)]),
    (SYS_readlink, Lookup, NO_FOLLOW, &[name(0)]),
];
#[cfg(not(target_arch = "x86_64"))]
const LEGACY_CALLS: &[Row] = &[];

impl Signature {
    pub fn all() -> impl Iterator<Item = Self> {
        let rows = CALLS.iter().chain(LEGACY_CALLS);
        rows.map(|&(number, action, flags, paths)| Self { number, action, flags, paths })
    }

    pub fn of(number: c_long) -> Option<Self> {
        Self::all().find(|signature| signature.number == number)
    }

    pub fn kind(self) -> CallKind {
        match self.action {
            Open if self.number == SYS_openat2 => CallKind::OpenHow,
            Open => CallKind::Open,
            Bind | Connect => CallKind::SocketAddress,
            _ => CallKind::Plain,
        }
    }
}

/// The calls that a mount can make fail.
pub fn failing_calls() -> impl Iterator<Item = (c_long, CallKind, &'static [PathArguments])> {
    let signatures = Signature::all().filter(|signature| signature.action != Ioctl);
    signatures.map(|signature| (signature.number, signature.kind(), signature.paths))
}

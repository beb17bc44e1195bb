//! One report of `bpf/watch.bpf.c`, as `bpf/maps.h` lays it out.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{IpcKind, Protocol};
use wasmlsm_policy::{FileKind, FileOp, NetOp, Rights};
use zerocopy::FromBytes;

use super::layout::{IPC_KINDS, SightHead};

/// `enum sight_kind`
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    Use,
    Create,
    Remove,
    Rename,
    Link,
    OpenByName,
    Landlock,
    Net(NetOp),
    Ipc,
}

const KINDS: [Kind; 11] = [
    Kind::Use,
    Kind::Create,
    Kind::Remove,
    Kind::Rename,
    Kind::Link,
    Kind::OpenByName,
    Kind::Landlock,
    Kind::Net(NetOp::Connect),
    Kind::Net(NetOp::Bind),
    Kind::Net(NetOp::Listen),
    Kind::Ipc,
];

/// Something that a task did or tried.
#[derive(Debug, Clone)]
pub struct Sight {
    pub(super) key: u64,
    /// How the kernel refused it, if it did.
    pub error: Option<i32>,
    /// What it was.
    pub seen: Seen,
}

/// What a [`Sight`] is of.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub enum Seen {
    File(FileSight),
    Net(NetOp, Protocol, SocketAddr),
    Ipc(IpcKind),
}

/// A file operation, by its paths in the task's mount namespace.
#[derive(Debug, Clone)]
pub struct FileSight {
    kind: Kind,
    path: PathBuf,
    to: PathBuf,
    detail: u32,
    more: u32,
}

impl Sight {
    /// `None` for what no rule is about, such as an address of another family.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (SightHead { key, kind, error, detail, more }, rest) =
            SightHead::read_from_prefix(bytes).ok()?;
        let seen = match *KINDS.get(usize::try_from(kind).ok()?)? {
            Kind::Ipc => Seen::Ipc(IPC_KINDS.iter().find(|(_, flag)| *flag == detail)?.0),
            Kind::Net(operation) => {
                let protocols =
                    [(libc::IPPROTO_TCP, Protocol::Tcp), (libc::IPPROTO_UDP, Protocol::Udp)];
                let (_, protocol) =
                    protocols.into_iter().find(|(own, _)| own.cast_unsigned() == detail)?;
                Seen::Net(operation, protocol, address(rest)?)
            }
            kind => {
                let mut names = rest.split(|byte| *byte == 0).map(OsStr::from_bytes);
                let mut path = take_path(&mut names);
                if kind == Kind::OpenByName {
                    path = wasmlsm_policy::path::absolute(&path, names.next()?.as_ref());
                }
                // Such a file has no name, and takes its rights from the folder.
                if matches!(kind, Kind::Use)
                    && more.cast_signed() & libc::O_TMPFILE == libc::O_TMPFILE
                {
                    path.pop();
                }
                Seen::File(FileSight { kind, path, to: take_path(&mut names), detail, more })
            }
        };
        Some(Self { key, error: (error != 0).then_some(error.cast_signed()), seen })
    }
}

fn take_path<'a>(names: &mut impl Iterator<Item = &'a OsStr>) -> PathBuf {
    let innermost_first: Vec<_> = names.take_while(|name| !name.is_empty()).collect();
    [OsStr::new("/")].into_iter().chain(innermost_first.into_iter().rev()).collect()
}

fn address(sockaddr: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(*sockaddr.get(2..)?.first_chunk()?);
    let ip = match i32::from(u16::from_ne_bytes(*sockaddr.first_chunk()?)) {
        libc::AF_INET => IpAddr::from(*sockaddr.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*sockaddr.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port))
}

impl FileSight {
    /// The operation. `to_append` says which right opening a path to append takes.
    pub fn operation(&self, to_append: impl Fn(&Path) -> Rights) -> FileOp<'_> {
        let (path, to, kind) = (&*self.path, &*self.to, FileKind::from_mode(self.detail));
        let used =
            |rights: Rights| match rights & (Rights::WRITE | Rights::APPEND) == Rights::APPEND {
                true => (rights - Rights::APPEND) | to_append(path),
                false => rights,
            };
        match self.kind {
            Kind::Create => FileOp::Create { path, kind, rights: Rights::empty() },
            Kind::Remove => FileOp::Remove { path, kind },
            Kind::Link => FileOp::Link { from: path, to, kind },
            Kind::Rename => {
                let replaces = (self.more != 0).then(|| FileKind::from_mode(self.more));
                FileOp::Rename { from: path, to, kind, replaces }
            }
            Kind::OpenByName => {
                let has = |flag: i32| self.more.cast_signed() & flag == flag;
                let mut rights = if has(libc::O_APPEND) { to_append(path) } else { Rights::WRITE };
                rights.set(Rights::READ, has(libc::O_RDWR));
                match has(libc::O_CREAT) {
                    true => FileOp::Create { path, kind: FileKind::Regular, rights },
                    false => FileOp::Use { path, rights },
                }
            }
            Kind::Landlock => FileOp::Use { path, rights: crate::landlock::rights_of(self.detail) },
            _ => FileOp::Use { path, rights: used(Rights::from_bits_truncate(self.detail)) },
        }
    }
}

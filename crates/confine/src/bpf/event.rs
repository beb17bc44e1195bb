//! Parses the events that `bpf/watch.bpf.c` sends, whose layout `bpf/maps.h` defines.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{IpcKind, Protocol};
use wasmlsm_policy::{FileKind, FileOp, NetOp, Rights};
use zerocopy::FromBytes;

use super::layout::{EventHeader, IPC_KINDS};

/// The Rust form of `enum event_kind`.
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

/// The kinds in the order of their values in C.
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

/// An operation that a task performed or attempted, as the kernel reported it.
#[derive(Debug, Clone)]
pub struct KernelEvent {
    /// The hash under which the kernel counts repeats of this event.
    pub(super) key: u64,
    /// The errno with which the kernel denied the operation, or `None` if it was allowed.
    pub error: Option<i32>,
    /// The operation.
    pub seen: KernelOperation,
}

/// The operation that a [`KernelEvent`] reports.
#[derive(Debug, Clone)]
pub enum KernelOperation {
    /// An operation on a file.
    File(FileEvent),
    /// A `connect`, `bind` or `listen`, with its protocol and address.
    Net(NetOp, Protocol, SocketAddr),
    /// An attempt to communicate with another process.
    Ipc(IpcKind),
}

/// A file operation, with its paths in the task's mount namespace.
#[derive(Debug, Clone)]
pub struct FileEvent {
    kind: Kind,
    path: PathBuf,
    /// The destination of a rename or a hard link.
    to: PathBuf,
    /// The meaning of `detail` and `extra` depends on `kind`; see `enum event_kind`.
    detail: u32,
    extra: u32,
}

impl KernelEvent {
    /// Returns `None` for an event that no rule can match, such as an address of another family.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let (EventHeader { key, kind, error, detail, extra }, rest) =
            EventHeader::read_from_prefix(bytes).ok()?;
        let seen = match *KINDS.get(usize::try_from(kind).ok()?)? {
            Kind::Ipc => {
                KernelOperation::Ipc(IPC_KINDS.iter().find(|(_, flag)| *flag == detail)?.0)
            }
            Kind::Net(operation) => {
                let protocols =
                    [(libc::IPPROTO_TCP, Protocol::Tcp), (libc::IPPROTO_UDP, Protocol::Udp)];
                let (_, protocol) =
                    protocols.into_iter().find(|(number, _)| number.cast_unsigned() == detail)?;
                KernelOperation::Net(operation, protocol, address(rest)?)
            }
            kind => {
                let mut names = rest.split(|byte| *byte == 0).map(OsStr::from_bytes);
                let mut path = take_path(&mut names);
                if kind == Kind::OpenByName {
                    path = wasmlsm_policy::path::absolute(&path, names.next()?.as_ref());
                }
                // An `O_TMPFILE` file has no name, so the rights of its directory apply.
                if matches!(kind, Kind::Use)
                    && extra.cast_signed() & libc::O_TMPFILE == libc::O_TMPFILE
                {
                    path.pop();
                }
                KernelOperation::File(FileEvent {
                    kind,
                    path,
                    to: take_path(&mut names),
                    detail,
                    extra,
                })
            }
        };
        Some(Self { key, error: (error != 0).then_some(error.cast_signed()), seen })
    }
}

/// Reads one path, whose components come innermost first and end with an empty one.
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

impl FileEvent {
    /// The operation in the policy's terms. `right_to_append` returns the right that is needed to
    /// open a path for appending.
    pub fn operation(&self, right_to_append: impl Fn(&Path) -> Rights) -> FileOp<'_> {
        let (path, to, kind) = (&*self.path, &*self.to, FileKind::from_mode(self.detail));
        let used =
            |rights: Rights| match rights & (Rights::WRITE | Rights::APPEND) == Rights::APPEND {
                true => (rights - Rights::APPEND) | right_to_append(path),
                false => rights,
            };
        match self.kind {
            Kind::Create => FileOp::Create { path, kind, rights: Rights::empty() },
            Kind::Remove => FileOp::Remove { path, kind },
            Kind::Link => FileOp::Link { from: path, to, kind },
            Kind::Rename => {
                let replaces = (self.extra != 0).then(|| FileKind::from_mode(self.extra));
                FileOp::Rename { from: path, to, kind, replaces }
            }
            Kind::OpenByName => {
                let has = |flag: i32| self.extra.cast_signed() & flag == flag;
                let mut rights =
                    if has(libc::O_APPEND) { right_to_append(path) } else { Rights::WRITE };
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

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    /// The value of an enumerator of `enum event_kind`. The compiler leaves that enum out of the
    /// BTF, so it is read from the header.
    fn c_value(name: &str) -> u32 {
        let lines = include_str!("../../../../bpf/maps.h").lines().map(str::trim);
        let mut enumerators = lines.filter(|line| line.starts_with("EVENT_"));
        let position = enumerators.position(|line| line.starts_with(&format!("{name},")));
        position.unwrap().try_into().unwrap()
    }

    fn parse(kind: u32, detail: u32, extra: i32, data: &[u8]) -> Option<KernelOperation> {
        let header = EventHeader { key: 1, kind, error: 13, detail, extra: extra.cast_unsigned() };
        KernelEvent::parse(&[header.as_bytes(), data].concat()).map(|event| event.seen)
    }

    fn parse_file(kind: u32, detail: u32, extra: i32, data: &[u8]) -> FileEvent {
        match parse(kind, detail, extra, data) {
            Some(KernelOperation::File(event)) => event,
            other => panic!("{other:?} is not a file event"),
        }
    }

    #[test]
    fn a_rename_has_two_paths_whose_components_arrive_innermost_first() {
        let data = b"old\0data\0\0new\0sub\0data\0\0";
        let event = parse_file(c_value("EVENT_RENAME"), libc::S_IFDIR, 0, data);
        let FileOp::Rename { from, to, kind, replaces } = event.operation(|_| Rights::WRITE) else {
            panic!("{event:?} is not a rename");
        };
        assert_eq!([from, to], ["/data/old", "/data/sub/new"].map(Path::new));
        assert_eq!((kind, replaces), (FileKind::Dir, None));
    }

    #[test]
    fn an_open_on_a_read_only_mount_is_resolved_against_its_directory() {
        let flags = libc::O_RDWR | libc::O_CREAT | libc::O_APPEND;
        let event = parse_file(c_value("EVENT_OPEN_BY_NAME"), 0, flags, b"app\0\0logs/today\0");
        let FileOp::Create { path, rights, .. } = event.operation(|_| Rights::APPEND) else {
            panic!("{event:?} does not create a file");
        };
        assert_eq!((path, rights), (Path::new("/app/logs/today"), Rights::READ | Rights::APPEND));
    }

    #[test]
    fn a_complete_ip_address_is_parsed_and_any_other_is_ignored() {
        let connect = |family: i32, rest: &[u8]| {
            let family = u16::try_from(family).unwrap().to_ne_bytes();
            let tcp = libc::IPPROTO_TCP.cast_unsigned();
            parse(c_value("EVENT_CONNECT"), tcp, 0, &[&family, rest].concat())
        };
        let port_and_ip = [1, 187, 10, 0, 0, 1];
        assert!(matches!(
            connect(libc::AF_INET, &port_and_ip),
            Some(KernelOperation::Net(NetOp::Connect, Protocol::Tcp, address))
                if address.to_string() == "10.0.0.1:443"
        ));
        assert!(connect(libc::AF_INET6, &port_and_ip).is_none());
        assert!(connect(libc::AF_UNIX, &port_and_ip).is_none());
    }
}

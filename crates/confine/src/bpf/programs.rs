//! The compiled programs, by hook family. A family costs the node nothing until a task needs it.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::LazyLock;

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Func;
use libbpf_rs::{Link, Object, ObjectBuilder};
use sha2::{Digest, Sha256};

use crate::Error;

/// Hooks that not every kernel has, and without which their family is whole there.
const OPTIONAL: [(&str, &str); 4] = [
    ("lsm/file_truncate", "bpf_lsm_file_truncate"),
    ("fexit/security_file_truncate", "security_file_truncate"),
    ("fexit/do_filp_open", "do_filp_open"),
    ("fexit/do_file_open", "do_file_open"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Guard,
    Net,
    File,
    Ipc,
    WatchFile,
    WatchNet,
    WatchIpc,
    WatchLandlock,
}

/// What the pins of this build are called: a hash of its programs.
pub fn version() -> &'static str {
    static VERSION: LazyLock<String> = LazyLock::new(|| {
        let hash =
            Family::ALL.iter().fold(Sha256::new(), |hash, own| hash.chain_update(own.object()));
        format!("v-{:.12x}", hash.finalize())
    });
    &VERSION
}

impl Family {
    /// Those that enforce.
    pub const LSM: [Self; 4] = [Self::Guard, Self::Net, Self::File, Self::Ipc];
    /// One for each object.
    pub const ALL: [Self; 5] = [Self::Guard, Self::Net, Self::File, Self::Ipc, Self::WatchFile];

    pub fn name(self) -> &'static str {
        match self {
            Self::Guard => "guard",
            Self::Net => "net",
            Self::File => "file",
            Self::Ipc => "ipc",
            Self::WatchFile => "watch-file",
            Self::WatchNet => "watch-net",
            Self::WatchIpc => "watch-ipc",
            Self::WatchLandlock => "watch-landlock",
        }
    }

    /// The name of the source in `bpf/`, without `.bpf.c`, that has this family's programs.
    pub fn source(self) -> &'static str {
        if Self::LSM.contains(&self) { self.name() } else { "watch" }
    }

    pub fn object(self) -> &'static [u8] {
        match self {
            Self::Guard => include_bytes!(concat!(env!("OUT_DIR"), "/guard.o")),
            Self::Net => include_bytes!(concat!(env!("OUT_DIR"), "/net.o")),
            Self::File => include_bytes!(concat!(env!("OUT_DIR"), "/file.o")),
            Self::Ipc => include_bytes!(concat!(env!("OUT_DIR"), "/ipc.o")),
            _ => include_bytes!(concat!(env!("OUT_DIR"), "/watch.o")),
        }
    }

    /// Loads and attaches the programs that `wanted` picks by name. Each is detached again when its
    /// link is dropped unpinned. `pin_map` says where a map is pinned, or is to be.
    pub fn attach(
        self,
        wanted: impl Fn(&str) -> bool,
        pin_map: impl Fn(&str) -> Option<PathBuf>,
    ) -> io::Result<Vec<(PathBuf, Link)>> {
        let object = self.load(self.object(), wanted, pin_map)?;
        let loaded = object.progs_mut().filter(|program| program.autoload());
        loaded
            .map(|program| Ok((program.name().into(), program.attach().map_err(classify)?)))
            .collect()
    }

    /// Passes this family's programs in `object` through the verifier, and attaches none.
    pub fn load(
        self,
        object: &[u8],
        wanted: impl Fn(&str) -> bool,
        pin_map: impl Fn(&str) -> Option<PathBuf>,
    ) -> io::Result<Object> {
        // libbpf would print to stderr, and the errors that it returns say enough.
        if std::env::var_os("WASMLSM_BPF_DEBUG").is_none() {
            libbpf_rs::set_print(None);
        }
        let mut object = ObjectBuilder::default().open_memory(object).map_err(with_causes)?;
        for mut map in object.maps_mut() {
            let name = map.name().to_string_lossy().into_owned();
            // The compiler's own constants, such as `.rodata`, go with the programs.
            if let Some(path) = pin_map(&name).filter(|_| !name.contains('.')) {
                // libbpf creates only the last directory of the path.
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                map.set_pin_path(path).map_err(with_causes)?;
            }
        }
        let kernel = Btf::from_vmlinux().map_err(with_causes)?;
        let prefix = self.name().strip_prefix("watch-").unwrap_or_default();
        for mut program in object.progs_mut() {
            let optional = OPTIONAL.iter().find(|(section, _)| program.section() == *section);
            let exists =
                optional.is_none_or(|(_, name)| kernel.type_by_name::<Func>(name).is_some());
            let name = program.name().to_string_lossy();
            let is_loaded = exists && name.starts_with(prefix) && wanted(&name);
            program.set_autoload(is_loaded);
        }
        object.load().map_err(classify)
    }
}

/// libbpf's error with its causes, which its `Display` leaves out.
pub(super) fn with_causes(error: libbpf_rs::Error) -> io::Error {
    io::Error::other(format!("{error:#}"))
}

/// The error of loading or attaching a program. Its kind is `Unsupported` only if the kernel
/// does not offer such programs, which stays true until it reboots.
///
/// `EACCES` and `EINVAL` are not among those errors: with them the verifier rejects one program.
fn classify(error: libbpf_rs::Error) -> io::Error {
    /// An internal errno that the kernel returns on processors without BPF trampolines.
    const ENOTSUPP: i32 = 524;
    // libbpf gives `ESRCH` for a hook that the kernel's BTF does not list.
    const UNSUPPORTED: [i32; 5] =
        [libc::EPERM, libc::ESRCH, libc::ENOSYS, libc::EOPNOTSUPP, ENOTSUPP];
    // libbpf-rs shows the errno only in its message.
    let message = format!("{error:#}");
    let is_unsupported =
        UNSUPPORTED.iter().any(|errno| message.ends_with(&format!("(os error {errno})")));
    let kind = if is_unsupported { io::ErrorKind::Unsupported } else { io::ErrorKind::Other };
    io::Error::new(kind, message)
}

/// Whether a failure to load programs means that this kernel does not offer them.
pub(super) fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::Os { error, .. } if error.kind() == io::ErrorKind::Unsupported)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_refusal_counts_as_a_kernel_without_support() {
        let kind = |errno| classify(libbpf_rs::Error::from_raw_os_error(errno)).kind();
        for errno in [libc::EPERM, libc::ESRCH, libc::EOPNOTSUPP, 524] {
            assert_eq!(kind(errno), io::ErrorKind::Unsupported, "errno {errno}");
        }
        for errno in [libc::EACCES, libc::EINVAL, libc::ENOMEM, libc::EMFILE, libc::ENOENT] {
            assert_eq!(kind(errno), io::ErrorKind::Other, "errno {errno}");
        }
    }
}

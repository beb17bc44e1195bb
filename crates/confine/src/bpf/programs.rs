//! Loads the compiled BPF programs, one family of hooks at a time. A family is attached, and so
//! costs the node anything, only while a task needs it.
//!
//! The objects are opened with libbpf-rs and not through the generated skeletons. A skeleton can
//! open only the bytes that are embedded in it and does not expose them, whereas [`version`] hashes
//! those bytes and [`verify`](super::verify) must load the output of other compilers through the
//! same code as a real task does.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Func;
use libbpf_rs::{Link, Object, ObjectBuilder, ProgramType};
use sha2::{Digest, Sha256};

use super::skeletons::map_names::{FILE_POLICIES, NET_POLICIES, PEERS, TAINTS, WATCHES};
use crate::Error;

/// The programs whose hooks only some kernels have, by section and kernel function. On the other
/// kernels, the rest of the family covers the same operations.
const OPTIONAL_HOOKS: [(&str, &str); 5] = [
    ("lsm/file_truncate", "bpf_lsm_file_truncate"),
    ("fexit/security_file_truncate", "security_file_truncate"),
    ("fexit/do_filp_open", "do_filp_open"),
    ("fexit/do_file_open", "do_file_open"),
    ("fexit/filename_lookup", "filename_lookup"),
];

/// A group of programs that are loaded and attached together. The `Watch*` families only report
/// events, and all come from `bpf/watch.bpf.c`.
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
    /// The program for the `sys_exit` tracepoint, which is attached only while a shim needs it.
    WatchExit,
    /// The programs that are attached to the cgroups of single tasks, and not to the whole node.
    Cgroup,
}

/// The name of this build's pins, which is a hash of its BPF objects.
pub fn version() -> &'static str {
    static VERSION: LazyLock<String> = LazyLock::new(|| {
        let hash = Family::ALL
            .iter()
            .fold(Sha256::new(), |hash, family| hash.chain_update(family.object()));
        format!("v-{:.12x}", hash.finalize())
    });
    &VERSION
}

impl Family {
    /// The families of the BPF LSM.
    pub const LSM: [Self; 4] = [Self::Guard, Self::Net, Self::File, Self::Ipc];
    /// The families that slow the whole node down, each with the maps in which its tasks have entries.
    /// The guard stays attached, because it has the canary and no hook on a frequent call.
    pub const DETACHED_WHEN_UNUSED: [(Self, &[&str]); 6] = [
        (Self::Net, &[NET_POLICIES]),
        (Self::File, &[FILE_POLICIES, TAINTS]),
        (Self::Ipc, &[PEERS]),
        (Self::WatchFile, &[WATCHES]),
        (Self::WatchNet, &[WATCHES]),
        (Self::WatchIpc, &[WATCHES]),
    ];
    /// One family from each object file.
    pub const ALL: [Self; 6] =
        [Self::Guard, Self::Net, Self::File, Self::Ipc, Self::WatchFile, Self::Cgroup];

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
            Self::WatchExit => "watch-exit",
            Self::Cgroup => "cgroup",
        }
    }

    /// The name of the source file in `bpf/` that contains this family, without `.bpf.c`.
    pub fn source(self) -> &'static str {
        if self.name().starts_with("watch-") { "watch" } else { self.name() }
    }

    pub fn object(self) -> &'static [u8] {
        match self {
            Self::Guard => include_bytes!(concat!(env!("OUT_DIR"), "/guard.o")),
            Self::Net => include_bytes!(concat!(env!("OUT_DIR"), "/net.o")),
            Self::File => include_bytes!(concat!(env!("OUT_DIR"), "/file.o")),
            Self::Ipc => include_bytes!(concat!(env!("OUT_DIR"), "/ipc.o")),
            Self::Cgroup => include_bytes!(concat!(env!("OUT_DIR"), "/cgroup.o")),
            _ => include_bytes!(concat!(env!("OUT_DIR"), "/watch.o")),
        }
    }

    /// Loads and attaches the programs whose names `is_wanted` accepts. A program is detached again
    /// if its link is dropped without being pinned.
    ///
    /// `pin_path` gives the path of a map. A map that is already pinned there is reused.
    pub fn attach(
        self,
        is_wanted: impl Fn(&str) -> bool,
        pin_path: impl Fn(&str) -> Option<PathBuf>,
    ) -> io::Result<Vec<(PathBuf, Link)>> {
        let object = self.load(self.object(), is_wanted, pin_path)?;
        let loaded = object.progs_mut().filter(|program| program.autoload());
        loaded
            .map(|program| Ok((program.name().into(), program.attach().map_err(classify)?)))
            .collect()
    }

    /// Loads the programs and pins them in `directory`, which this creates. The programs of the
    /// whole node are attached, and it is their links that are pinned.
    pub fn pin(
        self,
        directory: &Path,
        pin_path: impl Fn(&str) -> Option<PathBuf>,
    ) -> io::Result<()> {
        if matches!(self, Self::Cgroup | Self::WatchExit) {
            let object = self.load(self.object(), |_| true, pin_path).map_err(classify_cgroup)?;
            fs::create_dir_all(directory)?;
            let mut programs = object.progs_mut().filter(|program| program.autoload());
            return programs.try_for_each(|mut program| {
                program.pin(directory.join(program.name())).map_err(with_causes)
            });
        }
        let links = self.attach(|_| true, pin_path)?;
        fs::create_dir_all(directory)?;
        links
            .into_iter()
            .try_for_each(|(name, mut link)| link.pin(directory.join(name)).map_err(with_causes))
    }

    /// Loads this family's programs from `object`, which runs the verifier, without attaching them.
    pub fn load(
        self,
        object: &[u8],
        is_wanted: impl Fn(&str) -> bool,
        pin_path: impl Fn(&str) -> Option<PathBuf>,
    ) -> io::Result<Object> {
        // libbpf would print its log to stderr. The errors that it returns are normally enough.
        if std::env::var_os("WASMLSM_BPF_DEBUG").is_none() {
            libbpf_rs::set_print(None);
        }
        let mut object = ObjectBuilder::default().open_memory(object).map_err(with_causes)?;
        for mut map in object.maps_mut() {
            let name = map.name().to_string_lossy().into_owned();
            // Maps that the compiler creates, such as `.rodata`, belong to the programs and are not
            // pinned.
            if let Some(path) = pin_path(&name).filter(|_| !name.contains('.')) {
                // libbpf creates only the last directory of the path.
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                map.set_pin_path(path).map_err(with_causes)?;
            }
        }
        let kernel = Btf::from_vmlinux().map_err(with_causes)?;
        let prefix = self.name().strip_prefix("watch-").unwrap_or_default();
        for mut program in object.progs_mut() {
            let optional = OPTIONAL_HOOKS.iter().find(|(section, _)| program.section() == *section);
            let exists =
                optional.is_none_or(|(_, name)| kernel.type_by_name::<Func>(name).is_some());
            let name = program.name().to_string_lossy();
            let is_loaded = exists && name.starts_with(prefix) && is_wanted(&name);
            program.set_autoload(is_loaded);
        }
        object.load().map_err(classify)
    }
}

/// Converts a libbpf error, keeping the causes that its plain `Display` leaves out.
pub(super) fn with_causes(error: libbpf_rs::Error) -> io::Error {
    io::Error::other(format!("{error:#}"))
}

/// Converts an error from loading or attaching a program. The kind is `Unsupported` only if the
/// kernel does not support such programs, which cannot change until it reboots.
///
/// `EACCES` and `EINVAL` do not count, because the verifier returns them for a single bad program.
fn classify(error: libbpf_rs::Error) -> io::Error {
    /// An internal errno that the kernel returns on processors without BPF trampolines.
    const ENOTSUPP: i32 = 524;
    // libbpf returns `ESRCH` for a hook that is not in the kernel's BTF.
    const UNSUPPORTED: [i32; 5] =
        [libc::EPERM, libc::ESRCH, libc::ENOSYS, libc::EOPNOTSUPP, ENOTSUPP];
    // libbpf-rs exposes the errno only in its message.
    let message = format!("{error:#}");
    let is_unsupported =
        UNSUPPORTED.iter().any(|errno| message.ends_with(&format!("(os error {errno})")));
    let kind = if is_unsupported { io::ErrorKind::Unsupported } else { io::ErrorKind::Other };
    io::Error::new(kind, message)
}

/// Corrects the kind of an error from loading the cgroup programs. A kernel that lacks their type
/// or a helper returns `EINVAL`, as the verifier does for a bad program.
pub(super) fn classify_cgroup(error: io::Error) -> io::Error {
    let kind = ProgramType::CgroupSockAddr;
    // `bpf_set_retval` is the newest helper that the programs call.
    let lacks_support = matches!(kind.is_supported(), Ok(false))
        || matches!(kind.is_helper_supported(libbpf_sys::BPF_FUNC_set_retval), Ok(false));
    if lacks_support { io::Error::new(io::ErrorKind::Unsupported, error) } else { error }
}

/// Whether a failure to load programs means that this kernel does not support them.
pub(super) fn is_unsupported(error: &Error) -> bool {
    matches!(error, Error::Os { error, .. } if error.kind() == io::ErrorKind::Unsupported)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_permanent_error_counts_as_a_kernel_without_support() {
        let kind = |errno| classify(libbpf_rs::Error::from_raw_os_error(errno)).kind();
        for errno in [libc::EPERM, libc::ESRCH, libc::EOPNOTSUPP, 524] {
            assert_eq!(kind(errno), io::ErrorKind::Unsupported, "errno {errno}");
        }
        for errno in [libc::EACCES, libc::EINVAL, libc::ENOMEM, libc::EMFILE, libc::ENOENT] {
            assert_eq!(kind(errno), io::ErrorKind::Other, "errno {errno}");
        }
    }
}

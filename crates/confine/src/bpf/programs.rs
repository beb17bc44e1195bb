//! The compiled programs, by hook family. A family costs the node nothing until a task needs it.

use std::io;
use std::path::PathBuf;
use std::sync::LazyLock;

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Func;
use libbpf_rs::{Link, ObjectBuilder};
use sha2::{Digest, Sha256};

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
    ) -> libbpf_rs::Result<Vec<(PathBuf, Link)>> {
        // libbpf would print to stderr, and the errors that it returns say enough.
        if std::env::var_os("WASMLSM_BPF_DEBUG").is_none() {
            libbpf_rs::set_print(None);
        }
        let mut object = ObjectBuilder::default().open_memory(self.object())?;
        for mut map in object.maps_mut() {
            let name = map.name().to_string_lossy().into_owned();
            // The compiler's own constants, such as `.rodata`, go with the programs.
            if let Some(path) = pin_map(&name).filter(|_| !name.contains('.')) {
                map.set_pin_path(path)?;
            }
        }
        let kernel = Btf::from_vmlinux()?;
        let prefix = self.name().strip_prefix("watch-").unwrap_or_default();
        for mut program in object.progs_mut() {
            let optional = OPTIONAL.iter().find(|(section, _)| program.section() == *section);
            let exists =
                optional.is_none_or(|(_, name)| kernel.type_by_name::<Func>(name).is_some());
            let name = program.name().to_string_lossy();
            let is_loaded = exists && name.starts_with(prefix) && wanted(&name);
            program.set_autoload(is_loaded);
        }
        let object = object.load()?;
        let loaded = object.progs_mut().filter(|program| program.autoload());
        loaded.map(|program| Ok((program.name().into(), program.attach()?))).collect()
    }
}

/// libbpf's error with its causes, which its `Display` leaves out.
pub(super) fn with_causes(error: libbpf_rs::Error) -> io::Error {
    let kind = match error.kind() {
        libbpf_rs::ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
        // The kernel has no such hook.
        libbpf_rs::ErrorKind::NotFound | libbpf_rs::ErrorKind::Unsupported => {
            io::ErrorKind::Unsupported
        }
        _ if error.to_string().contains("(os error 3)") => io::ErrorKind::Unsupported,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, format!("{error:#}"))
}

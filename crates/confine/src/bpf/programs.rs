//! The compiled programs, by hook family. A family costs the node nothing until a task needs it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::Func;
use libbpf_rs::{Link, ObjectBuilder};
use sha2::{Digest, Sha256};

/// A hook that not every kernel has, and without which its family is whole there.
const OPTIONAL_HOOK: &str = "file_truncate";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Guard,
    Net,
    File,
    Ipc,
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
    pub const ALL: [Self; 4] = [Self::Guard, Self::Net, Self::File, Self::Ipc];

    pub fn name(self) -> &'static str {
        match self {
            Self::Guard => "guard",
            Self::Net => "net",
            Self::File => "file",
            Self::Ipc => "ipc",
        }
    }

    pub fn object(self) -> &'static [u8] {
        match self {
            Self::Guard => include_bytes!(concat!(env!("OUT_DIR"), "/guard.o")),
            Self::Net => include_bytes!(concat!(env!("OUT_DIR"), "/net.o")),
            Self::File => include_bytes!(concat!(env!("OUT_DIR"), "/file.o")),
            Self::Ipc => include_bytes!(concat!(env!("OUT_DIR"), "/ipc.o")),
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
        for mut program in object.progs_mut() {
            let is_optional = Path::new(program.section()).ends_with(OPTIONAL_HOOK);
            let exists = !is_optional || has_hook(OPTIONAL_HOOK)?;
            program.set_autoload(exists && wanted(&program.name().to_string_lossy()));
        }
        let object = object.load()?;
        let loaded = object.progs_mut().filter(|program| program.autoload());
        loaded.map(|program| Ok((program.name().into(), program.attach_lsm()?))).collect()
    }
}

fn has_hook(hook: &str) -> libbpf_rs::Result<bool> {
    Ok(Btf::from_vmlinux()?.type_by_name::<Func>(&format!("bpf_lsm_{hook}")).is_some())
}

/// libbpf's error with its causes, which its `Display` leaves out.
pub(super) fn with_causes(error: libbpf_rs::Error) -> io::Error {
    let kind = match error.kind() {
        libbpf_rs::ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
        _ => io::ErrorKind::Other,
    };
    io::Error::new(kind, format!("{error:#}"))
}

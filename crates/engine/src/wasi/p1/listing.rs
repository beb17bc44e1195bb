//! `fd_readdir`, from a listing that is read once and kept until the guest starts over.
//!
//! Wasmtime reads the whole directory again for each buffer that it fills. That takes quadratic
//! time, and skips entries if the guest removes files while it lists them.

use rustix::fs::{FileType, Mode, OFlags};
use wasmtime_wasi::p1::types::Filetype;
use wasmtime_wasi::p1::wasi_snapshot_preview1::WasiSnapshotPreview1;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wiggle::GuestMemory;

use crate::gate::{DirectoryEntry, Listing, Permit, guest_inode};
use crate::wasi::host::ModuleHost;

/// Returns up to `length` bytes of the entries of `fd`, starting at `cookie`. Returns `None` if
/// only Wasmtime can list the directory, because it is no longer at the path of `permit`.
pub(super) async fn read_directory(
    host: &mut ModuleHost,
    permit: &Permit,
    fd: u32,
    cookie: u64,
    length: u32,
) -> Option<Result<Vec<u8>, ErrorCode>> {
    if cookie == 0 {
        host.listings.remove(&fd);
        match read_entries(host, permit, fd).await? {
            Ok(entries) => host.listings.insert(fd, entries),
            Err(code) => return Some(Err(code)),
        };
    }
    Some(Ok(encode(host.listings.get(&fd)?, cookie, length as usize)))
}

async fn read_entries(
    host: &mut ModuleHost,
    permit: &Permit,
    fd: u32,
) -> Option<Result<Vec<DirectoryEntry>, ErrorCode>> {
    // Wasmtime does not reveal the file behind a descriptor number. So the directory is opened
    // again by its path, and used only if it is the same one.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW;
    let directory = wasmlsm_longpath::open(&permit.path, flags, Mode::empty()).ok()?;
    let inode = guest_inode(&rustix::fs::fstat(&directory).ok()?);
    let status = host.wasi.fd_filestat_get(&mut GuestMemory::Unshared(&mut []), fd.into()).await;
    if status.ok()?.ino != inode {
        return None;
    }
    let dots = [".", ".."].map(|name| DirectoryEntry {
        name: name.into(),
        kind: FileType::Directory,
        inode,
    });
    let entries = host.files.finish_listing(permit, Listing::read(directory));
    Some(entries.map(|entries| dots.into_iter().chain(entries).collect()))
}

/// Lays out each entry as a `dirent` followed by its name. The last one is cut off at `length`,
/// which tells the guest that there are more.
fn encode(entries: &[DirectoryEntry], cookie: u64, length: usize) -> Vec<u8> {
    let remaining = usize::try_from(cookie).ok().and_then(|start| entries.get(start..));
    let mut bytes = Vec::new();
    for (entry, index) in remaining.unwrap_or_default().iter().zip(0..) {
        if bytes.len() >= length {
            break;
        }
        bytes.extend((cookie + index + 1).to_le_bytes());
        bytes.extend(entry.inode.to_le_bytes());
        bytes.extend(&entry.name.len().to_le_bytes()[..4]);
        bytes.extend([file_type(entry.kind) as u8, 0, 0, 0]);
        bytes.extend(entry.name.as_bytes());
    }
    bytes.truncate(length);
    bytes
}

fn file_type(kind: FileType) -> Filetype {
    match kind {
        FileType::RegularFile => Filetype::RegularFile,
        FileType::Directory => Filetype::Directory,
        FileType::Symlink => Filetype::SymbolicLink,
        FileType::CharacterDevice => Filetype::CharacterDevice,
        FileType::BlockDevice => Filetype::BlockDevice,
        FileType::Fifo | FileType::Socket | FileType::Unknown => Filetype::Unknown,
    }
}

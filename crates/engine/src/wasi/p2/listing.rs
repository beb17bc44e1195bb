//! The directory listings of `wasi:filesystem`, which come from the gate and not from Wasmtime.

use rustix::fs::FileType;
use wasmtime::component::{LinkerInstance, Resource, ResourceType};
use wasmtime::{Result, StoreContextMut, WasmBacktrace};
use wasmtime_wasi::filesystem::Descriptor;
use wasmtime_wasi::p2::bindings::filesystem::types::{self, DescriptorType, ErrorCode};

use crate::gate::{DirectoryEntry, FileCall, Listing};
use crate::wasi::host::ComponentHost;

type Store<'a> = StoreContextMut<'a, ComponentHost>;

/// The entries that the guest has not read yet.
struct EntryStream(std::vec::IntoIter<DirectoryEntry>);

/// Replaces `read-directory` and the resource that it returns.
pub(super) fn add_to_linker(types: &mut LinkerInstance<'_, ComponentHost>) -> Result<()> {
    let stream = ResourceType::host::<EntryStream>();
    types.resource("directory-entry-stream", stream, |mut store, rep| {
        store.data_mut().table.delete(Resource::<EntryStream>::new_own(rep))?;
        Ok(())
    })?;
    types.func_wrap_async("[method]descriptor.read-directory", |mut store: Store<'_>, (fd,)| {
        Box::new(async move { Ok((read_directory(&mut store, fd).await?,)) })
    })?;
    types.func_wrap(
        "[method]directory-entry-stream.read-directory-entry",
        |mut store: Store<'_>, (stream,): (Resource<EntryStream>,)| {
            let entry = store.data_mut().table.get_mut(&stream)?.0.next();
            let entry = entry.map(|DirectoryEntry { name, kind, .. }| types::DirectoryEntry {
                type_: descriptor_type(kind),
                name,
            });
            Ok((Ok::<_, ErrorCode>(entry),))
        },
    )
}

async fn read_directory(
    store: &mut Store<'_>,
    fd: Resource<Descriptor>,
) -> Result<Result<Resource<EntryStream>, ErrorCode>> {
    let Descriptor::Dir(directory) = store.data().table.get(&fd)? else {
        return Ok(Err(ErrorCode::NotDirectory));
    };
    let (directory, gate) = (directory.dir.clone(), store.data().guest.gate.clone());
    let _guard = gate.lock_file_calls().await;
    let checked = FileCall {
        files: &store.data().files,
        stack: &|| WasmBacktrace::force_capture(&*store).into(),
    }
    .check_list(fd.rep());
    let permit = match checked {
        Ok(permit) => permit,
        Err(code) => return Ok(Err(code)),
    };
    let host = store.data_mut();
    Ok(match host.files.finish_listing(&permit, Listing::read(directory)) {
        Ok(entries) => Ok(host.table.push(EntryStream(entries.into_iter()))?),
        Err(code) => Err(code),
    })
}

/// A FIFO or a socket is `Unknown`, as in Wasmtime's `stat`. The adapter for WASI 0.1 modules would
/// trap on `Socket`.
fn descriptor_type(kind: FileType) -> DescriptorType {
    match kind {
        FileType::RegularFile => DescriptorType::RegularFile,
        FileType::Directory => DescriptorType::Directory,
        FileType::Symlink => DescriptorType::SymbolicLink,
        FileType::CharacterDevice => DescriptorType::CharacterDevice,
        FileType::BlockDevice => DescriptorType::BlockDevice,
        FileType::Fifo | FileType::Socket | FileType::Unknown => DescriptorType::Unknown,
    }
}

//! The descriptors that the gate opens in place of Wasmtime: append-only files, and the guest's own
//! streams.

use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;

use wasmtime::Result;
use wasmtime::component::Resource;
use wasmtime_wasi::WasiView;
use wasmtime_wasi::filesystem::Descriptor;
use wasmtime_wasi::p1::types::{Errno, Fdflags, Lookupflags, Oflags, Rights};
use wasmtime_wasi::p1::wasi_snapshot_preview1::WasiSnapshotPreview1;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wiggle::{GuestMemory, GuestPtr};

use super::arguments::{CallMemory, as_u32};
use crate::gate::StandardStream;
use crate::wasi::host::ModuleHost;

/// Gives `file` a WASI 0.1 descriptor number. Returns `None` if the guest has no `/dev/null`.
///
/// Wasmtime's table of descriptor numbers is private. This function therefore has Wasmtime open
/// `/dev/null`, and then replaces that entry of the resource table with `file`.
pub(super) async fn install_descriptor(
    ModuleHost { wasi, files, .. }: &mut ModuleHost,
    file: Descriptor,
    flags: Fdflags,
) -> Result<Option<u32>> {
    let Some(null) = files.route_to_null_device() else { return Ok(None) };
    let mut copy = CallMemory::default();
    let (start, length) = copy.add_string(&null.path)?;
    let (mut memory, path) = (copy.view(), GuestPtr::new((as_u32(start), as_u32(length))));
    // The first WASI call of any kind adds stdio and the preopens to the table. That must happen
    // before the next free slot is determined.
    let _ = wasi.fd_prestat_get(&mut memory, null.fd.into());
    let next = wasi.ctx().table.push(())?;
    let slot = Resource::<Descriptor>::new_borrow(next.rep());
    wasi.ctx().table.delete(next)?;

    let (lookup, oflags, rights) = (Lookupflags::empty(), Oflags::empty(), Rights::FD_READ);
    let opened =
        wasi.path_open(&mut memory, null.fd.into(), lookup, path, oflags, rights, rights, flags);
    let Ok(fd) = opened.await else { return Ok(None) };
    let placeholder = wasi.ctx().table.get_mut(&slot)?;
    let is_null = matches!(&*placeholder, Descriptor::File(opened) if opened.file.metadata()?.file_type().is_char_device());
    wasmtime::ensure!(is_null, "Wasmtime did not use the free slot of its table");
    *placeholder = file;
    Ok(Some(fd.into()))
}

/// Reads from `stream` into `buffer`, and stores the length at `out`.
pub(super) fn read_stream(
    stream: StandardStream,
    memory: &mut GuestMemory<'_>,
    buffer: GuestPtr<[u8]>,
    out: i32,
) -> Result<i32> {
    let read = match (stream, memory.as_slice_mut(buffer)?) {
        // The standard library's stdin would read ahead, and hide that input from descriptor 0.
        (StandardStream::Stdin, Some(bytes)) => rustix::io::read(io::stdin(), bytes),
        _ => Err(rustix::io::Errno::BADF),
    };
    store_length(read.map_err(Into::into), memory, out)
}

/// Writes `buffer` to `stream`, and stores the length at `out`.
pub(super) fn write_stream(
    stream: StandardStream,
    memory: &mut GuestMemory<'_>,
    buffer: GuestPtr<[u8]>,
    out: i32,
) -> Result<i32> {
    let bytes = memory.as_cow(buffer)?;
    let written = match stream {
        StandardStream::Stdin => Err(rustix::io::Errno::BADF.into()),
        StandardStream::Stdout => {
            io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush())
        }
        StandardStream::Stderr => io::stderr().write_all(&bytes),
    };
    store_length(written.map(|()| bytes.len()), memory, out)
}

fn store_length(length: io::Result<usize>, memory: &mut GuestMemory<'_>, out: i32) -> Result<i32> {
    match length {
        Ok(length) => memory.write(GuestPtr::new(as_u32(out)), u32::try_from(length)?)?,
        Err(error) => return Ok(Errno::from(ErrorCode::from(error)) as i32),
    }
    Ok(Errno::Success as i32)
}

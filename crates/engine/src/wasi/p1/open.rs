//! `path_open`, behind the gate.

use wasmtime::{Caller, Memory, Result, WasmBacktrace};
use wasmtime_wasi::p1::types::{Errno, Fdflags, Lookupflags, Oflags, Rights};
use wasmtime_wasi::p1::wasi_snapshot_preview1::{self as wasi, WasiSnapshotPreview1};
use wiggle::GuestPtr;

use super::arguments::{CallMemory, GuestArguments, as_u32};
use super::special_files::install_descriptor;
use super::{SUCCESS, exported_memory, finish_call, follows_symlink, host_and_memory};
use crate::gate::{FileCall, OpenRequest};
use crate::wasi::host::ModuleHost;

/// The directory, the lookup flags, the path and its length, the open flags, the rights, the
/// inherited rights, the descriptor's flags, and where to store the new descriptor.
type Arguments = (i32, i32, i32, i32, i32, i64, i64, i32, i32);

pub(super) async fn path_open(
    mut caller: Caller<'_, ModuleHost>,
    arguments: Arguments,
) -> Result<i32> {
    let exported = exported_memory(&mut caller)?;
    if open_plain_file(&mut caller, exported, arguments).await? {
        return Ok(SUCCESS);
    }
    // This future is large, and most calls have returned by now.
    Box::pin(open_any_file(caller, exported, arguments)).await
}

fn ask_gate<T>(caller: &Caller<'_, ModuleHost>, check: impl FnOnce(FileCall<'_>) -> T) -> T {
    let stack = &|| WasmBacktrace::force_capture(caller).into();
    check(FileCall { files: &caller.data().files, stack })
}

/// Tries the open as a plain read (`gate/plain_read.rs`), and returns whether that has worked.
async fn open_plain_file(
    caller: &mut Caller<'_, ModuleHost>,
    exported: Memory,
    arguments: Arguments,
) -> Result<bool> {
    let (fd, lookup, path, length, oflags, rights, inherited, flags, out) = arguments;
    let (guest, files) = (GuestArguments(exported.data(&*caller)), &caller.data().files);
    let name = guest.string(path, length).ok();
    let read = name.and_then(|name| files.check_plain_read((as_u32(fd), name), request(arguments)));
    let (Some(read), Ok(rights), Ok(inherited), Ok(flags), Ok(_), 0) = (
        read,
        Rights::try_from(rights),
        Rights::try_from(inherited),
        Fdflags::try_from(flags),
        Lookupflags::try_from(lookup),
        oflags,
    ) else {
        return Ok(false);
    };

    // The guest has one thread, so the path in its memory is still the one that was judged.
    let (ModuleHost { wasi, .. }, mut memory) = host_and_memory(caller, exported);
    let path = GuestPtr::new((as_u32(path), as_u32(length)));
    let (no_follow, oflags) = (Lookupflags::empty(), Oflags::empty());
    let start = read.fd.into();
    let opened =
        wasi.path_open(&mut memory, start, no_follow, path, oflags, rights, inherited, flags);
    let Ok(fd) = opened.await else { return Ok(false) };
    // A directory has no position. Asking for that needs no system call.
    if wasi.fd_tell(&mut memory, fd).is_err() {
        wasi.fd_close(&mut memory, fd).await?;
        return Ok(false);
    }
    memory.copy_from_slice(&u32::from(fd).to_le_bytes(), GuestPtr::new((as_u32(out), 4)))?;
    ask_gate(caller, |call| call.report_plain_read(&read));
    caller.data_mut().files.finish_plain_read(fd.into(), read);
    Ok(true)
}

#[rustfmt::skip]
async fn open_any_file(mut caller: Caller<'_, ModuleHost>, exported: Memory, arguments: Arguments) -> Result<i32> {
    let (fd, lookup, path, length, oflags, rights, inherited, flags, out) = arguments;
    let (request, guest) = (request(arguments), GuestArguments(exported.data(&caller)));
    let checked = ask_gate(&caller, |call| call.route_and_check_open((as_u32(fd), guest.string(path, length)?), request));
    let (route, permit, kind) = match checked {
        Ok(checked) => checked,
        Err(code) => return Ok(Errno::from(code) as i32),
    };

    let ((host, mut memory), mut copy) = (host_and_memory(&mut caller, exported), CallMemory::default());
    let ((fd, path, length), result) = (copy.add_route(&route)?, copy.add_result(4)?);
    let append = if request.append { Fdflags::APPEND } else { Fdflags::empty() };
    let errno = match host.files.open_special(&permit, request) {
        None => wasi::path_open(&mut host.wasi, &mut copy.view(), fd, lookup, path, length, oflags, rights, inherited, flags, result).await?,
        Some(Err(code)) => Errno::from(code) as i32,
        Some(Ok(file)) => match install_descriptor(host, file, append).await? {
            Some(fd) => copy.view().write(GuestPtr::new(as_u32(result)), fd).map(|()| SUCCESS)?,
            None => Errno::Notcapable as i32,
        },
    };
    let errno = finish_call(host, &permit, errno);
    if errno == SUCCESS {
        host.files.finish_open(copy.view().read(GuestPtr::new(as_u32(result)))?, permit, kind);
        copy.copy_result((result, 4), &mut memory, out)?;
    }
    Ok(errno)
}

fn request((_, lookup, _, _, oflags, rights, _, flags, _): Arguments) -> OpenRequest {
    let has_flag = |flag: Oflags| oflags & i32::from(flag.bits()) != 0;
    let rights = Rights::from_bits_retain(rights.cast_unsigned());
    OpenRequest {
        follow: follows_symlink(lookup),
        create: has_flag(Oflags::CREAT),
        exclusive: has_flag(Oflags::CREAT) && has_flag(Oflags::EXCL),
        truncate: has_flag(Oflags::TRUNC),
        directory: has_flag(Oflags::DIRECTORY),
        read: rights.contains(Rights::FD_READ),
        write: rights.contains(Rights::FD_WRITE),
        append: flags & i32::from(Fdflags::APPEND.bits()) != 0,
    }
}

//! WASI 0.1 for core modules: Wasmtime's imports, with each one that reaches a file replaced by a
//! wrapper that asks the gate first.
//!
//! The imports that are not replaced either use a descriptor whose `open` was checked, or read
//! metadata, which Landlock does not restrict either. WASI 0.1 cannot create sockets.

use std::os::unix::fs::FileTypeExt;

use wasmlsm_policy::FileKind;
use wasmtime::component::Resource;
use wasmtime::{AsContextMut, Caller, Engine, Extern, Linker, Memory, Result, WasmBacktrace};
use wasmtime_wasi::filesystem::Descriptor;
use wasmtime_wasi::p1::types::{Errno, Fdflags, Lookupflags, Oflags, Rights};
use wasmtime_wasi::p1::wasi_snapshot_preview1::{self as wasi, WasiSnapshotPreview1};
use wasmtime_wasi::p1::{self, WasiP1Ctx};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::{I32Exit, WasiView};
use wiggle::{GuestMemory, GuestPtr};

use super::host::ModuleHost;
use crate::gate::{FileCall, OpenRequest, Outcome};

pub(super) const MODULE: &str = "wasi_snapshot_preview1";
const SUCCESS: i32 = Errno::Success as i32;

/// Defines the import `$name`. It evaluates `$check` and, if that fails, returns the error to the
/// guest. Otherwise it runs `$body`, which can use the host state, the guest's memory and the value
/// that `$check` returned.
macro_rules! define_import {
    ($linker:ident, $name:ident($($arg:ident: $type:ty),*), |$call:ident, $guest:ident| $check:expr,
     |$host:ident, $memory:ident, $permit:pat_param| $body:expr) => {
        $linker.func_wrap_async(MODULE, stringify!($name), |mut caller: Caller<'_, ModuleHost>, ($($arg,)*): ($($type,)*)| {
            Box::new(async move {
                let exported = exported_memory(&mut caller)?;
                let checked = run_check(|| {
                    let $call = FileCall { files: &caller.data().files, stack: &|| WasmBacktrace::force_capture(&caller).into() };
                    let $guest = GuestArguments(exported.data(&caller));
                    $check
                });
                let $permit = match checked {
                    Ok(permit) => permit,
                    Err(code) => return Ok(Errno::from(code) as i32),
                };
                let ($host, mut $memory) = host_and_memory(&mut caller, exported);
                $body
            })
        })?
    };
}

/// Defines the import `$name` as a call to Wasmtime's implementation, made only if `$check` returns
/// a permit.
macro_rules! define_checked_import {
    ($linker:ident, $name:ident($($arg:ident: $type:ty),*), |$call:ident, $guest:ident| $check:expr) => {
        define_import!($linker, $name($($arg: $type),*), |$call, $guest| $check, |host, memory, permit| {
            let mut errno = wasi::$name(&mut host.wasi, &mut memory, $($arg),*).await?;
            if host.files.prepare_retry(&permit, outcome(errno)) {
                errno = wasi::$name(&mut host.wasi, &mut memory, $($arg),*).await?;
            }
            Ok(host.files.finish_call(&permit, outcome(errno)).map_or_else(|code| Errno::from(code) as i32, |()| errno))
        })
    };
}

/// Returns a linker with all of WASI 0.1 behind the gate.
pub(super) fn linker(engine: &Engine) -> Result<Linker<ModuleHost>> {
    let mut linker = Linker::new(engine);
    p1::add_to_linker_async(&mut linker, |host: &mut ModuleHost| &mut host.wasi)?;
    #[cfg(all(feature = "escape", debug_assertions))]
    super::escape::add_to_module_linker(&mut linker)?;
    add_wrappers(linker.allow_shadowing(true))?;
    Ok(linker)
}

/// Defines the functions that ask the gate, in place of Wasmtime's.
#[rustfmt::skip]
pub(crate) fn add_wrappers(linker: &mut Linker<ModuleHost>) -> Result<()> {
    define_checked_import!(linker, fd_readdir(fd: i32, buffer: i32, length: i32, cookie: i64, used: i32),
        |call, _guest| call.check_list(as_u32(fd)));
    define_checked_import!(linker, fd_filestat_set_size(fd: i32, size: i64),
        |call, _guest| call.check_resize(as_u32(fd)));
    define_checked_import!(linker, fd_filestat_set_times(fd: i32, accessed: i64, modified: i64, fst_flags: i32),
        |call, _guest| call.check_set_times(as_u32(fd), None));
    define_checked_import!(linker, path_filestat_set_times(fd: i32, lookup: i32, path: i32, length: i32, accessed: i64, modified: i64, fst_flags: i32),
        |call, guest| call.check_set_times(as_u32(fd), Some((guest.string(path, length)?, follows_symlink(lookup)))));
    define_checked_import!(linker, path_create_directory(fd: i32, path: i32, length: i32),
        |call, guest| call.check_create((as_u32(fd), guest.string(path, length)?), FileKind::Dir));
    define_checked_import!(linker, path_symlink(target: i32, target_length: i32, fd: i32, path: i32, length: i32),
        |call, guest| call.check_create((as_u32(fd), guest.string(path, length)?), FileKind::Symlink));
    define_checked_import!(linker, path_unlink_file(fd: i32, path: i32, length: i32),
        |call, guest| call.check_remove((as_u32(fd), guest.string(path, length)?)));
    define_checked_import!(linker, path_remove_directory(fd: i32, path: i32, length: i32),
        |call, guest| call.check_remove((as_u32(fd), guest.string(path, length)?)));
    define_checked_import!(linker, path_rename(fd: i32, path: i32, length: i32, to_fd: i32, to: i32, to_length: i32),
        |call, guest| call.check_rename((as_u32(fd), guest.string(path, length)?), (as_u32(to_fd), guest.string(to, to_length)?)));
    define_checked_import!(linker, path_link(fd: i32, lookup: i32, path: i32, length: i32, to_fd: i32, to: i32, to_length: i32),
        |call, guest| call.check_hard_link((as_u32(fd), guest.string(path, length)?), (as_u32(to_fd), guest.string(to, to_length)?)));

    define_import!(linker, path_open(fd: i32, lookup: i32, path: i32, length: i32, oflags: i32, rights: i64, inherited: i64, flags: i32, out: i32),
        |call, guest| call.check_open((as_u32(fd), guest.string(path, length)?), open_request(lookup, oflags, rights, flags)),
        |host, memory, (permit, kind)| {
        let request = open_request(lookup, oflags, rights, flags);
        let errno = match host.files.open_append_only(&permit, request) {
            None => wasi::path_open(&mut host.wasi, &mut memory, fd, lookup, path, length, oflags, rights, inherited, flags, out).await?,
            Some(Err(code)) => Errno::from(code) as i32,
            Some(Ok(file)) => match install_descriptor(&mut host.wasi, host.files.root_fd(), file).await? {
                Some(fd) => memory.write(GuestPtr::new(as_u32(out)), fd).map(|()| SUCCESS)?,
                None => Errno::Notcapable as i32,
            },
        };
        if let Err(code) = host.files.finish_call(&permit, outcome(errno)) {
            return Ok(Errno::from(code) as i32);
        }
        if errno == SUCCESS {
            host.files.record_open(memory.read(GuestPtr::new(as_u32(out)))?, permit.path, kind);
        }
        Ok(errno)
    });
    define_import!(linker, fd_write(fd: i32, buffers: i32, count: i32, out: i32),
        |call, guest| call.reserve_write(as_u32(fd), || guest.total_length(buffers, count)),
        |host, memory, _reservation| wasi::fd_write(&mut host.wasi, &mut memory, fd, buffers, count, out).await);
    define_import!(linker, fd_pwrite(fd: i32, buffers: i32, count: i32, offset: i64, out: i32),
        |call, guest| call.reserve_write(as_u32(fd), || guest.total_length(buffers, count)),
        |host, memory, _reservation| wasi::fd_pwrite(&mut host.wasi, &mut memory, fd, buffers, count, offset, out).await);
    define_import!(linker, fd_close(fd: i32), |_call, _guest| Ok(()), |host, memory, ()| {
        host.files.record_close(as_u32(fd));
        wasi::fd_close(&mut host.wasi, &mut memory, fd).await
    });
    define_import!(linker, fd_renumber(from: i32, to: i32), |_call, _guest| Ok(()), |host, memory, ()| {
        let errno = wasi::fd_renumber(&mut host.wasi, &mut memory, from, to).await?;
        if errno == SUCCESS {
            host.files.record_renumber(as_u32(from), as_u32(to));
        }
        Ok(errno)
    });
    // Wasmtime's `proc_exit` traps on a status of 126 or more, which a native program may return.
    linker.func_wrap(MODULE, "proc_exit", |status: i32| -> Result<()> { Err(I32Exit(status & 0xff).into()) })?;
    Ok(())
}

fn exported_memory(caller: &mut Caller<'_, ModuleHost>) -> Result<Memory> {
    let Some(Extern::Memory(memory)) = caller.get_export("memory") else {
        wasmtime::bail!("WASI needs the module to export its `memory`");
    };
    Ok(memory)
}

/// Borrows the host state and the guest's memory in the way that Wasmtime's own imports do.
fn host_and_memory<'a>(
    caller: &'a mut Caller<'_, ModuleHost>,
    memory: Memory,
) -> (&'a mut ModuleHost, GuestMemory<'a>) {
    let fuel = caller.as_context_mut().hostcall_fuel();
    let (memory, host) = memory.data_and_store_mut(caller);
    host.wasi.set_hostcall_fuel(fuel);
    (host, GuestMemory::Unshared(memory))
}

/// Reinterprets a Wasm `i32` argument as the unsigned descriptor, pointer or length that it is.
fn as_u32(value: i32) -> u32 {
    value.cast_unsigned()
}

/// Runs `check` as a closure, so that it can use `?` without returning from the import.
fn run_check<T>(check: impl FnOnce() -> Result<T, ErrorCode>) -> Result<T, ErrorCode> {
    check()
}

/// The guest's memory, from which the gate reads a call's arguments. The memory is not shared, so
/// no other thread can change a path between the check and the call.
struct GuestArguments<'a>(&'a [u8]);

impl GuestArguments<'_> {
    fn string(&self, start: i32, length: i32) -> Result<&str, ErrorCode> {
        let rest = self.0.get(as_u32(start) as usize..);
        let bytes = rest.and_then(|rest| rest.get(..as_u32(length) as usize));
        str::from_utf8(bytes.ok_or(ErrorCode::Invalid)?).map_err(|_| ErrorCode::IllegalByteSequence)
    }

    /// Sums the lengths in an array of `ciovec`s. Entries outside the memory are not counted, since
    /// Wasmtime does not write them.
    fn total_length(&self, list: i32, count: i32) -> u64 {
        let (words, _) = self.0.get(as_u32(list) as usize..).unwrap_or_default().as_chunks::<4>();
        let lengths = words.iter().skip(1).step_by(2).take(as_u32(count) as usize);
        lengths.map(|length| u64::from(u32::from_le_bytes(*length))).sum()
    }
}

fn follows_symlink(lookup: i32) -> bool {
    as_u32(lookup) & Lookupflags::SYMLINK_FOLLOW.bits() != 0
}

fn open_request(lookup: i32, oflags: i32, rights: i64, flags: i32) -> OpenRequest {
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

fn outcome(errno: i32) -> Outcome {
    match Errno::try_from(errno) {
        Ok(Errno::Success) => Outcome::Succeeded,
        Ok(Errno::Acces) => Outcome::AccessDenied,
        Ok(Errno::Io) => Outcome::IoError,
        _ => Outcome::OtherError,
    }
}

/// Gives `file` a WASI 0.1 descriptor number. Returns `None` if `/dev/null` cannot be opened
/// beneath `root`.
///
/// Wasmtime's table of descriptor numbers is private. This function therefore has Wasmtime open
/// `/dev/null`, and then replaces that entry of the resource table with `file`.
async fn install_descriptor(
    wasi: &mut WasiP1Ctx,
    root: Option<u32>,
    file: Descriptor,
) -> Result<Option<u32>> {
    let Some(root) = root else { return Ok(None) };
    let mut name = *b"dev/null";
    let mut memory = GuestMemory::Unshared(&mut name);
    // The first WASI call of any kind adds stdio and the preopens to the table. That must happen
    // before the next free slot is determined.
    let _ = wasi.fd_prestat_get(&mut memory, root.into());
    let next = wasi.ctx().table.push(())?;
    let slot = Resource::<Descriptor>::new_borrow(next.rep());
    wasi.ctx().table.delete(next)?;

    let (lookup, oflags, rights) = (Lookupflags::empty(), Oflags::empty(), Rights::FD_WRITE);
    let path = GuestPtr::new((0, 8));
    let opened = wasi.path_open(
        &mut memory,
        root.into(),
        lookup,
        path,
        oflags,
        rights,
        rights,
        Fdflags::APPEND,
    );
    let Ok(fd) = opened.await else { return Ok(None) };
    let placeholder = wasi.ctx().table.get_mut(&slot)?;
    let is_null = matches!(&*placeholder, Descriptor::File(opened) if opened.file.metadata()?.file_type().is_char_device());
    wasmtime::ensure!(is_null, "Wasmtime did not use the free slot of its table");
    *placeholder = file;
    Ok(Some(fd.into()))
}

//! WASI 0.1: Wasmtime's imports, with those that reach a file shadowed by gated ones.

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

use super::descriptors::Outcome;
use super::files::{Call, Open};
use crate::host::ModuleHost;

const MODULE: &str = "wasi_snapshot_preview1";
const SUCCESS: i32 = Errno::Success as i32;

/// Defines the import `$name` as `$body`, which has the host's state, the guest's memory and what
/// `$verdict` has allowed.
macro_rules! define {
    ($linker:ident, $name:ident($($arg:ident: $type:ty),*), |$call:ident, $guest:ident| $verdict:expr,
     |$host:ident, $memory:ident, $pass:pat_param| $body:expr) => {
        $linker.func_wrap_async(MODULE, stringify!($name), |mut caller: Caller<'_, ModuleHost>, ($($arg,)*): ($($type,)*)| {
            Box::new(async move {
                let exported = exported_memory(&mut caller)?;
                let verdict = allowed_by(|| {
                    let $call = Call { files: &caller.data().files, stack: &|| WasmBacktrace::force_capture(&caller) };
                    let $guest = Arguments(exported.data(&caller));
                    $verdict
                });
                let $pass = match verdict {
                    Ok(pass) => pass,
                    Err(code) => return Ok(Errno::from(code) as i32),
                };
                let ($host, mut $memory) = enter(&mut caller, exported);
                $body
            })
        })?
    };
}

/// Defines the import `$name` as Wasmtime's, if `$verdict` allows it.
macro_rules! guard {
    ($linker:ident, $name:ident($($arg:ident: $type:ty),*), |$call:ident, $guest:ident| $verdict:expr) => {
        define!($linker, $name($($arg: $type),*), |$call, $guest| $verdict, |host, memory, pass| {
            let mut errno = wasi::$name(&mut host.wasi, &mut memory, $($arg),*).await?;
            if host.files.is_worth_retrying(&pass, outcome(errno)) {
                errno = wasi::$name(&mut host.wasi, &mut memory, $($arg),*).await?;
            }
            Ok(host.files.ended(&pass, outcome(errno)).map_or_else(|code| Errno::from(code) as i32, |()| errno))
        })
    };
}

#[rustfmt::skip]
pub(crate) fn linker(engine: &Engine) -> Result<Linker<ModuleHost>> {
    let mut linker = Linker::new(engine);
    p1::add_to_linker_async(&mut linker, |host: &mut ModuleHost| &mut host.wasi)?;
    #[cfg(all(feature = "escape", debug_assertions))]
    crate::escape::offer_to_modules(&mut linker)?;
    linker.allow_shadowing(true);

    guard!(linker, fd_readdir(fd: i32, buffer: i32, length: i32, cookie: i64, used: i32),
        |files, _guest| files.list(id(fd)));
    guard!(linker, fd_filestat_set_size(fd: i32, size: i64),
        |files, _guest| files.resize(id(fd)));
    guard!(linker, fd_filestat_set_times(fd: i32, accessed: i64, modified: i64, which: i32),
        |files, _guest| files.set_times(id(fd), None));
    guard!(linker, path_filestat_set_times(fd: i32, lookup: i32, path: i32, length: i32, accessed: i64, modified: i64, which: i32),
        |files, guest| files.set_times(id(fd), Some((guest.text(path, length)?, follows(lookup)))));
    guard!(linker, path_create_directory(fd: i32, path: i32, length: i32),
        |files, guest| files.make((id(fd), guest.text(path, length)?), FileKind::Dir));
    guard!(linker, path_symlink(target: i32, target_length: i32, fd: i32, path: i32, length: i32),
        |files, guest| files.make((id(fd), guest.text(path, length)?), FileKind::Symlink));
    guard!(linker, path_unlink_file(fd: i32, path: i32, length: i32),
        |files, guest| files.remove((id(fd), guest.text(path, length)?)));
    guard!(linker, path_remove_directory(fd: i32, path: i32, length: i32),
        |files, guest| files.remove((id(fd), guest.text(path, length)?)));
    guard!(linker, path_rename(fd: i32, path: i32, length: i32, to_fd: i32, to: i32, to_length: i32),
        |files, guest| files.rename((id(fd), guest.text(path, length)?), (id(to_fd), guest.text(to, to_length)?)));
    guard!(linker, path_link(fd: i32, lookup: i32, path: i32, length: i32, to_fd: i32, to: i32, to_length: i32),
        |files, guest| files.link((id(fd), guest.text(path, length)?), (id(to_fd), guest.text(to, to_length)?)));

    define!(linker, path_open(fd: i32, lookup: i32, path: i32, length: i32, how: i32, rights: i64, inherited: i64, flags: i32, out: i32),
        |files, guest| files.open((id(fd), guest.text(path, length)?), open_request(lookup, how, rights, flags)),
        |host, memory, (pass, kind)| {
        let open = open_request(lookup, how, rights, flags);
        let errno = match host.files.open_to_append(&pass, open) {
            None => wasi::path_open(&mut host.wasi, &mut memory, fd, lookup, path, length, how, rights, inherited, flags, out).await?,
            Some(Err(code)) => Errno::from(code) as i32,
            Some(Ok(file)) => match adopt(&mut host.wasi, host.files.root(), file).await? {
                Some(fd) => memory.write(GuestPtr::new(id(out)), fd).map(|()| SUCCESS)?,
                None => Errno::Notcapable as i32,
            },
        };
        if let Err(code) = host.files.ended(&pass, outcome(errno)) {
            return Ok(Errno::from(code) as i32);
        }
        if errno == SUCCESS {
            host.files.opened(memory.read(GuestPtr::new(id(out)))?, pass.path, kind);
        }
        Ok(errno)
    });
    define!(linker, fd_write(fd: i32, buffers: i32, count: i32, out: i32),
        |files, guest| files.reserve_write(id(fd), || guest.total_length(buffers, count)),
        |host, memory, _reservation| wasi::fd_write(&mut host.wasi, &mut memory, fd, buffers, count, out).await);
    define!(linker, fd_pwrite(fd: i32, buffers: i32, count: i32, offset: i64, out: i32),
        |files, guest| files.reserve_write(id(fd), || guest.total_length(buffers, count)),
        |host, memory, _reservation| wasi::fd_pwrite(&mut host.wasi, &mut memory, fd, buffers, count, offset, out).await);
    define!(linker, fd_close(fd: i32), |_files, _guest| Ok(()), |host, memory, ()| {
        host.files.closed(id(fd));
        wasi::fd_close(&mut host.wasi, &mut memory, fd).await
    });
    define!(linker, fd_renumber(from: i32, to: i32), |_files, _guest| Ok(()), |host, memory, ()| {
        let errno = wasi::fd_renumber(&mut host.wasi, &mut memory, from, to).await?;
        if errno == SUCCESS {
            host.files.renumbered(id(from), id(to));
        }
        Ok(errno)
    });
    // Wasmtime's own makes a trap of any status from 126 up.
    linker.func_wrap(MODULE, "proc_exit", |status: i32| -> Result<()> { Err(I32Exit(status & 0xff).into()) })?;
    Ok(linker)
}

fn exported_memory(caller: &mut Caller<'_, ModuleHost>) -> Result<Memory> {
    let Some(Extern::Memory(memory)) = caller.get_export("memory") else {
        wasmtime::bail!("WASI needs the module to export its `memory`");
    };
    Ok(memory)
}

fn enter<'a>(
    caller: &'a mut Caller<'_, ModuleHost>,
    memory: Memory,
) -> (&'a mut ModuleHost, GuestMemory<'a>) {
    let fuel = caller.as_context_mut().hostcall_fuel();
    let (memory, host) = memory.data_and_store_mut(caller);
    host.wasi.set_hostcall_fuel(fuel);
    (host, GuestMemory::Unshared(memory))
}

fn id(value: i32) -> u32 {
    value.cast_unsigned()
}

/// Lets a decision use `?`.
fn allowed_by<T>(decide: impl FnOnce() -> Result<T, ErrorCode>) -> Result<T, ErrorCode> {
    decide()
}

/// The guest's memory, in which the arguments of a call are. No other thread can change it.
struct Arguments<'a>(&'a [u8]);

impl Arguments<'_> {
    fn text(&self, start: i32, length: i32) -> Result<&str, ErrorCode> {
        let rest = self.0.get(id(start) as usize..);
        let bytes = rest.and_then(|rest| rest.get(..id(length) as usize));
        str::from_utf8(bytes.ok_or(ErrorCode::Invalid)?).map_err(|_| ErrorCode::IllegalByteSequence)
    }

    /// The bytes in a list of `ciovec`s. Wasmtime writes none that the list has outside the memory.
    fn total_length(&self, list: i32, count: i32) -> u64 {
        let (words, _) = self.0.get(id(list) as usize..).unwrap_or_default().as_chunks::<4>();
        let lengths = words.iter().skip(1).step_by(2).take(id(count) as usize);
        lengths.map(|length| u64::from(u32::from_le_bytes(*length))).sum()
    }
}

fn follows(lookup: i32) -> bool {
    id(lookup) & Lookupflags::SYMLINK_FOLLOW.bits() != 0
}

fn open_request(lookup: i32, how: i32, rights: i64, flags: i32) -> Open {
    let asks = |flag: Oflags| how & i32::from(flag.bits()) != 0;
    let rights = Rights::from_bits_retain(rights.cast_unsigned());
    Open {
        follow: follows(lookup),
        create: asks(Oflags::CREAT),
        exclusive: asks(Oflags::CREAT) && asks(Oflags::EXCL),
        truncate: asks(Oflags::TRUNC),
        directory: asks(Oflags::DIRECTORY),
        read: rights.contains(Rights::FD_READ),
        write: rights.contains(Rights::FD_WRITE),
        append: flags & i32::from(Fdflags::APPEND.bits()) != 0,
    }
}

fn outcome(errno: i32) -> Outcome {
    match Errno::try_from(errno) {
        Ok(Errno::Success) => Outcome::Done,
        Ok(Errno::Acces) => Outcome::Refused,
        Ok(Errno::Io) => Outcome::Unexplained,
        _ => Outcome::Failed,
    }
}

/// Gives `file` a descriptor number.
///
/// Wasmtime's table of those is private, so it is made to open `/dev/null`, and `file` then takes
/// the place of that in the table of resources.
async fn adopt(wasi: &mut WasiP1Ctx, root: Option<u32>, file: Descriptor) -> Result<Option<u32>> {
    let Some(root) = root else { return Ok(None) };
    let mut name = *b"dev/null";
    let mut memory = GuestMemory::Unshared(&mut name);
    // The first call of any kind fills the table with stdio and the preopens.
    let _ = wasi.fd_prestat_get(&mut memory, root.into());
    let next = wasi.ctx().table.push(())?;
    let slot = Resource::<Descriptor>::new_borrow(next.rep());
    wasi.ctx().table.delete(next)?;

    let (lookup, how, rights) = (Lookupflags::empty(), Oflags::empty(), Rights::FD_WRITE);
    let path = GuestPtr::new((0, 8));
    let opened = wasi.path_open(
        &mut memory,
        root.into(),
        lookup,
        path,
        how,
        rights,
        rights,
        Fdflags::APPEND,
    );
    let Ok(fd) = opened.await else { return Ok(None) };
    let held = wasi.ctx().table.get_mut(&slot)?;
    let is_null = matches!(&*held, Descriptor::File(own) if own.file.metadata()?.file_type().is_char_device());
    wasmtime::ensure!(is_null, "Wasmtime did not use the free slot of its table");
    *held = file;
    Ok(Some(fd.into()))
}

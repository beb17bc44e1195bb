//! `wasi:filesystem`, with each function that reaches a file replaced by a wrapper that asks the
//! gate first. The checks are those of WASI 0.2.
//!
//! A guest can have many of these calls under way at once. Where the gate is the only layer that
//! enforces a rule, Wasmtime makes each call on the current thread. A call then runs from its check
//! to its end within one poll, and the guest can neither overtake nor cancel it halfway.

use std::pin::pin;
use std::sync::Arc;

use rustix::fs::FileType;
use wasmlsm_policy::FileKind;
use wasmtime::component::{
    Access, Accessor, FutureReader, Linker, Resource, ResourceType, StreamReader,
};
use wasmtime::{AsContext, AsContextMut, Result, StoreContextMut, WasmBacktrace};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystem, WasiFilesystemView};
use wasmtime_wasi::p3::bindings::filesystem::preopens;
use wasmtime_wasi::p3::bindings::filesystem::types::{
    DescriptorFlags, DescriptorType, DirectoryEntry, ErrorCode, HostDescriptor,
    HostDescriptorWithStore, NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p3::filesystem::FilesystemResult;

use super::file_error::{error_code, from_gate, outcome, to_guest_result};
use super::reserving_writer::ReservingWriter;
use super::standard_streams::{read_stdin, write_stderr, write_stdout};
use crate::gate::{CallGuard, FileCall, Gate, Listing, OpenRequest, Permit, StandardStream};
use crate::wasi::descriptor_methods::define_descriptor_methods;
use crate::wasi::host::ComponentHost;
use crate::wasi::routing;

pub(in crate::wasi) const TYPES: &str = "wasi:filesystem/types@0.3.0";
const PREOPENS: &str = "wasi:filesystem/preopens@0.3.0";

type Fd = Resource<Descriptor>;
type Store<'a> = StoreContextMut<'a, ComponentHost>;
/// The future that tells the guest how a stream ended.
type Completion = FutureReader<Result<(), ErrorCode>>;

/// Defines methods of `descriptor` as calls to Wasmtime's implementation, each made only if its
/// `$check` returns a permit.
macro_rules! define_checked_methods {
    ($instance:ident, $($name:ident($($arg:ident: $type:ty),*), |$call:ident| $check:expr;)*) => {$(
        let name = format!("[method]descriptor.{}", stringify!($name).replace('_', "-"));
        #[allow(unused_mut, reason = "routing overwrites only a descriptor and its path")]
        $instance.func_wrap_concurrent(&name, |store, ($(mut $arg,)*): ($($type,)*)| {
            Box::pin(async move {
                let gate = gate_of(store);
                let (_guard, checked) = lock_and_ask_gate(store, &gate, |$call| $check).await;
                let result = async {
                    let permit = checked.map_err(from_gate)?;
                    let result = WasiFilesystem::$name(&filesystem(store), $($arg),*).await;
                    finish_call(store, &permit, result)
                };
                to_guest_result(result.await)
            })
        })?;
    )*};
}

/// Defines methods of `descriptor` that read the metadata of a path, as calls to Wasmtime's
/// implementation after `$route`. They need no rule, because Landlock does not restrict them either.
macro_rules! define_metadata_methods {
    ($instance:ident, $($name:ident($($arg:ident: $type:ty),*), |$call:ident| $route:expr;)*) => {$(
        let name = format!("[method]descriptor.{}", stringify!($name).replace('_', "-"));
        #[allow(unused_mut, reason = "routing overwrites only a descriptor and its path")]
        $instance.func_wrap_concurrent(&name, |store, ($(mut $arg,)*): ($($type,)*)| {
            Box::pin(async move {
                let routed = store.with(|mut store| ask_gate(&store.as_context_mut(), |$call| $route));
                to_guest_result(match routed {
                    Ok(()) => WasiFilesystem::$name(&filesystem(store), $($arg),*).await,
                    Err(error) => Err(from_gate(error)),
                })
            })
        })?;
    )*};
}

/// Replaces the `wasi:filesystem` functions that take a path or need a check.
///
/// The remaining functions use a descriptor whose `open` was checked.
pub(super) fn add_to_linker(linker: &mut Linker<ComponentHost>) -> Result<()> {
    let mut types = linker.instance(TYPES)?;
    define_descriptor_methods!(types);
    types.func_wrap_concurrent("[method]descriptor.open-at", |store, arguments| {
        Box::pin(async move { to_guest_result(open_at(store, arguments).await) })
    })?;
    types.func_wrap_concurrent("[method]descriptor.rename-at", |store, arguments| {
        Box::pin(async move { to_guest_result(rename_at(store, arguments).await) })
    })?;
    types.func_wrap_async("[method]descriptor.read-directory", |store, (fd,)| {
        Box::new(async move { Ok((read_directory(store, fd).await?,)) })
    })?;
    types.func_wrap("[method]descriptor.read-via-stream", |store, (fd, offset): (Fd, u64)| {
        Ok((match store.data().files.standard_stream(fd.rep()) {
            Some(StandardStream::Stdin) => read_stdin(store)?,
            _ => WasiFilesystem::read_via_stream(filesystem_access(store), fd, offset)?,
        },))
    })?;
    types.func_wrap("[method]descriptor.write-via-stream", |store, (fd, data, offset)| {
        Ok((write(store, fd, data, Some(offset))?,))
    })?;
    types.func_wrap("[method]descriptor.append-via-stream", |store, (fd, data)| {
        Ok((write(store, fd, data, None)?,))
    })?;
    types.resource("descriptor", ResourceType::host::<Descriptor>(), |mut store, rep| {
        store.data_mut().files.record_close(rep);
        HostDescriptor::drop(&mut store.data_mut().filesystem(), Resource::new_own(rep))
    })?;

    linker.instance(PREOPENS)?.func_wrap("get-directories", |mut store: Store<'_>, ()| {
        let host = store.data_mut();
        let directories = preopens::Host::get_directories(&mut host.filesystem())?;
        Ok((host.record_preopens(directories)?,))
    })
}

fn gate_of(store: &Accessor<ComponentHost>) -> Arc<Gate> {
    store.with(|mut store| store.get().guest.gate.clone())
}

/// The view of the store that Wasmtime's asynchronous file functions take.
fn filesystem(store: &Accessor<ComponentHost>) -> Accessor<ComponentHost, WasiFilesystem> {
    store.with_getter::<WasiFilesystem>(|host| host.filesystem())
}

/// The view of the store that Wasmtime's synchronous file functions take.
fn filesystem_access(store: Store<'_>) -> Access<'_, ComponentHost, WasiFilesystem> {
    Access::<_, WasiFilesystem>::new(store, |host| host.filesystem())
}

fn capture_stack(store: impl AsContext) -> Arc<WasmBacktrace> {
    Arc::new(WasmBacktrace::force_capture(store))
}

/// Runs `check` for a synchronous function, which runs on its caller's stack throughout.
fn ask_gate<T>(store: &Store<'_>, check: impl FnOnce(FileCall<'_>) -> T) -> T {
    check(FileCall { files: &store.data().files, stack: &|| capture_stack(store) })
}

/// Takes the gate's lock on file calls, and runs `check` for an asynchronous function.
///
/// Wasmtime polls such a function on its caller's stack only the first time. A call that has to
/// wait for the lock therefore captures that stack first, for the function rules.
async fn lock_and_ask_gate<'a, T>(
    store: &Accessor<ComponentHost>,
    gate: &'a Gate,
    check: impl FnOnce(FileCall<'_>) -> T,
) -> (Option<CallGuard<'a>>, T) {
    let (mut locking, mut captured) = (pin!(gate.lock_file_calls()), None);
    let guard = std::future::poll_fn(|context| {
        let guard = locking.as_mut().poll(context);
        if guard.is_pending() && captured.is_none() {
            captured = Some(store.with(|store| capture_stack(&store)));
        }
        guard
    })
    .await;
    let checked = store.with(|store| {
        let stack = || captured.clone().unwrap_or_else(|| capture_stack(&store));
        check(FileCall { files: &store.as_context().data().files, stack: &stack })
    });
    (guard, checked)
}

/// Tells the gate how the call that `permit` allowed has ended, and returns the guest's result.
fn finish_call<T>(
    store: &Accessor<ComponentHost>,
    permit: &Permit,
    result: FilesystemResult<T>,
) -> FilesystemResult<T> {
    let outcome = outcome(&result);
    store.with(|mut store| store.get().files.finish_call(permit, outcome)).map_err(from_gate)?;
    result
}

fn follows_symlink(lookup: PathFlags) -> bool {
    lookup.contains(PathFlags::SYMLINK_FOLLOW)
}

async fn open_at(
    store: &Accessor<ComponentHost>,
    (mut fd, lookup, mut path, open_flags, flags): (
        Fd,
        PathFlags,
        String,
        OpenFlags,
        DescriptorFlags,
    ),
) -> FilesystemResult<Fd> {
    let request = OpenRequest {
        follow: follows_symlink(lookup),
        create: open_flags.contains(OpenFlags::CREATE),
        exclusive: open_flags.contains(OpenFlags::CREATE | OpenFlags::EXCLUSIVE),
        truncate: open_flags.contains(OpenFlags::TRUNCATE),
        directory: open_flags.contains(OpenFlags::DIRECTORY),
        read: flags.contains(DescriptorFlags::READ),
        write: flags.contains(DescriptorFlags::WRITE),
        // The guest chooses between writing and appending later, for each stream.
        append: true,
    };
    let gate = gate_of(store);
    let (_guard, checked) =
        lock_and_ask_gate(store, &gate, |call| routing::open(&call, &mut fd, &mut path, request))
            .await;
    let (permit, kind) = checked.map_err(from_gate)?;
    let result = match store.with(|mut store| store.get().files.open_special(&permit, request)) {
        None => {
            WasiFilesystem::open_at(&filesystem(store), fd, lookup, path, open_flags, flags).await
        }
        Some(Ok(file)) => store.with(|mut store| Ok(store.get().table.push(file)?)),
        Some(Err(error)) => Err(from_gate(error)),
    };
    let opened = finish_call(store, &permit, result)?;
    store.with(|mut store| store.get().files.finish_open(opened.rep(), permit, kind));
    Ok(opened)
}

async fn rename_at(
    store: &Accessor<ComponentHost>,
    (mut fd, mut from, mut to_fd, mut to): (Fd, String, Fd, String),
) -> FilesystemResult<()> {
    let (gate, filesystem) = (gate_of(store), filesystem(store));
    let (_guard, checked) = lock_and_ask_gate(store, &gate, |call| {
        let from = routing::entry(&call, &mut fd, &mut from)?;
        call.check_rename(from, routing::entry(&call, &mut to_fd, &mut to)?)
    })
    .await;
    let permit = checked.map_err(from_gate)?;
    let rename = || {
        let (fd, to_fd) = (Fd::new_borrow(fd.rep()), Fd::new_borrow(to_fd.rep()));
        WasiFilesystem::rename_at(&filesystem, fd, from.clone(), to_fd, to.clone())
    };
    let mut result = rename().await;
    if store.with(|mut store| store.get().files.prepare_retry(&permit, outcome(&result))) {
        result = rename().await;
    }
    finish_call(store, &permit, result)
}

/// A completion that reports `error` at once.
fn failed(store: &mut Store<'_>, error: ErrorCode) -> Result<Completion> {
    FutureReader::new(store, std::future::ready(wasmtime::error::Ok(Err(error))))
}

async fn read_directory(
    mut store: Store<'_>,
    fd: Fd,
) -> Result<(StreamReader<DirectoryEntry>, Completion)> {
    let gate = store.data().guest.gate.clone();
    let _guard = gate.lock_file_calls().await;
    let directory = match store.data().table.get(&fd)? {
        Descriptor::Dir(directory) => Ok(directory.dir.clone()),
        Descriptor::File(_) => Err(ErrorCode::NotDirectory),
    };
    let listed = directory.and_then(|directory| {
        let permit = ask_gate(&store, |call| call.check_list(fd.rep())).map_err(error_code)?;
        store.data_mut().files.finish_listing(&permit, Listing::read(directory)).map_err(error_code)
    });
    let result = listed.as_ref().map(drop).map_err(Clone::clone);
    let entries = (listed.into_iter().flatten())
        .map(|entry| DirectoryEntry { type_: descriptor_type(entry.kind), name: entry.name });
    let entries = StreamReader::new(&mut store, Vec::from_iter(entries))?;
    Ok((entries, FutureReader::new(&mut store, std::future::ready(wasmtime::error::Ok(result)))?))
}

/// A FIFO or a socket is `Other`, as in Wasmtime's `stat`.
fn descriptor_type(kind: FileType) -> DescriptorType {
    match kind {
        FileType::RegularFile => DescriptorType::RegularFile,
        FileType::Directory => DescriptorType::Directory,
        FileType::Symlink => DescriptorType::SymbolicLink,
        FileType::CharacterDevice => DescriptorType::CharacterDevice,
        FileType::BlockDevice => DescriptorType::BlockDevice,
        FileType::Fifo | FileType::Socket | FileType::Unknown => DescriptorType::Other(None),
    }
}

/// Writes `data` to the file at `offset`, or appends it if there is none.
fn write(
    mut store: Store<'_>,
    fd: Fd,
    mut data: StreamReader<u8>,
    offset: Option<u64>,
) -> Result<Completion> {
    match store.data().files.standard_stream(fd.rep()) {
        Some(StandardStream::Stdout) => return write_stdout(store, data),
        Some(StandardStream::Stderr) => return write_stderr(store, data),
        Some(StandardStream::Stdin) | None => {}
    }
    if offset.is_some()
        && let Err(error) = ask_gate(&store, |call| call.check_overwrite(fd.rep()))
    {
        data.close(&mut store)?;
        return failed(&mut store, error_code(error));
    }
    let host = store.data();
    // Wasmtime refuses the other descriptors, so they need no space.
    if let Some(review) = host.guest.gate.review()
        && let Descriptor::File(file) = host.table.get(&fd)?
        && !file.perms.write_not_permitted()
    {
        let (writer, result) = ReservingWriter::new(file.file.clone(), offset, review.clone());
        data.pipe(&mut store, writer)?;
        return FutureReader::new(&mut store, result);
    }
    let store = filesystem_access(store);
    match offset {
        Some(offset) => WasiFilesystem::write_via_stream(store, fd, data, offset),
        None => WasiFilesystem::append_via_stream(store, fd, data),
    }
}

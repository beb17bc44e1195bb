//! `wasi:filesystem`, with each function that reaches a file replaced by a wrapper that asks the
//! gate first. The checks are those of WASI 0.2.
//!
//! A guest can have many of these calls under way at once. Where the gate is the only layer that
//! enforces a rule, Wasmtime makes each call on the current thread. A call then runs from its check
//! to its end within one poll, and the guest can neither overtake nor cancel it halfway.

use std::pin::pin;
use std::sync::Arc;

use wasmlsm_policy::FileKind;
use wasmtime::component::{
    Access, Accessor, FutureReader, Linker, Resource, ResourceType, StreamReader,
};
use wasmtime::{AsContext, Result, StoreContextMut, WasmBacktrace};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystem, WasiFilesystemView};
use wasmtime_wasi::p3::bindings::filesystem::preopens;
use wasmtime_wasi::p3::bindings::filesystem::types::{
    DescriptorFlags, DirectoryEntry, ErrorCode, HostDescriptor, HostDescriptorWithStore,
    NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p3::filesystem::FilesystemResult;

use super::file_error::{error_code, from_gate, outcome, to_guest_result};
use super::reserving_writer::ReservingWriter;
use crate::gate::{CallGuard, FileCall, Gate, OpenRequest, Permit};
use crate::wasi::host::ComponentHost;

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
        $instance.func_wrap_concurrent(&name, |store, ($($arg,)*): ($($type,)*)| {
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

/// Replaces the `wasi:filesystem` functions that need a check.
///
/// The remaining functions either use a descriptor whose `open` was checked, or read metadata,
/// which Landlock does not restrict either.
pub(super) fn add_to_linker(linker: &mut Linker<ComponentHost>) -> Result<()> {
    let mut types = linker.instance(TYPES)?;
    define_checked_methods! { types,
        set_size(fd: Fd, size: u64), |call| call.check_resize(fd.rep());
        set_times(fd: Fd, accessed: NewTimestamp, modified: NewTimestamp),
            |call| call.check_set_times(fd.rep(), None);
        set_times_at(fd: Fd, lookup: PathFlags, path: String, accessed: NewTimestamp, modified: NewTimestamp),
            |call| call.check_set_times(fd.rep(), Some((&path, lookup.contains(PathFlags::SYMLINK_FOLLOW))));
        create_directory_at(fd: Fd, path: String), |call| call.check_create((fd.rep(), &path), FileKind::Dir);
        symlink_at(fd: Fd, target: String, path: String), |call| call.check_create((fd.rep(), &path), FileKind::Symlink);
        unlink_file_at(fd: Fd, path: String), |call| call.check_remove((fd.rep(), &path));
        remove_directory_at(fd: Fd, path: String), |call| call.check_remove((fd.rep(), &path));
        link_at(fd: Fd, lookup: PathFlags, path: String, to_fd: Fd, to: String),
            |call| call.check_hard_link((fd.rep(), &path), (to_fd.rep(), &to));
    }
    types.func_wrap_concurrent("[method]descriptor.open-at", |store, arguments| {
        Box::pin(async move { to_guest_result(open_at(store, arguments).await) })
    })?;
    types.func_wrap_concurrent("[method]descriptor.rename-at", |store, arguments| {
        Box::pin(async move { to_guest_result(rename_at(store, arguments).await) })
    })?;
    types.func_wrap_async("[method]descriptor.read-directory", |store, (fd,)| {
        Box::new(async move { Ok((read_directory(store, fd).await?,)) })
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
        for ((fd, _), index) in directories.iter().zip(&host.preopen_indices) {
            host.files.record_preopen(fd.rep(), host.guest.preopens[*index].path());
        }
        Ok((directories,))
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

async fn open_at(
    store: &Accessor<ComponentHost>,
    (fd, lookup, path, open_flags, flags): (Fd, PathFlags, String, OpenFlags, DescriptorFlags),
) -> FilesystemResult<Fd> {
    let request = OpenRequest {
        follow: lookup.contains(PathFlags::SYMLINK_FOLLOW),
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
        lock_and_ask_gate(store, &gate, |call| call.check_open((fd.rep(), &path), request)).await;
    let (permit, kind) = checked.map_err(from_gate)?;
    let result = match store.with(|mut store| store.get().files.open_append_only(&permit, request))
    {
        None => {
            WasiFilesystem::open_at(&filesystem(store), fd, lookup, path, open_flags, flags).await
        }
        Some(Ok(file)) => store.with(|mut store| Ok(store.get().table.push(file)?)),
        Some(Err(error)) => Err(from_gate(error)),
    };
    let opened = finish_call(store, &permit, result)?;
    store.with(|mut store| store.get().files.record_open(opened.rep(), permit.path, kind));
    Ok(opened)
}

async fn rename_at(
    store: &Accessor<ComponentHost>,
    (fd, from, to_fd, to): (Fd, String, Fd, String),
) -> FilesystemResult<()> {
    let (gate, filesystem, fd, to_fd) = (gate_of(store), filesystem(store), fd.rep(), to_fd.rep());
    let (_guard, checked) =
        lock_and_ask_gate(store, &gate, |call| call.check_rename((fd, &from), (to_fd, &to))).await;
    let permit = checked.map_err(from_gate)?;
    let rename = || {
        let (fd, to_fd) = (Fd::new_borrow(fd), Fd::new_borrow(to_fd));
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
    if let Err(error) = ask_gate(&store, |call| call.check_list(fd.rep())) {
        let entries = StreamReader::new(&mut store, std::iter::empty())?;
        return Ok((entries, failed(&mut store, error_code(error))?));
    }
    let listing = WasiFilesystem::read_directory(filesystem_access(store), fd);
    // The listing may have tainted the task, and is open now.
    gate.sync_taint();
    listing
}

/// Writes `data` to the file at `offset`, or appends it if there is none.
fn write(
    mut store: Store<'_>,
    fd: Fd,
    mut data: StreamReader<u8>,
    offset: Option<u64>,
) -> Result<Completion> {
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

//! `wasi:filesystem`, with each function that reaches a file replaced by a wrapper that asks the
//! gate first.
//!
//! The wrappers are defined on the linker and not through Wasmtime's host traits. Trait methods do
//! not receive the store, which the gate needs to capture the guest's stack.

use wasmlsm_policy::FileKind;
use wasmtime::component::{Linker, Resource};
use wasmtime::{Result, StoreContextMut, WasmBacktrace};
use wasmtime_wasi::cli::WasiCliView;
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::bindings::cli::{stderr, stdin, stdout};
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    Descriptor, DescriptorFlags, ErrorCode, Host, HostDescriptor, NewTimestamp, OpenFlags,
    PathFlags,
};
use wasmtime_wasi::p2::{DynOutputStream, FsError, FsResult};

use super::reserving_stream::ReservingStream;
use crate::gate::{FileCall, OpenRequest, Outcome, StandardStream};
use crate::wasi::descriptor_methods::define_descriptor_methods;
use crate::wasi::host::ComponentHost;
use crate::wasi::routing;

pub(in crate::wasi) const TYPES: &str = "wasi:filesystem/types@0.2.12";
const PREOPENS: &str = "wasi:filesystem/preopens@0.2.12";

type Fd = Resource<Descriptor>;
type Store<'a> = StoreContextMut<'a, ComponentHost>;

/// Runs `check` with the instance's gate state and a way to capture its stack.
fn ask_gate<T>(store: &Store<'_>, check: impl FnOnce(FileCall<'_>) -> T) -> T {
    check(FileCall {
        files: &store.data().files,
        stack: &|| WasmBacktrace::force_capture(store).into(),
    })
}

fn outcome<T>(result: &FsResult<T>) -> Outcome {
    match result.as_ref().map_err(FsError::downcast_ref) {
        Ok(_) => Outcome::Succeeded,
        Err(Some(ErrorCode::Access)) => Outcome::AccessDenied,
        Err(Some(ErrorCode::Io)) => Outcome::IoError,
        Err(_) => Outcome::OtherError,
    }
}

/// Converts `result` to the value that the guest gets, or to a trap.
fn to_guest_result<T>(
    host: &mut ComponentHost,
    result: FsResult<T>,
) -> Result<(Result<T, ErrorCode>,)> {
    Ok((match result {
        Ok(value) => Ok(value),
        Err(error) => Err(host.filesystem().convert_error_code(error)?),
    },))
}

/// Defines methods of `descriptor` as calls to Wasmtime's implementation, each made only if its
/// `$check` returns a permit.
macro_rules! define_checked_methods {
    ($instance:ident, $($name:ident($($arg:ident: $type:ty),*), |$call:ident| $check:expr;)*) => {$(
        let name = format!("[method]descriptor.{}", stringify!($name).replace('_', "-"));
        #[allow(unused_mut, reason = "routing overwrites only a descriptor and its path")]
        $instance.func_wrap_async(&name, |mut store: Store<'_>, ($(mut $arg,)*): ($($type,)*)| {
            Box::new(async move {
                let gate = store.data().guest.gate.clone();
                let _guard = gate.lock_file_calls().await;
                let (checked, host) = (ask_gate(&store, |$call| $check), store.data_mut());
                let result = async {
                    let permit = checked?;
                    let result = host.filesystem().$name($($arg),*).await;
                    host.files.finish_call(&permit, outcome(&result))?;
                    result
                };
                let result = result.await;
                to_guest_result(host, result)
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
        $instance.func_wrap_async(&name, |mut store: Store<'_>, ($(mut $arg,)*): ($($type,)*)| {
            Box::new(async move {
                let (routed, host) = (ask_gate(&store, |$call| $route), store.data_mut());
                let result = match routed {
                    Ok(()) => host.filesystem().$name($($arg),*).await,
                    Err(code) => Err(code.into()),
                };
                to_guest_result(host, result)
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
    super::listing::add_to_linker(&mut types)?;
    types.func_wrap_async("[method]descriptor.open-at", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = open_at(&mut store, arguments).await;
            to_guest_result(store.data_mut(), result)
        })
    })?;
    types.func_wrap_async("[method]descriptor.rename-at", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = rename_at(&mut store, arguments).await;
            to_guest_result(store.data_mut(), result)
        })
    })?;
    types.func_wrap_async("[method]descriptor.write", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = write(&mut store, arguments).await;
            to_guest_result(store.data_mut(), result)
        })
    })?;
    types.func_wrap(
        "[method]descriptor.read-via-stream",
        |mut store: Store<'_>, (fd, offset): (Fd, u64)| {
            let host = store.data_mut();
            let result = match host.files.standard_stream(fd.rep()) {
                Some(StandardStream::Stdin) => Ok(stdin::Host::get_stdin(&mut host.cli())?),
                _ => host.filesystem().read_via_stream(fd, offset),
            };
            to_guest_result(host, result)
        },
    )?;
    types.func_wrap(
        "[method]descriptor.write-via-stream",
        |mut store: Store<'_>, (fd, offset)| {
            let result = output_stream(&mut store, fd, Some(offset));
            to_guest_result(store.data_mut(), result)
        },
    )?;
    types.func_wrap("[method]descriptor.append-via-stream", |mut store: Store<'_>, (fd,)| {
        let result = output_stream(&mut store, fd, None);
        to_guest_result(store.data_mut(), result)
    })?;
    types.resource(
        "descriptor",
        wasmtime::component::ResourceType::host::<Descriptor>(),
        |mut store, rep| {
            store.data_mut().files.record_close(rep);
            HostDescriptor::drop(&mut store.data_mut().filesystem(), Resource::new_own(rep))
        },
    )?;

    linker.instance(PREOPENS)?.func_wrap("get-directories", |mut store: Store<'_>, ()| {
        let host = store.data_mut();
        let directories = preopens::Host::get_directories(&mut host.filesystem())?;
        Ok((host.record_preopens(directories)?,))
    })
}

fn follows_symlink(lookup: PathFlags) -> bool {
    lookup.contains(PathFlags::SYMLINK_FOLLOW)
}

async fn open_at(
    store: &mut Store<'_>,
    (mut fd, lookup, mut path, open_flags, flags): (
        Fd,
        PathFlags,
        String,
        OpenFlags,
        DescriptorFlags,
    ),
) -> FsResult<Fd> {
    let request = OpenRequest {
        follow: follows_symlink(lookup),
        create: open_flags.contains(OpenFlags::CREATE),
        exclusive: open_flags.contains(OpenFlags::CREATE | OpenFlags::EXCLUSIVE),
        truncate: open_flags.contains(OpenFlags::TRUNCATE),
        directory: open_flags.contains(OpenFlags::DIRECTORY),
        read: flags.contains(DescriptorFlags::READ),
        write: flags.contains(DescriptorFlags::WRITE),
        // In WASI 0.2 the guest chooses between writing and appending later, for each stream.
        append: true,
    };
    let gate = store.data().guest.gate.clone();
    let _guard = gate.lock_file_calls().await;
    let (permit, kind) = ask_gate(store, |call| routing::open(&call, &mut fd, &mut path, request))?;
    let host = store.data_mut();
    let result = match host.files.open_special(&permit, request) {
        None => host.filesystem().open_at(fd, lookup, path, open_flags, flags).await,
        Some(file) => file.map_err(FsError::from).and_then(|file| Ok(host.table.push(file)?)),
    };
    host.files.finish_call(&permit, outcome(&result))?;
    result.inspect(|opened| host.files.finish_open(opened.rep(), permit, kind))
}

async fn rename_at(
    store: &mut Store<'_>,
    (mut fd, mut from, mut to_fd, mut to): (Fd, String, Fd, String),
) -> FsResult<()> {
    let gate = store.data().guest.gate.clone();
    let _guard = gate.lock_file_calls().await;
    let permit = ask_gate(store, |call| {
        let from = routing::entry(&call, &mut fd, &mut from)?;
        call.check_rename(from, routing::entry(&call, &mut to_fd, &mut to)?)
    })?;
    let host = store.data_mut();
    let [borrowed_fd, borrowed_to_fd] = [&fd, &to_fd].map(|fd| Fd::new_borrow(fd.rep()));
    let mut result =
        host.filesystem().rename_at(borrowed_fd, from.clone(), borrowed_to_fd, to.clone()).await;
    if host.files.prepare_retry(&permit, outcome(&result)) {
        result = host.filesystem().rename_at(fd, from, to_fd, to).await;
    }
    host.files.finish_call(&permit, outcome(&result))?;
    result
}

async fn write(store: &mut Store<'_>, (fd, bytes, offset): (Fd, Vec<u8>, u64)) -> FsResult<u64> {
    ask_gate(store, |call| call.check_overwrite(fd.rep()))?;
    let _reservation = ask_gate(store, |call| call.reserve_write(fd.rep(), || bytes.len() as u64))?;
    store.data_mut().filesystem().write(fd, bytes, offset).await
}

/// Returns a stream that writes to `fd` at `offset`, or that appends if there is none.
fn output_stream(
    store: &mut Store<'_>,
    fd: Fd,
    offset: Option<u64>,
) -> FsResult<Resource<DynOutputStream>> {
    let host = store.data_mut();
    let stream = match (host.files.standard_stream(fd.rep()), offset) {
        (Some(StandardStream::Stdout), _) => {
            return stdout::Host::get_stdout(&mut host.cli()).map_err(FsError::trap);
        }
        (Some(StandardStream::Stderr), _) => {
            return stderr::Host::get_stderr(&mut host.cli()).map_err(FsError::trap);
        }
        (_, None) => host.filesystem().append_via_stream(fd)?,
        (_, Some(offset)) => {
            ask_gate(store, |call| call.check_overwrite(fd.rep()))?;
            store.data_mut().filesystem().write_via_stream(fd, offset)?
        }
    };
    wrap_for_review(store.data_mut(), stream)
}

/// Under review, replaces a file's stream with one that reserves disk space for each write.
fn wrap_for_review(
    host: &mut ComponentHost,
    stream: Resource<DynOutputStream>,
) -> FsResult<Resource<DynOutputStream>> {
    let Some(review) = host.guest.gate.review() else { return Ok(stream) };
    let stream = ReservingStream::new(host.table.delete(stream)?, review.clone());
    Ok(host.table.push::<DynOutputStream>(Box::new(stream))?)
}

//! `wasi:filesystem`: Wasmtime's functions, with those that reach a file shadowed by gated ones.
//!
//! They are not methods of its host traits, since those are not given the store, and so the stack.

use wasmlsm_policy::FileKind;
use wasmtime::component::{Linker, Resource};
use wasmtime::{Result, StoreContextMut, WasmBacktrace};
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    Descriptor, DescriptorFlags, ErrorCode, Host, HostDescriptor, NewTimestamp, OpenFlags,
    PathFlags,
};
use wasmtime_wasi::p2::{DynOutputStream, FsError, FsResult};

use super::stream::ReservingStream;
use crate::gate::descriptors::Outcome;
use crate::gate::files::{Call, Open};
use crate::host::ComponentHost;

/// The version that Wasmtime defines. Were it another, no component would link.
const TYPES: &str = "wasi:filesystem/types@0.2.12";
const PREOPENS: &str = "wasi:filesystem/preopens@0.2.12";

type Fd = Resource<Descriptor>;
type Store<'a> = StoreContextMut<'a, ComponentHost>;

fn judge<T>(store: &Store<'_>, verdict: impl FnOnce(Call<'_>) -> T) -> T {
    verdict(Call { files: &store.data().files, stack: &|| WasmBacktrace::force_capture(store) })
}

fn outcome<T>(result: &FsResult<T>) -> Outcome {
    match result.as_ref().map_err(FsError::downcast_ref) {
        Ok(_) => Outcome::Done,
        Err(Some(ErrorCode::Access)) => Outcome::Refused,
        Err(Some(ErrorCode::Io)) => Outcome::Unexplained,
        Err(_) => Outcome::Failed,
    }
}

/// What the guest gets, unless it traps.
fn answer<T>(host: &mut ComponentHost, result: FsResult<T>) -> Result<(Result<T, ErrorCode>,)> {
    Ok((match result {
        Ok(value) => Ok(value),
        Err(error) => Err(host.filesystem().convert_error_code(error)?),
    },))
}

/// Defines methods of `descriptor` as Wasmtime's, if their verdict allows it.
macro_rules! guard {
    ($instance:ident, $($name:ident($($arg:ident: $type:ty),*), |$call:ident| $verdict:expr;)*) => {$(
        let name = format!("[method]descriptor.{}", stringify!($name).replace('_', "-"));
        $instance.func_wrap_async(&name, |mut store: Store<'_>, ($($arg,)*): ($($type,)*)| {
            Box::new(async move {
                let gate = store.data().world.gate.clone();
                let _turn = gate.turn().await;
                let (verdict, host) = (judge(&store, |$call| $verdict), store.data_mut());
                let result = async {
                    let pass = verdict?;
                    let result = host.filesystem().$name($($arg),*).await;
                    host.files.ended(&pass, outcome(&result))?;
                    result
                };
                let result = result.await;
                answer(host, result)
            })
        })?;
    )*};
}

/// The other methods use what an open has been given, or read what Landlock lets anyone read.
pub(super) fn shadow(linker: &mut Linker<ComponentHost>) -> Result<()> {
    // A function of a version that is not the linker's would go unused, and the gate with it.
    let mut types = linker.allow_shadowing(false).instance(TYPES)?;
    let is_taken = types.func_wrap("filesystem-error-code", |_, ()| Ok(())).is_err();
    wasmtime::ensure!(is_taken, "Wasmtime does not define {TYPES}");

    let mut types = linker.allow_shadowing(true).instance(TYPES)?;
    guard! { types,
        read_directory(fd: Fd), |call| call.list(fd.rep());
        set_size(fd: Fd, size: u64), |call| call.resize(fd.rep());
        set_times(fd: Fd, accessed: NewTimestamp, modified: NewTimestamp),
            |call| call.set_times(fd.rep(), None);
        set_times_at(fd: Fd, lookup: PathFlags, path: String, accessed: NewTimestamp, modified: NewTimestamp),
            |call| call.set_times(fd.rep(), Some((&path, lookup.contains(PathFlags::SYMLINK_FOLLOW))));
        create_directory_at(fd: Fd, path: String), |call| call.make((fd.rep(), &path), FileKind::Dir);
        symlink_at(fd: Fd, target: String, path: String), |call| call.make((fd.rep(), &path), FileKind::Symlink);
        unlink_file_at(fd: Fd, path: String), |call| call.remove((fd.rep(), &path));
        remove_directory_at(fd: Fd, path: String), |call| call.remove((fd.rep(), &path));
        link_at(fd: Fd, lookup: PathFlags, path: String, to_fd: Fd, to: String),
            |call| call.link((fd.rep(), &path), (to_fd.rep(), &to));
    }
    types.func_wrap_async("[method]descriptor.open-at", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = open_at(&mut store, arguments).await;
            answer(store.data_mut(), result)
        })
    })?;
    types.func_wrap_async("[method]descriptor.rename-at", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = rename_at(&mut store, arguments).await;
            answer(store.data_mut(), result)
        })
    })?;
    types.func_wrap_async("[method]descriptor.write", |mut store: Store<'_>, arguments| {
        Box::new(async move {
            let result = write(&mut store, arguments).await;
            answer(store.data_mut(), result)
        })
    })?;
    types.func_wrap(
        "[method]descriptor.write-via-stream",
        |mut store: Store<'_>, (fd, offset): (Fd, u64)| {
            let (verdict, host) =
                (judge(&store, |call| call.overwrite(fd.rep())), store.data_mut());
            let result = verdict
                .map_err(FsError::from)
                .and_then(|()| host.filesystem().write_via_stream(fd, offset))
                .and_then(|stream| reserving(host, stream));
            answer(host, result)
        },
    )?;
    types.func_wrap("[method]descriptor.append-via-stream", |mut store: Store<'_>, (fd,)| {
        let host = store.data_mut();
        let result = host.filesystem().append_via_stream(fd);
        let result = result.and_then(|stream| reserving(host, stream));
        answer(host, result)
    })?;
    types.resource(
        "descriptor",
        wasmtime::component::ResourceType::host::<Descriptor>(),
        |mut store, rep| {
            store.data_mut().files.closed(rep);
            HostDescriptor::drop(&mut store.data_mut().filesystem(), Resource::new_own(rep))
        },
    )?;

    linker.instance(PREOPENS)?.func_wrap("get-directories", |mut store: Store<'_>, ()| {
        let host = store.data_mut();
        let folders = preopens::Host::get_directories(&mut host.filesystem())?;
        for ((fd, _), index) in folders.iter().zip(&host.preopened) {
            host.files.preopened(fd.rep(), host.world.preopens[*index].path());
        }
        Ok((folders,))
    })
}

async fn open_at(
    store: &mut Store<'_>,
    (fd, lookup, path, how, flags): (Fd, PathFlags, String, OpenFlags, DescriptorFlags),
) -> FsResult<Fd> {
    let open = Open {
        follow: lookup.contains(PathFlags::SYMLINK_FOLLOW),
        create: how.contains(OpenFlags::CREATE),
        exclusive: how.contains(OpenFlags::CREATE | OpenFlags::EXCLUSIVE),
        truncate: how.contains(OpenFlags::TRUNCATE),
        directory: how.contains(OpenFlags::DIRECTORY),
        read: flags.contains(DescriptorFlags::READ),
        write: flags.contains(DescriptorFlags::WRITE),
        // Each stream chooses for itself.
        append: true,
    };
    let gate = store.data().world.gate.clone();
    let _turn = gate.turn().await;
    let (pass, kind) = judge(store, |call| call.open((fd.rep(), &path), open))?;
    let host = store.data_mut();
    let result = match host.files.open_to_append(&pass, open) {
        None => host.filesystem().open_at(fd, lookup, path, how, flags).await,
        Some(file) => file.map_err(FsError::from).and_then(|file| Ok(host.table.push(file)?)),
    };
    host.files.ended(&pass, outcome(&result))?;
    result.inspect(|opened| host.files.opened(opened.rep(), pass.path, kind))
}

async fn rename_at(
    store: &mut Store<'_>,
    (fd, from, to_fd, to): (Fd, String, Fd, String),
) -> FsResult<()> {
    let gate = store.data().world.gate.clone();
    let _turn = gate.turn().await;
    let pass = judge(store, |call| call.rename((fd.rep(), &from), (to_fd.rep(), &to)))?;
    let host = store.data_mut();
    let [first, second] = [&fd, &to_fd].map(|fd| Fd::new_borrow(fd.rep()));
    let mut result = host.filesystem().rename_at(first, from.clone(), second, to.clone()).await;
    if host.files.is_worth_retrying(&pass, outcome(&result)) {
        result = host.filesystem().rename_at(fd, from, to_fd, to).await;
    }
    host.files.ended(&pass, outcome(&result))?;
    result
}

async fn write(store: &mut Store<'_>, (fd, bytes, offset): (Fd, Vec<u8>, u64)) -> FsResult<u64> {
    judge(store, |call| call.overwrite(fd.rep()))?;
    let _reservation = judge(store, |call| call.reserve_write(fd.rep(), || bytes.len() as u64))?;
    store.data_mut().filesystem().write(fd, bytes, offset).await
}

/// Under review, replaces a file's stream with one that reserves room for each write.
fn reserving(
    host: &mut ComponentHost,
    stream: Resource<DynOutputStream>,
) -> FsResult<Resource<DynOutputStream>> {
    let Some(review) = host.world.gate.review.get() else { return Ok(stream) };
    let stream = ReservingStream::new(host.table.delete(stream)?, review.clone());
    Ok(host.table.push::<DynOutputStream>(Box::new(stream))?)
}

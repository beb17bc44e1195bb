//! Applies the gate's routes to the arguments of a component's file calls.
//!
//! Each function overwrites the call's descriptor and path, so that Wasmtime cannot receive other
//! arguments than the ones that the gate has checked.

use wasmlsm_policy::FileKind;
use wasmtime::component::Resource;
use wasmtime_wasi::filesystem::Descriptor;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use crate::gate::{FileCall, OpenRequest, PathAt, Permit, Route};

type Fd = Resource<Descriptor>;

fn apply<'a>(route: Route, fd: &mut Fd, path: &'a mut String) -> PathAt<'a> {
    (*fd, *path) = (Fd::new_borrow(route.fd), route.path);
    (route.fd, path)
}

/// Routes and checks an `open`.
pub(super) fn open(
    call: &FileCall<'_>,
    fd: &mut Fd,
    path: &mut String,
    request: OpenRequest,
) -> Result<(Permit, FileKind), ErrorCode> {
    let (route, permit, kind) = call.route_and_check_open((fd.rep(), path), request)?;
    apply(route, fd, path);
    Ok((permit, kind))
}

/// Routes the path of a directory entry that the call creates, renames or links.
pub(super) fn entry<'a>(
    call: &FileCall<'_>,
    fd: &mut Fd,
    path: &'a mut String,
) -> Result<PathAt<'a>, ErrorCode> {
    Ok(apply(call.route_change((fd.rep(), path), false)?, fd, path))
}

/// Routes and checks an `unlink` or an `rmdir`.
pub(super) fn remove(
    call: &FileCall<'_>,
    fd: &mut Fd,
    path: &mut String,
) -> Result<Permit, ErrorCode> {
    let (permit, route) = call.route_and_check_remove((fd.rep(), path))?;
    apply(route, fd, path);
    Ok(permit)
}

/// Routes and checks setting the times of a path.
pub(super) fn set_times(
    call: &FileCall<'_>,
    fd: &mut Fd,
    path: &mut String,
    follow: bool,
) -> Result<Permit, ErrorCode> {
    let (fd, path) = apply(call.route_change((fd.rep(), path), follow)?, fd, path);
    call.check_set_times(fd, Some((path, follow)))
}

/// Routes a path whose metadata or symlink target the call reads.
pub(super) fn metadata(
    call: &FileCall<'_>,
    fd: &mut Fd,
    path: &mut String,
    follow: bool,
) -> Result<(), ErrorCode> {
    apply(call.route_metadata((fd.rep(), path), follow)?, fd, path);
    Ok(())
}

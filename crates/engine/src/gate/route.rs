//! Chooses the directory from which a call's path is resolved.
//!
//! Wasmtime resolves a path only beneath the directory that the call names. A path that belongs
//! elsewhere is therefore rewritten, to another preopen and a path beneath that one. This happens
//! to a path that leaves its preopen through `..` or a symlink, and to an absolute path that arrives
//! at the [working directory](super::working_directory).
//!
//! Routing grants nothing, because the guest could have named the [`Route`] itself. A wrapper must
//! give the same route to the gate's check and to Wasmtime, so that the file which is judged is the
//! file which is used.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use wasmlsm_audit::Op;
use wasmlsm_policy::{FileKind, Rights, RuleDestination};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::descriptors::{FileGate, PathAt};
use super::files::{FileCall, OpenRequest, Permit, without_trailing_slashes};
use super::resolve::{MAX_SYMLINKS, ResolveError, ResolvedPath};
use super::state::Gate;
use super::working_directory::Purpose;

/// A directory descriptor of the guest, and a path beneath it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub fd: u32,
    pub path: String,
}

impl Route {
    pub fn at(&self) -> PathAt<'_> {
        (self.fd, &self.path)
    }
}

impl From<PathAt<'_>> for Route {
    fn from((fd, path): PathAt<'_>) -> Self {
        Self { fd, path: path.into() }
    }
}

impl FileCall<'_> {
    /// Routes an `open`, and checks it as [`Self::check_open`] does.
    pub fn route_and_check_open(
        &self,
        at: PathAt<'_>,
        request: OpenRequest,
    ) -> Result<(Route, Permit, FileKind), ErrorCode> {
        let purpose = if request.writes() { Purpose::Change } else { Purpose::Read };
        let mut route = Route::from(self.files.choose_start(at, purpose));
        // Most paths stay beneath their directory, and checking first resolves those only once.
        let mut checked = self.check_open(route.at(), request);
        if matches!(checked, Err(ErrorCode::NotPermitted)) {
            route = self.files.follow_route(route, request.follows_symlink())?.0;
            checked = self.check_open(route.at(), request);
        }
        if let Err(error) = checked {
            self.report_if_covered(
                route.at(),
                request.follows_symlink(),
                request.main_right(),
                error,
            );
        }
        checked.map(|(permit, kind)| (route, permit, kind))
    }

    /// Routes an `unlink` or an `rmdir`, and checks it as [`Self::check_remove`] does.
    ///
    /// Wasmtime takes `directory/` for `directory/.`, which cannot be removed, so the slash is
    /// dealt with here.
    pub fn route_and_check_remove(&self, at: PathAt<'_>) -> Result<(Permit, Route), ErrorCode> {
        let route = self.route_change(at, false)?;
        let entry = without_trailing_slashes(route.at());
        if entry != route.at()
            && self.files.resolve(entry, false)?.kind.is_some_and(|kind| kind != FileKind::Dir)
        {
            // WASI's conformance tests expect the usual error if the symlink leads out of the
            // guest's directories.
            return Err(match self.files.follow_route(entry.into(), true) {
                Err(ErrorCode::NotPermitted) => ErrorCode::NotPermitted,
                _ => ErrorCode::NotDirectory,
            });
        }
        Ok((self.check_remove(entry)?, entry.into()))
    }

    /// Routes a path that a call creates, removes, renames, links or sets the times of. `follow`
    /// says whether the call follows a symlink in the last component.
    pub fn route_change(&self, at: PathAt<'_>, follow: bool) -> Result<Route, ErrorCode> {
        let (fd, path) = self.files.choose_start(at, Purpose::Change);
        // These calls act on the last component itself, even if it is a symlink followed by a slash.
        let (_, trimmed) = if follow { (fd, path) } else { without_trailing_slashes((fd, path)) };
        let (mut route, _) = self.files.follow_route((fd, trimmed).into(), follow)?;
        route.path += &path[trimmed.len()..];
        Ok(route)
    }

    /// Routes a path whose metadata or symlink target a call reads. Such a call needs no rule.
    pub fn route_metadata(&self, at: PathAt<'_>, follow: bool) -> Result<Route, ErrorCode> {
        let start = self.files.choose_start(at, Purpose::Read);
        let (route, resolved) = self.files.follow_route(start.into(), follow)?;
        if resolved.as_ref().is_none_or(|file| file.kind.is_none()) {
            self.report_if_covered(route.at(), follow, Rights::READ, ErrorCode::NoEntry);
        }
        match resolved {
            // A standard stream has no file that Wasmtime can reach, so it looks like a device.
            Some(ResolvedPath { stream: Some(_), .. }) => {
                return Ok(self.files.route_to_null_device().unwrap_or(route));
            }
            Some(ResolvedPath { path, .. }) => self.files.detect_chdir(start.0, &path, self.stack),
            None => {}
        }
        Ok(route)
    }
}

impl FileGate {
    /// Returns a route to `/dev/null`, if a preopen contains it.
    pub fn route_to_null_device(&self) -> Option<Route> {
        route_into(self.preopen_paths(), Path::new("/"), OsStr::new("dev/null"))?.ok()
    }

    /// Moves `route` from preopen to preopen until its path stays beneath its directory, and
    /// returns it with the file that it resolves to. If the path cannot be resolved, the call will
    /// get that error from its check or from Wasmtime.
    fn follow_route(
        &self,
        mut route: Route,
        follow: bool,
    ) -> Result<(Route, Option<ResolvedPath>), ErrorCode> {
        let mut last_symlink = None;
        for _ in 0..=MAX_SYMLINKS {
            let rest = match self.try_resolve(route.at(), follow) {
                Err(ResolveError::LeavesBase { rest, symlink }) => {
                    last_symlink = symlink.or(last_symlink);
                    rest
                }
                resolved => return Ok((route, resolved.ok())),
            };
            // WASI promises that a path stays beneath a directory which the guest has opened, and
            // programs rely on that to handle untrusted paths.
            let Some(name) = self.preopen_name(route.fd) else {
                let reason = "it leads out of the directory that the guest opened, which WASI \
                              forbids; open it by its full path";
                return Err(self.refuse(last_symlink, reason));
            };
            // A symlink's target is a real path, while the guest's own `..` refers to the names of
            // the preopens. The two differ under `wasmlsm run --mapdir`.
            let next = match last_symlink {
                Some(_) => {
                    route_into(self.preopen_paths(), &self.descriptor(route.fd)?.path, &rest)
                }
                None => route_into(self.preopen_names(), name, &rest),
            };
            let base = &self.descriptor(route.fd)?.path;
            route = next.ok_or_else(|| {
                self.refuse(last_symlink.clone(), &dir_advice(&self.gate, base, &rest))
            })??;
        }
        Err(ErrorCode::Loop)
    }

    /// Returns Wasmtime's error for a path that leaves its directory. If a `symlink` caused that,
    /// the user may not know of it, so it is reported.
    fn refuse(&self, symlink: Option<PathBuf>, reason: &str) -> ErrorCode {
        if let Some(symlink) = symlink {
            self.report_denial(Op::Follow, &symlink, reason);
        }
        ErrorCode::NotPermitted
    }
}

/// Says how to give the guest the target of a symlink, which is at `rest` from the directory `base`.
fn dir_advice(gate: &Gate, base: &Path, rest: &OsStr) -> String {
    let target = wasmlsm_policy::path::absolute(base, Path::new(rest));
    let directory = target.ancestors().find(|path| path.is_dir()).unwrap_or(&target);
    let directory = directory.to_string_lossy();
    let is_standalone = gate.evaluator.watched().hints.destination != RuleDestination::Container;
    let flag = shlex::try_quote(&directory).ok().filter(|_| is_standalone);
    let flag = flag.map(|quoted| format!(", or add the target's directory with `--dir {quoted}`"));
    format!(
        "it leads out of the guest's directories; correct its target{}",
        flag.unwrap_or_default()
    )
}

/// Expresses `rest`, which starts at the directory `base`, relative to the innermost of
/// `preopens` that it enters. Returns `None` if it enters none, or climbs above `/`.
fn route_into<'a>(
    preopens: impl Iterator<Item = (u32, &'a Path)>,
    base: &Path,
    rest: &OsStr,
) -> Option<Result<Route, ErrorCode>> {
    let rest = rest.as_bytes();
    let mut path = if rest.starts_with(b"/") { "/".into() } else { base.to_owned() };
    let (mut has_descended, mut offset, mut consumed) = (false, 0, 0);
    for component in rest.split(|byte| *byte == b'/') {
        offset += component.len() + 1;
        match component {
            b"" | b"." => continue,
            // The name before this `..` may be a symlink, so only the resolver can apply it.
            b".." if has_descended => break,
            b".." => path.pop().then_some(())?,
            name => {
                has_descended = true;
                path.push(OsStr::from_bytes(name));
            }
        }
        consumed = offset - 1;
    }
    let containing = preopens.filter_map(|(fd, top)| Some((fd, path.strip_prefix(top).ok()?)));
    let (fd, inside) =
        containing.min_by_key(|(fd, inside)| (inside.as_os_str().len(), u32::MAX - fd))?;
    let inside = if inside == "" { b"." } else { inside.as_os_str().as_bytes() };
    let path = String::from_utf8([inside, &rest[consumed..]].concat());
    Some(path.map(|path| Route { fd, path }).map_err(|_| ErrorCode::IllegalByteSequence))
}

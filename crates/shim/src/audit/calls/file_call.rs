//! Says which operation of the policy a system call on files is.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use libc::c_int;
use wasmlsm_confine::bpf::failed_calls::{CallKind, PathCall};
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{FileKind, FileOp, Rights};

use super::as_int;
use super::container_root::{ContainerRoot, Resolved, Viewpoint};
use super::table::{Action, Flags, Signature};

/// A system call whose paths have been resolved.
pub struct FileCall {
    pub action: Action,
    flags: c_int,
    pub file: Resolved,
    /// The destination of a rename or a hard link.
    pub destination: Option<Resolved>,
    /// Whether the directory exists in which the call may create a file.
    has_directory: bool,
}

impl FileCall {
    pub fn resolve(call: &PathCall, pid: u32, root: &ContainerRoot) -> Option<Self> {
        let signature = Signature::of(call.number)?;
        let action = signature.action;
        let flags = match signature.flags {
            Flags::Fixed(flags) => flags,
            Flags::Argument(index) => as_int(call.arguments[index]),
        };
        let viewpoint = Viewpoint { root: &call.root, pid };
        let resolve = |index: usize, follow| {
            let (start, name) = call.paths.get(index)?;
            let mut name = name.as_bytes();
            if signature.kind() == CallKind::SocketAddress {
                // The name need not end with a NUL byte.
                let length = usize::try_from(as_int(call.arguments[2])).ok()?;
                name = &name[..name.len().min(length.checked_sub(size_of::<libc::sa_family_t>())?)];
            }
            (!name.is_empty() || accepts_descriptor(action)).then_some(())?;
            root.resolve(viewpoint, start, Path::new(OsStr::from_bytes(name)), follow)
        };
        let file = resolve(0, follows_symlink(action, flags))?;
        let destination = if signature.paths.len() > 1 { Some(resolve(1, false)?) } else { None };
        let created = destination.as_ref().unwrap_or(&file);
        let directory = created.path.parent().and_then(|parent| root.status(parent));
        let has_directory = directory
            .is_some_and(|status| FileKind::from_mode(status.stx_mode.into()) == FileKind::Dir);
        Some(Self { action, flags, file, destination, has_directory })
    }

    /// Treats a missing file as one that exists, and has the type that the call expects.
    pub fn assume_file_exists(&mut self) {
        let expects_directory = match self.action {
            Action::Open => self.has(libc::O_DIRECTORY),
            Action::Remove => self.has(libc::AT_REMOVEDIR),
            _ => false,
        };
        let kind = match self.action {
            Action::Create | Action::Bind => None,
            Action::Open if self.has(libc::O_CREAT) => None,
            Action::Connect => Some(FileKind::Socket),
            _ if expects_directory => Some(FileKind::Dir),
            _ => Some(FileKind::Regular),
        };
        (self.file.kind, self.has_directory) = (self.file.kind.or(kind), true);
    }

    fn has(&self, flag: c_int) -> bool {
        self.flags & flag == flag
    }

    /// Returns `None` if the call needs no rule, or would fail without a policy too.
    pub fn operation(&self, evaluator: &Evaluator) -> Option<FileOp<'_>> {
        let path = &*self.file.path;
        let create = |kind| {
            let is_possible = self.file.kind.is_none() && self.has_directory;
            is_possible.then_some(FileOp::Create { path, kind, rights: Rights::empty() })
        };
        let use_with = |rights| Some(FileOp::Use { path, rights });
        match (self.action, self.file.kind, &self.destination) {
            (Action::Open, ..) => self.open_operation(evaluator),
            (Action::Create, ..) => create(FileKind::from_mode(self.flags.cast_unsigned())),
            (Action::Bind, ..) => create(FileKind::Socket),
            (Action::Execute, Some(FileKind::Regular), _) => {
                use_with(Rights::READ | Rights::EXECUTE)
            }
            (Action::Truncate, Some(FileKind::Regular), _) => use_with(Rights::TRUNCATE),
            (Action::Ioctl, Some(FileKind::Char | FileKind::Block), _) => use_with(Rights::IOCTL),
            // Any right on a socket allows connecting to it.
            (Action::Connect, Some(FileKind::Socket), _) => {
                let allowed = evaluator.requested_rules().files().allowed(path);
                (allowed.is_empty() || allowed.contains(Rights::READ)).then_some(())?;
                use_with(Rights::READ)
            }
            (Action::SetTimes | Action::SetAttributes, Some(kind), _) => {
                Some(FileOp::SetTimes { path, kind })
            }
            (Action::Remove, Some(kind), _) => {
                let fits = (kind == FileKind::Dir) == self.has(libc::AT_REMOVEDIR);
                fits.then_some(FileOp::Remove { path, kind })
            }
            (Action::Link, Some(kind), Some(Resolved { path: to, kind: None })) => {
                self.has_directory.then_some(FileOp::Link { from: path, to, kind })
            }
            (Action::Rename, Some(kind), Some(Resolved { path: to, kind: replaces })) => {
                let is_refused =
                    replaces.is_some() && self.has(libc::RENAME_NOREPLACE.cast_signed());
                let rename = FileOp::Rename { from: path, to, kind, replaces: *replaces };
                (self.has_directory && !is_refused).then_some(rename)
            }
            _ => None,
        }
    }

    fn open_operation(&self, evaluator: &Evaluator) -> Option<FileOp<'_>> {
        let path = &*self.file.path;
        let write = match self.has(libc::O_APPEND) {
            true => evaluator.right_to_append(path),
            false => Rights::WRITE,
        };
        let mut rights = match self.flags & libc::O_ACCMODE {
            _ if self.has(libc::O_PATH) => return None,
            libc::O_RDONLY => Rights::READ,
            libc::O_WRONLY => write,
            libc::O_RDWR => Rights::READ | write,
            _ => return None,
        };
        match self.file.kind {
            None if self.has(libc::O_CREAT) && self.has_directory => {
                return Some(FileOp::Create { path, kind: FileKind::Regular, rights });
            }
            None | Some(FileKind::Symlink | FileKind::Socket) => return None,
            Some(_) if self.has(libc::O_CREAT | libc::O_EXCL) => return None,
            // The new file has no name, so the rights of its directory apply.
            Some(FileKind::Dir) if self.has(libc::O_TMPFILE) => {}
            Some(FileKind::Dir) if rights == Rights::READ => rights = Rights::LIST,
            Some(FileKind::Dir) => return None,
            Some(_) if self.has(libc::O_DIRECTORY) => return None,
            Some(kind) => {
                rights.set(Rights::TRUNCATE, kind == FileKind::Regular && self.has(libc::O_TRUNC));
            }
        }
        Some(FileOp::Use { path, rights })
    }
}

/// Whether an empty name means the descriptor itself. For any other call it is an error.
fn accepts_descriptor(action: Action) -> bool {
    matches!(action, Action::Execute | Action::SetTimes | Action::SetAttributes | Action::Ioctl)
}

fn follows_symlink(action: Action, flags: c_int) -> bool {
    let has = |flag| flags & flag == flag;
    match action {
        Action::Open => !has(libc::O_NOFOLLOW) && !has(libc::O_CREAT | libc::O_EXCL),
        Action::Link => has(libc::AT_SYMLINK_FOLLOW),
        Action::Create | Action::Remove | Action::Rename | Action::Bind => false,
        _ => !has(libc::AT_SYMLINK_NOFOLLOW),
    }
}

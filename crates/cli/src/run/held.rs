//! `wasmlsm run --review`

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use anyhow::{Context, Result, ensure};
use rustix::mount::MountPropagationFlags;
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use wasmlsm_audit::Identity;
use wasmlsm_confine::files::Confinement;
use wasmlsm_engine::review::{self, Request};
use wasmlsm_policy::node::Storage;
use wasmlsm_review::{Folder, Guard, Marks, Review};

use super::supervisor::Supervisor;

/// How many changes are listed at the end of a run.
const LISTED: usize = 50;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A review of each outermost folder in which the guest may change something.
pub fn create(storage: &Storage, identity: &Identity, confinement: &Confinement) -> Result<Review> {
    let mut written: Vec<_> =
        confinement.preopens.iter().filter(|own| !own.is_read_only()).collect();
    written.sort_by_key(|own| own.path());
    written.dedup_by(|later, earlier| later.path().starts_with(earlier.path()));
    for path in confinement.access.write_roots() {
        ensure!(
            written.iter().any(|own| path.starts_with(own.path())),
            "a rule writes to {}, and `--review` holds only what is in the guest's folders; narrow the rule to one of them",
            path.display()
        );
    }
    let folder = |own: &&wasmlsm_policy::Preopen| {
        Folder::new(own.path(), own.path())
            .with_context(|| format!("cannot hold {} for review", own.name()))
    };
    let folders = written.iter().map(folder).collect::<Result<_>>()?;
    Ok(Review::create(
        storage,
        identity.clone(),
        folders,
        if is_root() { Marks::Trusted } else { Marks::User },
    )?)
}

/// Moves this process to a mount namespace in which each folder has its layer over it.
pub fn enter(review: &Review) -> Result<()> {
    let (user, group, here) =
        (rustix::process::geteuid(), rustix::process::getegid(), std::env::current_dir()?);
    let unshare = || -> std::io::Result<()> {
        let kinds = if user.is_root() {
            UnshareFlags::NEWNS
        } else {
            UnshareFlags::NEWNS | UnshareFlags::NEWUSER
        };
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { rustix::thread::unshare_unsafe(kinds) }?;
        if !user.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", user.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", group.as_raw()))?;
        }
        Ok(rustix::mount::mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )?)
    };
    unshare().context("`--review` needs a user namespace, which this machine does not give; allow those, or run it as root")?;
    for (index, folder) in review.about.folders.iter().enumerate() {
        review.mount(index, &folder.source)?;
    }
    Ok(std::env::set_current_dir(here)?)
}

/// What watches a review while its guest runs.
pub struct Watch {
    _guard: Guard,
    answering: JoinHandle<io::Result<()>>,
}

impl Watch {
    /// Once the guest has ended, waits for the request that it may have left half done.
    pub fn finish(self) {
        // The socket fails whenever a guest is killed in a request, and nothing is lost by that.
        let _ = self.answering.join();
    }
}

/// Locks and watches the review, and answers the gate's requests on `socket`.
pub fn watch(
    review: &Review,
    storage: &Storage,
    supervisor: &Supervisor,
    socket: UnixStream,
) -> Result<Watch> {
    let (guest, most) = (supervisor.handle.clone(), storage.max_size >> 20);
    let kill = move || {
        anstream::eprintln!(
            "wasmlsm: killed, since the changes held for review exceed {most} MiB; commit or discard some"
        );
        let _ = rustix::process::pidfd_send_signal(&guest, Signal::KILL);
    };
    let guard = review.guard(storage, kill.clone())?;
    let (review, storage) = (review.clone(), storage.clone());
    let process = PathBuf::from(format!("/proc/{}", supervisor.guest.as_raw_pid()));
    let answer = move |request| match grant(&review, &storage, &process, request) {
        Ok(None) => {
            review.mark_overflowed();
            kill();
            None
        }
        Ok(granted) => granted,
        Err(error) => {
            anstream::eprintln!("wasmlsm: {error:#}");
            None
        }
    };
    // If this ends early the socket closes, and the gate refuses every further change.
    let answering = std::thread::Builder::new().spawn(move || review::serve(&socket, answer))?;
    Ok(Watch { _guard: guard, answering })
}

/// Answers the guest whose directory in `/proc` is `process`. `None` says that there is no room.
fn grant(
    review: &Review,
    storage: &Storage,
    process: &Path,
    request: Request,
) -> Result<Option<u64>> {
    match request {
        Request::Reserve { bytes, copies } => {
            let copy = match copies {
                Some((file, size)) if !review.is_copied_up(file.as_ref())? => size,
                _ => 0,
            };
            let unlinked = unlinked_size(process).context("cannot list the guest's open files")?;
            let granted = review.reserve(storage, bytes.saturating_add(copy), unlinked)?;
            Ok(granted.map(|granted| granted - copy))
        }
        Request::CopyUp(directory) => {
            let root = File::open(process.join("root")).context("cannot open the guest's root")?;
            Ok(review.copy_up(storage, root.as_fd(), directory.as_ref())?.then_some(0))
        }
    }
}

/// The disk space of the files under review that a process has deleted and still has open.
fn unlinked_size(process: &Path) -> io::Result<u64> {
    let mut sizes = std::collections::HashMap::new();
    for entry in process.join("fd").read_dir()? {
        let file = entry?.path();
        let status = match file.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            status => status?,
        };
        let is_on_overlay = || {
            rustix::fs::statfs(&file).is_ok_and(|found| found.f_type == libc::OVERLAYFS_SUPER_MAGIC)
        };
        if status.nlink() == 0 && is_on_overlay() {
            sizes.insert((status.dev(), status.ino()), status.blocks() * 512);
        }
    }
    Ok(sizes.into_values().sum())
}

/// Lists the changes, and says what to do with them.
pub fn conclude(review: &Review, storage: &Storage) -> Result<()> {
    let mut lines = Vec::new();
    for layer in review.layers()? {
        lines.extend(layer.changes()?.iter().map(|change| crate::review::line(&layer, change)));
    }
    review.close()?;
    anstream::eprintln!("Changes{}", if lines.is_empty() { ": none" } else { "" });
    lines.iter().take(LISTED).for_each(|line| anstream::eprintln!("  {line}"));
    if !lines.is_empty() {
        let id = crate::review::id_among(&wasmlsm_review::reviews(&storage.dir)?, review);
        let count = crate::table::counted(lines.len(), "change");
        anstream::eprintln!(
            "Held: {count}. Use `wasmlsm diff {id}`, then `wasmlsm commit {id}` or `wasmlsm discard {id}`."
        );
    }
    Ok(())
}

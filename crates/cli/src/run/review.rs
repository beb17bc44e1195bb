//! `wasmlsm run --review`: mounts copy-on-write layers over the guest's writable directories, and
//! limits the disk space that the changes take.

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
use wasmlsm_policy::Preopen;
use wasmlsm_policy::node::Storage;
use wasmlsm_review::{QuotaMonitor, Review, ReviewedDirectory, XattrNamespace};

use super::supervisor::Supervisor;
use crate::support::{output, review_output};

/// The maximum number of changes that are listed at the end of a run.
const MAX_LISTED_CHANGES: usize = 50;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Creates a review that covers each outermost preopened directory that the guest may write to.
pub fn create(storage: &Storage, identity: &Identity, confinement: &Confinement) -> Result<Review> {
    // The preopen of `/dev` is not read-only, but writing to a device changes no file.
    let is_writable = |preopen: &&Preopen| confinement.access.allows_changes_within(preopen.path());
    let mut writable: Vec<_> = confinement.preopens.iter().filter(is_writable).collect();
    writable.sort_by_key(|preopen| preopen.path());
    writable.dedup_by(|later, earlier| later.path().starts_with(earlier.path()));
    for path in confinement.access.write_roots() {
        ensure!(
            writable.iter().any(|preopen| path.starts_with(preopen.path())),
            "a rule allows writes to {}, but `--review` holds only changes in the preopened directories; narrow the rule to one of them",
            path.display()
        );
    }
    let review_directory = |preopen: &&Preopen| {
        ReviewedDirectory::new(preopen.path(), preopen.path())
            .with_context(|| format!("cannot hold {} for review", preopen.name()))
    };
    let directories = writable.iter().map(review_directory).collect::<Result<_>>()?;
    Ok(Review::create(
        storage,
        identity.clone(),
        directories,
        if is_root() { XattrNamespace::Trusted } else { XattrNamespace::User },
    )?)
}

/// Moves this process to a new mount namespace, and mounts each layer over its directory. A user
/// other than root also needs a new user namespace for that.
pub fn mount_layers(review: &Review) -> Result<()> {
    let (user, group, cwd) =
        (rustix::process::geteuid(), rustix::process::getegid(), std::env::current_dir()?);
    let unshare = || -> std::io::Result<()> {
        let namespaces = if user.is_root() {
            UnshareFlags::NEWNS
        } else {
            UnshareFlags::NEWNS | UnshareFlags::NEWUSER
        };
        // SAFETY: the flags do not include `FILES`, so every open file descriptor stays valid.
        unsafe { rustix::thread::unshare_unsafe(namespaces) }?;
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
    unshare().context("`--review` needs a user namespace, which this machine does not allow; enable unprivileged user namespaces, or run it as root")?;
    for (index, directory) in review.about.folders.iter().enumerate() {
        review.mount(index, &directory.source)?;
    }
    Ok(std::env::set_current_dir(cwd)?)
}

/// Keeps a review locked and within its size limit while the guest runs.
pub struct ReviewMonitor {
    _guard: QuotaMonitor,
    server_thread: JoinHandle<io::Result<()>>,
}

impl ReviewMonitor {
    /// Waits for a request that the guest may have left in progress. Call it after the guest exits.
    pub fn finish(self) {
        // The thread's error is ignored: the socket fails whenever the guest is killed during a
        // request, and no data is lost by that.
        let _ = self.server_thread.join();
    }
}

/// Locks the review, and kills the guest if the changes exceed the size limit. A new thread serves
/// the requests that the gate (the policy check before each WASI call) sends on `socket`.
pub fn monitor(
    review: &Review,
    storage: &Storage,
    supervisor: &Supervisor,
    socket: UnixStream,
) -> Result<ReviewMonitor> {
    let (guest, limit_mib) = (supervisor.pidfd.clone(), storage.max_size >> 20);
    let kill = move || {
        anstream::eprintln!(
            "wasmlsm: killed, since the changes held for review exceed {limit_mib} MiB; commit or discard some"
        );
        let _ = rustix::process::pidfd_send_signal(&guest, Signal::KILL);
    };
    let guard = review.monitor_quota(storage, kill.clone())?;
    let (review, storage) = (review.clone(), storage.clone());
    let proc_dir = PathBuf::from(format!("/proc/{}", supervisor.guest.as_raw_pid()));
    let handler = move |request| match handle_request(&review, &storage, &proc_dir, request) {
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
    // If this thread ends early, the socket closes and the gate refuses every further change.
    let server_thread =
        std::thread::Builder::new().spawn(move || review::serve(&socket, handler))?;
    Ok(ReviewMonitor { _guard: guard, server_thread })
}

/// Handles one request from the guest whose `/proc` directory is `proc_dir`. Returns the number of
/// bytes granted, or `None` if the size limit would be exceeded.
fn handle_request(
    review: &Review,
    storage: &Storage,
    proc_dir: &Path,
    request: Request,
) -> Result<Option<u64>> {
    match request {
        Request::Reserve { bytes, copies } => {
            let copy_up_size = match copies {
                Some((file, size)) if !review.is_copied_up(file.as_ref())? => size,
                _ => 0,
            };
            let unlinked = unlinked_size(proc_dir).context("cannot list the guest's open files")?;
            let granted = review.reserve(storage, bytes.saturating_add(copy_up_size), unlinked)?;
            Ok(granted.map(|granted| granted - copy_up_size))
        }
        Request::CopyUp(directory) => {
            let root = File::open(proc_dir.join("root")).context("cannot open the guest's root")?;
            Ok(review.copy_up(storage, root.as_fd(), directory.as_ref())?.then_some(0))
        }
    }
}

/// Returns the disk space used by files under review that the process has deleted but keeps open.
fn unlinked_size(proc_dir: &Path) -> io::Result<u64> {
    let mut sizes = std::collections::HashMap::new();
    for entry in proc_dir.join("fd").read_dir()? {
        let file = entry?.path();
        let metadata = match file.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            metadata => metadata?,
        };
        let is_on_overlay = || {
            rustix::fs::statfs(&file)
                .is_ok_and(|filesystem| filesystem.f_type == libc::OVERLAYFS_SUPER_MAGIC)
        };
        if metadata.nlink() == 0 && is_on_overlay() {
            sizes.insert((metadata.dev(), metadata.ino()), metadata.blocks() * 512);
        }
    }
    Ok(sizes.into_values().sum())
}

/// Closes the review, lists its changes, and prints the commands that commit or discard them.
pub fn close_and_report(review: &Review, storage: &Storage) -> Result<()> {
    let mut lines = Vec::new();
    for layer in review.layers()? {
        lines.extend(
            layer.changes()?.iter().map(|change| review_output::change_line(&layer, change)),
        );
    }
    review.close()?;
    anstream::eprintln!("Changes{}", if lines.is_empty() { ": none" } else { "" });
    lines.iter().take(MAX_LISTED_CHANGES).for_each(|line| anstream::eprintln!("  {line}"));
    if !lines.is_empty() {
        let id = review_output::shortest_id(&wasmlsm_review::reviews(&storage.dir)?, review);
        let count = output::format_count(lines.len(), "change");
        anstream::eprintln!(
            "Held: {count}. Use `wasmlsm diff {id}`, then `wasmlsm commit {id}` or `wasmlsm discard {id}`."
        );
    }
    Ok(())
}

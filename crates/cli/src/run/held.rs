//! `wasmlsm run --review`

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::mount::MountPropagationFlags;
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use wasmlsm_audit::Identity;
use wasmlsm_confine::files::Confinement;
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

pub fn guard(review: &Review, storage: &Storage, supervisor: &Supervisor) -> Result<Guard> {
    let (guest, most) = (supervisor.handle.clone(), storage.max_size >> 20);
    Ok(review.guard(storage, move || {
        let _ = rustix::process::pidfd_send_signal(&guest, Signal::KILL);
        anstream::eprintln!("wasmlsm: killed, since the changes held for review exceed {most} MiB; commit or discard some");
    })?)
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

//! What a task is given or refused without a file rule that says so.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{DevAccess, DevKind, DevRule, DevTarget, FileRule};
use wasmlsm_policy::{FileKind, FileOp, FileVerdict, Plan, Rights, When, Workload};

use super::entrypoint::Program;
use super::grants::{Grant, Grants};
use super::tree::{Tree, is_missing};
use crate::error::{Doing, show};
use crate::mount_table::Location;
use crate::{Error, Result};

const DEV: &str = "/dev";

pub(super) fn add(
    tree: &Tree,
    plan: &Plan,
    program: Option<&Program>,
    grants: &mut Grants,
) -> Result<()> {
    hide_cache(tree, grants)?;
    protect(tree, tree.layout.logs.as_ref(), Rights::CHANGE, "audit logs", grants);
    for reviews in tree.layout.reviews.iter().chain(&tree.layout.review_file_systems) {
        protect(tree, Some(reviews), Rights::all(), "held reviews", grants);
    }
    allow_devices(tree, plan, grants)?;
    if let Some(program) = program {
        allow_program(tree, program, grants);
    }
    for mount in tree.mounts.iter() {
        match mount.fs_type.as_str() {
            // Landlock takes a POSIX queue for a file, and only IPC rules are to restrict it.
            "mqueue" if plan.workload() == Workload::Native => {
                grants.add(grant(&mount.point, FileKind::Fifo, Rights::READ | Rights::W));
            }
            "cgroup" | "cgroup2" | "bpf" if plan.is_registered() => {
                grants.except(&mount.point, Rights::CHANGE, "registration with the BPF LSM");
            }
            _ => {}
        }
    }
    Ok(())
}

/// For a folder, `kind` is that of the files in it, so that it gets no writable mount.
fn grant(path: &Path, kind: FileKind, rights: Rights) -> Grant {
    Grant {
        item: show(path),
        written: path.into(),
        path: path.into(),
        kind,
        rights,
        when: When::Always,
    }
}

/// Whoever can change the cache runs native code in every task of the node.
fn hide_cache(tree: &Tree, grants: &mut Grants) -> Result<()> {
    for path in tree.layout.cache.iter().flat_map(|cache| tree.mounts.paths_into(cache)) {
        let above = path.parent().unwrap_or(&path);
        // A mount over it would not help: a folder above could be renamed and made again.
        let mut replaceable = grants.access.write_root(above);
        if replaceable.is_some() {
            let mount = tree.mounts.holding(above)?;
            replaceable.take_if(|_| !mount.writable || mount.point.parent().is_none());
        }
        let reaches =
            |grant: &&Grant| grant.path.starts_with(&path) || Some(&*grant.path) == replaceable;
        if let Some(grant) = grants.list.iter().find(reaches) {
            let cause = format!("it reaches the node's code cache, at {}", show(&path));
            return Err(Error::refused(
                &grant.item,
                cause,
                "mount a narrower folder, or read-only",
            ));
        }
        grants.except(&path, Rights::all(), "the protection of the code cache");
    }
    Ok(())
}

/// Takes `rights` from a folder of the node wherever a volume shows it. Each folder above it becomes
/// a mount point, which cannot be renamed to make room for a forgery.
fn protect(
    tree: &Tree,
    folder: Option<&Location>,
    rights: Rights,
    what: &str,
    grants: &mut Grants,
) {
    for path in folder.iter().flat_map(|folder| tree.mounts.paths_into(folder)) {
        let reaches = |grant: &&Grant| {
            grant.rights.intersects(rights)
                && (grant.path.starts_with(&path) || path.starts_with(&grant.path))
        };
        let Some(item) = grants.list.iter().find(reaches).map(|grant| grant.item.clone()) else {
            continue;
        };
        grants.warn(format!(
            "{item} does not give `{rights}` on the node's {what}, at {}",
            show(&path)
        ));
        let is_movable = |own: &&Path| {
            own.parent().is_some_and(|above| grants.access.write_root(above).is_some())
        };
        let in_volume = |own: &&Path| tree.volume_holding(own).is_some();
        let movable: Vec<_> = path
            .ancestors()
            .skip(1)
            .filter(in_volume)
            .filter(is_movable)
            .map(PathBuf::from)
            .collect();
        grants.pinned.extend(movable);
        grants.except(&path, rights, &format!("the protection of the {what}"));
    }
}

pub(super) fn allow_devices(tree: &Tree, plan: &Plan, grants: &mut Grants) -> Result<()> {
    let rules = &plan.policy().allow.dev;
    let nodes = devices(tree, !rules.is_empty())?;
    let always = [(DevTarget::Null, DevAccess::Both), (DevTarget::Random, DevAccess::Read)];
    let always = always.map(|(target, access)| (DevRule { target, access }, Rights::empty()));
    for (rule, more) in always.into_iter().chain(rules.iter().map(|rule| (*rule, Rights::IOCTL))) {
        let rights = rule.access.rights() | more;
        let matching =
            nodes.iter().filter(|node| rule.target.includes(node.kind, node.major, node.minor));
        let added =
            matching.map(|node| grants.add(grant(&node.path, FileKind::Char, rights))).count();
        if added == 0 && matches!(rule.target, DevTarget::Numbered(_)) {
            return Err(Error::refused(
                format!("`dev-allow={rule}`"),
                "no such device is in the container's /dev",
                "add it to the container, for example with `--device`",
            ));
        }
        // Pseudo-terminals come and go, so their folder gets the rule.
        let terminals = tree.mounts.iter().filter(|mount| mount.fs_type == "devpts");
        for mount in terminals.filter(|_| rule.target == DevTarget::Terminal) {
            grants.add(grant(&mount.point, FileKind::Char, rights));
        }
    }
    Ok(())
}

struct Device {
    path: PathBuf,
    kind: DevKind,
    major: u32,
    minor: u32,
}

/// The device nodes in `/dev`, and in its folders if `deep`.
fn devices(tree: &Tree, deep: bool) -> Result<Vec<Device>> {
    let mut nodes = Vec::new();
    let dev = tree.find(Path::new(DEV))?.filter(|found| found.kind == FileKind::Dir);
    let mut folders = Vec::from_iter(dev.map(|found| found.path));
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().doing_to("list", &folder)? {
            let entry = entry.doing_to("list", &folder)?;
            // What vanishes meanwhile needs no grant.
            let metadata = match entry.metadata() {
                Err(error) if is_missing(&error) => continue,
                metadata => metadata.doing_to("inspect", &entry.path())?,
            };
            let kind = match FileKind::from_mode(metadata.mode()) {
                FileKind::Char => DevKind::Char,
                FileKind::Block => DevKind::Block,
                FileKind::Dir if deep => {
                    folders.push(entry.path());
                    continue;
                }
                _ => continue,
            };
            let (major, minor) =
                (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
            nodes.push(Device { path: entry.path(), kind, major, minor });
        }
    }
    Ok(nodes)
}

/// The kernel reads what it executes, so both rights are needed.
fn allow_program(tree: &Tree, program: &Program, grants: &mut Grants) {
    for path in program.files().filter(|path| tree.volume_holding(path).is_none()) {
        grants.add(grant(path, FileKind::Regular, Program::RIGHTS));
    }
}

impl Program {
    const RIGHTS: Rights = Rights::READ.union(Rights::EXECUTE);

    /// Fails unless `access` lets the program and its interpreters be executed.
    pub fn check_allowed(&self, access: &wasmlsm_policy::FileAccess) -> Result<()> {
        for path in self.files() {
            let item = format!("the program {}", show(path));
            match access.judge(FileOp::Use { path, rights: Self::RIGHTS }) {
                FileVerdict::Allowed => {}
                FileVerdict::Excepted(why) => {
                    return Err(Error::refused(
                        item,
                        format!("{why} forbids running it"),
                        "narrow that rule",
                    ));
                }
                _ => {
                    let rule = FileRule::text_for(path, Self::RIGHTS);
                    let cause = "only the image's own entrypoint runs without a rule";
                    return Err(Error::refused(item, cause, format!("add `fs-allow={rule}`")));
                }
            }
        }
        Ok(())
    }
}

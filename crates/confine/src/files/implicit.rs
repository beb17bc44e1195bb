//! Adds the grants and exceptions that a task gets without a file rule: devices, its own program,
//! its termination log, and the protection of the node's directories.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{DevAccess, DevKind, DevRule, DevTarget, FileRule};
use wasmlsm_policy::{
    Acceptance, FileKind, FileOp, FileVerdict, Plan, Policy, Rights, When, Workload,
};

use super::entrypoint::Program;
use super::grants::{Grant, Grants};
use super::tree::{FileTree, is_missing};
use crate::error::{Context, display_path};
use crate::mount_table::Location;
use crate::{Error, Result};

const DEV: &str = "/dev";

/// Adds all implicit grants and exceptions to `grants`, which are those of `policy`. In audit mode
/// that may be the requested policy, and not the plan's.
pub(super) fn add(
    tree: &FileTree,
    plan: &Plan,
    policy: &Policy,
    program: Option<&Program>,
    grants: &mut Grants,
) -> Result<()> {
    hide_cache(tree, grants)?;
    protect(tree, tree.layout.logs.as_ref(), Rights::CHANGE, "audit logs", grants);
    for reviews in tree.layout.reviews.iter().chain(&tree.layout.review_file_systems) {
        protect(tree, Some(reviews), Rights::all(), "held reviews", grants);
    }
    protect(tree, tree.layout.cluster_state.as_ref(), Rights::all(), "cluster resources", grants);
    allow_devices(tree, policy, grants)?;
    allow_termination_log(tree, grants);
    allow_application_files(tree, grants)?;
    if let Some(program) = program {
        allow_program(tree, program, grants);
    }
    for mount in tree.mounts.iter() {
        match mount.fs_type.as_str() {
            // Landlock treats a POSIX message queue as a file, but only IPC rules should restrict
            // it.
            "mqueue" if plan.workload() == Workload::Native => {
                grants.add(implicit_grant(&mount.point, FileKind::Fifo, Rights::READ | Rights::W));
            }
            "cgroup" | "cgroup2" | "bpf" if plan.uses_bpf() => {
                let reason = match plan.is_registered() {
                    true => "registration with the BPF LSM",
                    false => "the protection of the cgroup BPF programs",
                };
                grants.add_exception(&mount.point, Rights::CHANGE, reason);
            }
            _ => {}
        }
    }
    Ok(())
}

/// A grant that no rule states. For a directory, pass the kind of the files in it, so that the
/// directory does not get a writable mount.
fn implicit_grant(path: &Path, kind: FileKind, rights: Rights) -> Grant {
    Grant {
        item: display_path(path),
        written: path.into(),
        path: path.into(),
        kind,
        rights,
        when: When::Always,
    }
}

/// Hides the code cache, and fails if a rule would allow replacing it. A task that could change the
/// cache could run native code in every task on the node.
fn hide_cache(tree: &FileTree, grants: &mut Grants) -> Result<()> {
    for path in tree.layout.cache.iter().flat_map(|cache| tree.mounts.paths_into(cache)) {
        let parent = path.parent().unwrap_or(&path);
        // A mount over the cache would not be enough: the task could rename a parent directory and
        // create a new one in its place.
        let mut replaceable = grants.access.write_root(parent);
        if replaceable.is_some() {
            let mount = tree.mounts.mount_containing(parent)?;
            replaceable.take_if(|_| !mount.writable || mount.point.parent().is_none());
        }
        let reaches =
            |grant: &&Grant| grant.path.starts_with(&path) || Some(&*grant.path) == replaceable;
        if let Some(grant) = grants.list.iter().find(reaches) {
            let cause = format!("it reaches the node's code cache, at {}", display_path(&path));
            return Err(Error::refused(
                &grant.item,
                cause,
                "mount a narrower directory, or read-only",
            ));
        }
        grants.add_exception(&path, Rights::all(), "the protection of the code cache");
    }
    Ok(())
}

/// Denies `rights` on a directory of the node, wherever a volume exposes it.
///
/// Each parent that the task could rename becomes a mount point. A mount point cannot be renamed,
/// so the task cannot put a forged directory in its place.
fn protect(
    tree: &FileTree,
    directory: Option<&Location>,
    rights: Rights,
    description: &str,
    grants: &mut Grants,
) {
    for path in directory.iter().flat_map(|directory| tree.mounts.paths_into(directory)) {
        let reaches = |grant: &&Grant| {
            grant.rights.intersects(rights)
                && (grant.path.starts_with(&path) || path.starts_with(&grant.path))
        };
        let Some(item) = grants.list.iter().find(reaches).map(|grant| grant.item.clone()) else {
            continue;
        };
        grants.warn(format!(
            "{item} does not give `{rights}` on the node's {description}, at {}",
            display_path(&path)
        ));
        let is_movable = |ancestor: &&Path| {
            ancestor.parent().is_some_and(|parent| grants.access.write_root(parent).is_some())
        };
        let in_volume = |ancestor: &&Path| tree.volume_containing(ancestor).is_some();
        let movable: Vec<_> = path
            .ancestors()
            .skip(1)
            .filter(in_volume)
            .filter(is_movable)
            .map(PathBuf::from)
            .collect();
        grants.unrenamable.extend(movable);
        grants.add_exception(&path, rights, &format!("the protection of the {description}"));
    }
}

/// Grants the null and random devices, and the devices that `dev-allow` rules name.
pub(super) fn allow_devices(tree: &FileTree, policy: &Policy, grants: &mut Grants) -> Result<()> {
    let rules = &policy.allow.dev;
    let nodes = devices(tree, !rules.is_empty())?;
    // The null devices support no `ioctl`. Denying it would only log each `isatty` on them.
    let always = [
        (DevRule { target: DevTarget::Null, access: DevAccess::Both }, Rights::IOCTL),
        (DevRule { target: DevTarget::Random, access: DevAccess::Read }, Rights::empty()),
    ];
    for (rule, extra_rights) in
        always.into_iter().chain(rules.iter().map(|rule| (*rule, Rights::IOCTL)))
    {
        let rights = rule.access.rights() | extra_rights;
        let matching =
            nodes.iter().filter(|node| rule.target.includes(node.kind, node.major, node.minor));
        let added = matching
            .map(|node| grants.add(implicit_grant(&node.path, FileKind::Char, rights)))
            .count();
        if added == 0 && matches!(rule.target, DevTarget::Numbered(_)) {
            return Err(Error::refused(
                format!("`dev-allow={rule}`"),
                "no such device is in the container's /dev",
                "add it to the container, for example with `--device`",
            ));
        }
        // Pseudo-terminals are created while the task runs, so the grant is on their directory.
        let terminals = tree.mounts.iter().filter(|mount| mount.fs_type == "devpts");
        for mount in terminals.filter(|_| rule.target == DevTarget::Terminal) {
            grants.add(implicit_grant(&mount.point, FileKind::Char, rights));
        }
    }
    Ok(())
}

/// Lets the task read the files of its Spin application, and keeps it from changing them.
pub(super) fn allow_application_files(tree: &FileTree, grants: &mut Grants) -> Result<()> {
    let Some(directory) = &tree.layout.application_files else { return Ok(()) };
    // A symlink in the image can put a volume there, which would then be readable without a rule.
    let is_inside = tree.mounts.iter().any(|mount| mount.point.starts_with(directory));
    if is_inside || tree.volume_containing(directory).is_some() {
        return Err(Error::refused(
            format!("the application's files in {}", display_path(directory)),
            "a volume is mounted over or among them",
            "mount it at another path, and not through a symlink of the image",
        ));
    }
    grants.add(implicit_grant(directory, FileKind::Dir, Rights::RO));
    grants.add_exception(directory, Rights::CHANGE, "the protection of the application's files");
    Ok(())
}

pub(super) struct Device {
    pub path: PathBuf,
    pub kind: DevKind,
    pub major: u32,
    pub minor: u32,
}

/// Lists the device nodes in `/dev`, including its subdirectories if `recursive` is set.
pub(super) fn devices(tree: &FileTree, recursive: bool) -> Result<Vec<Device>> {
    let mut nodes = Vec::new();
    let dev = tree.find(Path::new(DEV))?.filter(|found| found.kind == FileKind::Dir);
    let mut directories = Vec::from_iter(dev.map(|found| found.path));
    while let Some(directory) = directories.pop() {
        for entry in directory.read_dir().path_context("list", &directory)? {
            let entry = entry.path_context("list", &directory)?;
            // An entry that was removed during the scan needs no grant.
            let metadata = match entry.metadata() {
                Err(error) if is_missing(&error) => continue,
                metadata => metadata.path_context("inspect", &entry.path())?,
            };
            let kind = match FileKind::from_mode(metadata.mode()) {
                FileKind::Char => DevKind::Char,
                FileKind::Block => DevKind::Block,
                FileKind::Dir if recursive => {
                    directories.push(entry.path());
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

/// Lets a pod's container write its termination message. The file is its own, and some libraries
/// open a new file for reading too.
fn allow_termination_log(tree: &FileTree, grants: &mut Grants) {
    let destination = tree.layout.termination_log.as_ref();
    let volume = tree.volumes.iter().find(|volume| Some(&volume.destination) == destination);
    if let Some(volume) = volume.filter(|volume| volume.kind == FileKind::Regular) {
        grants.add(implicit_grant(&volume.path, volume.kind, Rights::READ | Rights::W));
    }
}

/// Lets the task run its entrypoint and interpreters, unless they come from a volume.
fn allow_program(tree: &FileTree, program: &Program, grants: &mut Grants) {
    for path in program.files().filter(|path| tree.volume_containing(path).is_none()) {
        grants.add(implicit_grant(path, FileKind::Regular, Program::RIGHTS));
    }
}

impl Program {
    /// The kernel reads a file in order to execute it, so both rights are needed.
    const RIGHTS: Rights = Rights::READ.union(Rights::EXECUTE);

    /// Fails unless `access` allows executing the program and its interpreters.
    pub fn check_allowed(&self, access: &wasmlsm_policy::FileAccess) -> Result<()> {
        self.check_allowed_on(access, &Acceptance::default())
    }

    /// Like [`Self::check_allowed`], but the error suggests only a rule that `node` accepts.
    pub fn check_allowed_on(
        &self,
        access: &wasmlsm_policy::FileAccess,
        node: &Acceptance,
    ) -> Result<()> {
        for path in self.files() {
            let item = format!("the program {}", display_path(path));
            match access.evaluate(FileOp::Use { path, rights: Self::RIGHTS }) {
                FileVerdict::Allowed => {}
                FileVerdict::Excepted(reason) => {
                    return Err(Error::refused(
                        item,
                        format!("{reason} forbids running it"),
                        "narrow that rule",
                    ));
                }
                _ => {
                    let cause = "only the image's own entrypoint runs without a rule";
                    let remedy = match node.accepted_path(path, path, Self::RIGHTS) {
                        Ok(path) => {
                            format!("add `fs-allow={}`", FileRule::text_for(&path, Self::RIGHTS))
                        }
                        Err(reason) => {
                            format!("put it in the image, since no rule can allow it: {reason}")
                        }
                    };
                    return Err(Error::refused(item, cause, remedy));
                }
            }
        }
        Ok(())
    }
}

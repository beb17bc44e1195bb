//! `fs-deny` rules that are matched against the path of each operation as it happens.
//!
//! A mount can cover only a file that exists when the task starts. The gate, which is the policy
//! check in front of each WASI call, decides by path, so it can also deny files that appear later.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::path::Segment;
use crate::{FileKind, FileOp, Rights};

/// Denies rights on every path that a pattern matches, and on everything beneath such a path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DenyPattern {
    segments: Vec<Segment>,
    /// The denied rights and the reason to report, in the form that
    /// [`FileAccess`](crate::FileAccess) uses for a denied path.
    pub(crate) exception: (Rights, String),
}

impl DenyPattern {
    /// Denies `rights` on the paths that `segments` match, starting at the directory `base`. A
    /// denial reports `reason`.
    pub fn new(base: &Path, segments: &[Segment], rights: Rights, reason: &str) -> Self {
        let names = base.iter().skip(1).map(|name| Segment::Name(name.to_string_lossy().into()));
        let segments = names.chain(segments.iter().cloned()).collect();
        Self { segments, exception: (rights.as_denied(), reason.into()) }
    }

    /// The rights that the pattern denies.
    pub fn rights(&self) -> Rights {
        self.exception.0
    }

    /// Whether the pattern can match a path beneath `directory` without matching `directory`
    /// itself.
    pub fn reaches_into(&self, directory: &Path) -> bool {
        let positions = self.positions_after(directory);
        !positions.is_empty() && !positions.contains(&self.segments.len())
    }

    /// The patterns that deny the same files beneath `alias` as this pattern denies beneath
    /// `directory`.
    pub fn rebased(&self, directory: &Path, alias: &Path) -> Vec<Self> {
        self.remainders(directory, alias, &[])
    }

    /// Like [`Self::rebased`], with each subdirectory of `directory` that matches the glob `name`
    /// as the alias.
    pub fn rebased_to_subdirectories(&self, directory: &Path, name: &str) -> Vec<Self> {
        self.remainders(directory, directory, &[Segment::new(name, false)])
    }

    /// Takes each part of the pattern that may remain to be matched after `directory`, and appends
    /// it to `base` and `prefix`.
    fn remainders(&self, directory: &Path, base: &Path, prefix: &[Segment]) -> Vec<Self> {
        let (rights, reason) = &self.exception;
        let rest = |index: usize| {
            Self::new(base, &[prefix, &self.segments[index..]].concat(), *rights, reason)
        };
        self.positions_after(directory).into_iter().map(rest).collect()
    }

    /// Whether the pattern matches `path` or one of its ancestors.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        self.positions_after(path).contains(&self.segments.len())
    }

    /// Whether the pattern forbids `operation` because of a directory entry that the operation
    /// creates, removes or moves.
    ///
    /// This needs its own check: such operations require rights on the parent directory, which the
    /// pattern may not cover.
    pub(crate) fn forbids_entry(&self, operation: FileOp<'_>) -> bool {
        let needed: Rights = operation.required_rights().map(|(_, rights)| rights).collect();
        let is_denied = |path| needed.intersects(self.rights()) && self.covers(path);
        let redirects = |path, kind| {
            kind == FileKind::Symlink && (self.symlink_would_bypass(path) || self.covers(path))
        };
        match operation {
            FileOp::Use { .. } | FileOp::SetTimes { .. } => false,
            FileOp::Remove { path, .. } => is_denied(path),
            FileOp::Create { path, kind, .. } => is_denied(path) || redirects(path, kind),
            FileOp::Rename { from, to, kind, .. } | FileOp::Link { from, to, kind } => {
                let changes_matches = match kind {
                    FileKind::Dir => self.positions_after(from) != self.positions_after(to),
                    // Data that is later written through one hard link can be read through the
                    // other.
                    _ if matches!(operation, FileOp::Link { .. }) => {
                        self.covers(from) != self.covers(to)
                    }
                    _ => self.covers(from) && !self.covers(to),
                };
                changes_matches || is_denied(from) || is_denied(to) || redirects(to, kind)
            }
        }
    }

    /// Whether a symlink at `path` would make a matching file reachable under a path that does not
    /// match. `**` never follows symlinks, so a component that only `**` matches does not count.
    fn symlink_would_bypass(&self, path: &Path) -> bool {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
        self.positions_after(parent).into_iter().any(|index| match &self.segments[index..] {
            [Segment::Deep, ..] | [_] | [] => false,
            [segment, ..] => segment.matches(&name.to_string_lossy()),
        })
    }

    /// The indexes of the segments at which matching can continue after the absolute `path`. If the
    /// whole pattern has matched, the only index is the number of segments.
    fn positions_after(&self, path: &Path) -> BTreeSet<usize> {
        let end = self.segments.len();
        // `**` may match zero directories, unless it is the last segment.
        let with_skips = |index: usize| {
            let is_skippable =
                |index: &usize| index + 1 < end && self.segments[*index] == Segment::Deep;
            index..=index + (index..).take_while(is_skippable).count()
        };
        let mut positions: BTreeSet<_> = with_skips(0).collect();
        for name in path.iter().skip(1) {
            if positions.is_empty() || positions.contains(&end) {
                break;
            }
            let name = name.to_string_lossy();
            let matching = positions.iter().filter(|index| self.segments[**index].matches(&name));
            let next = matching.map(|&index| match self.segments[index] {
                Segment::Deep if index + 1 < end => index,
                _ => index + 1,
            });
            positions = next.flat_map(with_skips).collect();
        }
        if positions.contains(&end) { BTreeSet::from([end]) } else { positions }
    }
}

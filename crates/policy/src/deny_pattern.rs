//! An `fs-deny` that is matched against each path at the time of the call.
//!
//! A mount can cover only a file that exists when the task starts. The gate judges by path, so it
//! can also deny the files that appear later.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::path::Segment;
use crate::{FileKind, FileOp, Rights};

/// Takes rights away from every path that a pattern matches, and from all beneath such a path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DenyPattern {
    segments: Vec<Segment>,
    /// The rights and the rule, in the form that [`FileAccess`](crate::FileAccess) has for a path.
    pub(crate) exception: (Rights, String),
}

impl DenyPattern {
    /// Denies `rights` on what `segments` match from the directory `base`, for the reason `why`.
    pub fn new(base: &Path, segments: &[Segment], rights: Rights, why: &str) -> Self {
        let names = base.iter().skip(1).map(|name| Segment::Name(name.to_string_lossy().into()));
        let segments = names.chain(segments.iter().cloned()).collect();
        Self { segments, exception: (rights.as_denied(), why.into()) }
    }

    /// The rights that it denies.
    pub fn rights(&self) -> Rights {
        self.exception.0
    }

    /// Whether it can match something beneath `directory`, and does not match `directory` itself.
    pub fn reaches_into(&self, directory: &Path) -> bool {
        let positions = self.positions_after(directory);
        !positions.is_empty() && !positions.contains(&self.segments.len())
    }

    /// The patterns that deny beneath `alias` what this one denies beneath `directory`.
    pub fn rebased(&self, directory: &Path, alias: &Path) -> Vec<Self> {
        self.continued(directory, alias, &[])
    }

    /// The same for each subdirectory of `directory` whose name matches the pattern `name`.
    pub fn rebased_to_subdirectories(&self, directory: &Path, name: &str) -> Vec<Self> {
        self.continued(directory, directory, &[Segment::new(name, false)])
    }

    /// What is left of this pattern after `directory`, put after `base` and `prefix`.
    fn continued(&self, directory: &Path, base: &Path, prefix: &[Segment]) -> Vec<Self> {
        let (rights, why) = &self.exception;
        let rest =
            |at: usize| Self::new(base, &[prefix, &self.segments[at..]].concat(), *rights, why);
        self.positions_after(directory).into_iter().map(rest).collect()
    }

    /// Whether `path` is a match or is beneath one.
    pub(crate) fn covers(&self, path: &Path) -> bool {
        self.positions_after(path).contains(&self.segments.len())
    }

    /// Whether it forbids `operation` for the names that this makes, removes or moves.
    ///
    /// Those rights are needed on the parent directory, which the pattern may not cover.
    pub(crate) fn forbids_entry(&self, operation: FileOp<'_>) -> bool {
        let needed: Rights = operation.needs().map(|(_, rights)| rights).collect();
        let is_denied = |path| needed.intersects(self.rights()) && self.covers(path);
        let redirects = |path, kind| {
            kind == FileKind::Symlink && (self.leads_through(path) || self.covers(path))
        };
        match operation {
            FileOp::Use { .. } | FileOp::SetTimes { .. } => false,
            FileOp::Remove { path, .. } => is_denied(path),
            FileOp::Create { path, kind, .. } => is_denied(path) || redirects(path, kind),
            FileOp::Rename { from, to, kind, .. } | FileOp::Link { from, to, kind } => {
                let changes_matches = match kind {
                    FileKind::Dir => self.positions_after(from) != self.positions_after(to),
                    // What is later written at one name of a hard link can be read at the other.
                    _ if matches!(operation, FileOp::Link { .. }) => {
                        self.covers(from) != self.covers(to)
                    }
                    _ => self.covers(from) && !self.covers(to),
                };
                changes_matches || is_denied(from) || is_denied(to) || redirects(to, kind)
            }
        }
    }

    /// Whether a symlink at `path` would give a matching file another path, which does not match.
    /// `**` follows no symlink, so a name that only it matches does not count.
    fn leads_through(&self, path: &Path) -> bool {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return false };
        self.positions_after(parent).into_iter().any(|at| match &self.segments[at..] {
            [Segment::Deep, ..] | [_] | [] => false,
            [segment, ..] => segment.matches(&name.to_string_lossy()),
        })
    }

    /// The indexes of the segments at which matching can go on after the absolute `path`. Once
    /// every segment has matched, the only one is the number of segments.
    fn positions_after(&self, path: &Path) -> BTreeSet<usize> {
        let end = self.segments.len();
        // `**` may stand for no directory at all, unless it is the last segment.
        let with_skips = |at: usize| {
            let is_skippable = |at: &usize| at + 1 < end && self.segments[*at] == Segment::Deep;
            at..=at + (at..).take_while(is_skippable).count()
        };
        let mut positions: BTreeSet<_> = with_skips(0).collect();
        for name in path.iter().skip(1) {
            if positions.is_empty() || positions.contains(&end) {
                break;
            }
            let name = name.to_string_lossy();
            let matching = positions.iter().filter(|at| self.segments[**at].matches(&name));
            let next = matching.map(|&at| match self.segments[at] {
                Segment::Deep if at + 1 < end => at,
                _ => at + 1,
            });
            positions = next.flat_map(with_skips).collect();
        }
        if positions.contains(&end) { BTreeSet::from([end]) } else { positions }
    }
}

//! The verdict for a file operation, once rules have been resolved to paths with no link in them.
//!
//! It is the verdict that Landlock, our mounts and the BPF LSM reach together.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::operation::parent;
use crate::{DenyPattern, FileKind, FileOp, Rights};

/// The rights on every path of one container.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileAccess {
    // `OsString`, because serde cannot carry a `PathBuf` that is not UTF-8.
    grants: HashMap<OsString, Vec<Grant>>,
    denies: HashMap<OsString, Vec<(Rights, String)>>,
    sealed: HashSet<OsString>,
    writable: HashSet<OsString>,
    /// The paths that have a grant which does not always hold.
    conditional: Vec<OsString>,
    walled: Vec<(OsString, String)>,
    #[serde(default)]
    patterns: Vec<DenyPattern>,
    #[serde(default)]
    lacks_landlock: bool,
}

/// When a rule holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum When {
    /// An `allow` rule.
    Always,
    /// Until the task is tainted.
    Startup,
    /// While the function at this place in [`Policy::functions`](crate::Policy) is on the stack.
    Function(usize),
}

/// Says which rules hold at some moment.
pub type Holds<'a> = &'a dyn Fn(When) -> bool;

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Grant {
    rights: Rights,
    when: When,
    /// Empty for what a task gets with no rule.
    rule: String,
}

/// A folder that a Wasm guest is handed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Preopen {
    name: String,
    path: OsString,
    read_only: bool,
}

impl Preopen {
    /// The folder at `path`, which has no link in it and which the guest knows as `name`.
    pub fn new(name: &Path, path: &Path) -> Self {
        Self { name: name.to_string_lossy().into(), path: path.into(), read_only: false }
    }

    /// The same, but WASI changes nothing beneath it.
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Whether WASI changes nothing beneath it.
    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    /// What the guest calls it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        Path::new(&self.path)
    }
}

/// Whether a file operation may go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileVerdict {
    /// It may.
    Allowed,
    /// It may not, until rules give these rights on these paths.
    Lacks(Vec<(PathBuf, Rights)>),
    /// It may not, because of this exception.
    Excepted(String),
    /// It would move a file from one writable place to another; `Refer` on this folder joins them.
    Apart(PathBuf),
    /// It would move a file to where it has these rights more.
    Gains(Rights),
}

impl FileAccess {
    /// Gives `rights` on `path`, which is a `kind`, and all beneath it.
    pub fn allow(&mut self, path: &Path, kind: FileKind, rights: Rights) {
        self.allow_when(path, kind, rights, When::Always, "");
    }

    /// The same for a `rule` that holds only `when`.
    pub fn allow_when(
        &mut self,
        path: &Path,
        kind: FileKind,
        rights: Rights,
        when: When,
        rule: &str,
    ) {
        let rights = rights & kind.rights();
        self.grants.entry(path.into()).or_default().push(Grant { rights, when, rule: rule.into() });
        if when != When::Always {
            self.conditional.push(path.into());
        }
        // A read-only mount does not stop writes to a device or a FIFO.
        if matches!(kind, FileKind::Regular | FileKind::Dir) && rights.intersects(Rights::CHANGE) {
            self.writable.insert(path.into());
        }
    }

    /// Takes `rights` away from `path` and all beneath it, for the reason `why`.
    pub fn deny(&mut self, path: &Path, rights: Rights, why: String) {
        self.denies.entry(path.into()).or_default().push((rights.as_denied(), why));
    }

    /// Takes rights away from whatever `patterns` match at the time of a call. No layer of the
    /// kernel does that, so they are for the gate alone.
    pub fn deny_matching(&mut self, patterns: impl IntoIterator<Item = DenyPattern>) {
        self.patterns.extend(patterns);
    }

    /// The rules that were given to [`Self::deny_matching`].
    pub fn pattern_rules(&self) -> BTreeSet<&str> {
        self.patterns.iter().map(|pattern| &*pattern.exception.1).collect()
    }

    /// Takes all rights from `path`, and keeps the folders above it from being moved. Where there is
    /// a mount over a path, that does both.
    pub fn wall_off(&mut self, path: &Path, why: &str) {
        self.deny(path, Rights::all(), why.into());
        self.walled.push((path.into(), why.into()));
    }

    /// Says that no Landlock ruleset has these rules.
    ///
    /// Landlock ties a rule to the file that its path named at the start. Without it a rule stays
    /// with the path, so no file may be moved to a path whose rule gives it more.
    pub fn set_lacks_landlock(&mut self) {
        self.lacks_landlock = true;
    }

    /// Keeps the rules on folders above `path` from reaching into it.
    pub fn seal(&mut self, path: &Path) {
        self.sealed.insert(path.into());
    }

    /// `path` and the folders above it whose rules reach it.
    fn reach<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let mut open = true;
        path.ancestors().take_while(move |folder| {
            std::mem::replace(&mut open, !self.sealed.contains(folder.as_os_str()))
        })
    }

    fn grants_on(&self, path: &Path) -> impl Iterator<Item = &Grant> {
        self.reach(path).filter_map(|at| self.grants.get(at.as_os_str())).flatten()
    }

    /// What rules give on `path`, at one time or another.
    pub fn granted(&self, path: &Path) -> Rights {
        self.granted_when(path, &|_| true)
    }

    /// What the rules that hold give on `path`.
    pub fn granted_when(&self, path: &Path, holds: Holds<'_>) -> Rights {
        self.grants_on(path).filter(|own| holds(own.when)).map(|own| own.rights).collect()
    }

    /// The nearest rule that holds and gives some of `rights` on `path`.
    pub fn rule_for(&self, path: &Path, rights: Rights, holds: Holds<'_>) -> Option<(When, &str)> {
        let mut giving = self.grants_on(path).filter(|own| own.rights.intersects(rights));
        let grant = giving.find(|own| !own.rule.is_empty() && holds(own.when))?;
        Some((grant.when, &grant.rule))
    }

    /// A rule whose files a move from `from` to `to` would take out of its reach.
    pub fn rule_left_by_move(&self, from: &Path, to: &Path) -> Option<&str> {
        let within = self.grants.iter().filter(|(path, _)| Path::new(path).starts_with(from));
        let kept = self.granted(to);
        let mut reaching = self.grants_on(from).chain(within.flat_map(|(_, grants)| grants));
        reaching.find(|own| !kept.contains(own.rights)).map(|own| &*own.rule)
    }

    /// What a task gets on `path` with no rule.
    pub fn implicit(&self, path: &Path) -> Rights {
        self.grants_on(path).filter(|own| own.rule.is_empty()).map(|own| own.rights).collect()
    }

    /// Whether no path has any right.
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    /// Whether the kernel allows more than the rules do: there is no Landlock, some grant does not
    /// always hold, some deny is for files that appear later, or a write rule covers a walled path.
    pub fn is_conditional(&self) -> bool {
        let is_covered = |path: &OsString| self.granted(path.as_ref()).intersects(Rights::CHANGE);
        self.lacks_landlock
            || !self.conditional.is_empty()
            || !self.patterns.is_empty()
            || self.walled.iter().any(|(path, _)| is_covered(path))
    }

    /// Each path that has a write right.
    pub fn write_roots(&self) -> impl Iterator<Item = &Path> {
        self.writable.iter().map(Path::new)
    }

    /// Whether anything at or beneath `folder` may be changed.
    pub fn changes_within(&self, folder: &Path) -> bool {
        self.write_root(folder).is_some()
            || self.writable.iter().any(|path| Path::new(path).starts_with(folder))
    }

    fn exceptions(&self, path: &Path) -> impl Iterator<Item = &(Rights, String)> {
        let matching = self.patterns.iter().filter(move |pattern| pattern.covers(path));
        let listed = path.ancestors().filter_map(|at| self.denies.get(at.as_os_str())).flatten();
        listed.chain(matching.map(|pattern| &pattern.exception))
    }

    /// What exceptions take away from `path`.
    pub fn denied(&self, path: &Path) -> Rights {
        self.exceptions(path).map(|(rights, _)| *rights).collect()
    }

    /// What may be done to `path`.
    pub fn allowed(&self, path: &Path) -> Rights {
        self.granted(path) - self.denied(path)
    }

    /// The outermost path at or above `path` that has a write right, and so a writable mount.
    pub fn write_root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let root = self.reach(path).filter(|at| self.writable.contains(at.as_os_str())).last();
        root.filter(|_| !self.denied(path).contains(Rights::CHANGE))
    }

    /// Judges `operation` as the kernel does, for which every rule holds at all times.
    pub fn judge(&self, operation: FileOp<'_>) -> FileVerdict {
        self.judge_when(operation, &|_| true)
    }

    /// Judges `operation` by the rules that hold.
    pub fn judge_when(&self, operation: FileOp<'_>, holds: Holds<'_>) -> FileVerdict {
        if let FileOp::SetTimes { path, kind } = operation {
            let allowed = self.granted_when(path, holds) - self.denied(path);
            if (allowed & kind.rights()).intersects(Rights::CHANGE - Rights::REFER) {
                return FileVerdict::Allowed;
            }
        }
        if let Some(pattern) = self.patterns.iter().find(|pattern| pattern.forbids_entry(operation))
        {
            return FileVerdict::Excepted(pattern.exception.1.clone());
        }
        let mut lacks = Vec::new();
        for (path, rights) in operation.needs() {
            if let Some((_, why)) = self.exceptions(path).find(|(own, _)| own.intersects(rights)) {
                return FileVerdict::Excepted(why.clone());
            }
            let missing = rights - self.granted_when(path, holds);
            if !missing.is_empty() {
                lacks.push((path.to_owned(), missing.as_flags_give()));
            }
        }
        match operation {
            _ if !lacks.is_empty() => FileVerdict::Lacks(lacks),
            FileOp::Rename { from, to, kind, .. } | FileOp::Link { from, to, kind } => {
                self.judge_move(from, to, kind)
            }
            _ => FileVerdict::Allowed,
        }
    }

    fn judge_move(&self, from: &Path, to: &Path, kind: FileKind) -> FileVerdict {
        if let Some((_, why)) = self
            .walled
            .iter()
            .find(|(path, _)| [from, to].iter().any(|own| Path::new(path).starts_with(own)))
        {
            return FileVerdict::Excepted(why.clone());
        }
        if let Some(rule) = self.lent_by_move(from, to) {
            return FileVerdict::Excepted(format!("`{rule}`"));
        }
        let gained = self.gained_by_name(from, to) & kind.rights();
        if !gained.is_empty() {
            return FileVerdict::Gains(gained);
        }
        let (source, target) = (parent(from), parent(to));
        if source == target {
            return FileVerdict::Allowed;
        }
        if self.write_root(source) != self.write_root(target) {
            let common = source.ancestors().find(|folder| target.starts_with(folder));
            return FileVerdict::Apart(common.unwrap_or(source).to_owned());
        }
        match (self.granted(target) - self.granted(from)) & kind.rights() {
            gained if gained.is_empty() => FileVerdict::Allowed,
            gained => FileVerdict::Gains(gained),
        }
    }

    /// Without Landlock, the rights that rules for `to` and beneath it would add to what is at `from`.
    fn gained_by_name(&self, from: &Path, to: &Path) -> Rights {
        let rules = self.grants.iter().filter(|_| self.lacks_landlock);
        let gains = rules.filter_map(|(path, grants)| {
            let before = self.granted(&from.join(Path::new(path).strip_prefix(to).ok()?));
            Some(grants.iter().map(|grant| grant.rights).collect::<Rights>() - before)
        });
        gains.collect()
    }

    /// A rule that does not always hold, and whose files a move would put within other reach.
    ///
    /// The kernel's rights follow the file, and ours stay with the path. So such a rule's own path
    /// stays where it is, and what is beneath it moves only where it gains no right at any time.
    fn lent_by_move(&self, from: &Path, to: &Path) -> Option<&str> {
        let paths = self.conditional.iter().map(Path::new);
        let gains = || {
            let beneath = self.grants.iter().filter(|(path, _)| Path::new(path).starts_with(to));
            self.grants_on(to).chain(beneath.flat_map(|(_, grants)| grants)).any(|grant| {
                let holds = |when| when == When::Always || when == grant.when;
                !self.granted_when(from, &holds).contains(grant.rights)
            })
        };
        let path = paths
            .clone()
            .find(|path| path.starts_with(from))
            .or_else(|| paths.clone().find(|path| from.starts_with(path)).filter(|_| gains()))?;
        let grant = self.grants.get(path.as_os_str())?.iter().find(|own| own.when != When::Always);
        grant.map(|grant| &*grant.rule)
    }
}

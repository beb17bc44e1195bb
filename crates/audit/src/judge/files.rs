//! File operations.

use std::path::Path;

use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{FileAccess, FileOp, FileVerdict, Holds, Rights, When};

use super::{Judge, Ruling};
use crate::{Event, Op, Verdict};

impl Judge {
    /// Judges `operation` by the rules that hold.
    pub fn file(&self, operation: FileOp<'_>, holds: Holds<'_>) -> Ruling<FileVerdict> {
        let (verdict, why) =
            self.weigh(FileVerdict::Allowed, |book| book.files.judge_when(operation, holds));
        let taint = matching(&self.watched.taint, operation).filter(|_| verdict != Verdict::Denied);
        let is_audited = matching(&self.watched.audit, operation).is_some();
        Ruling { verdict, why, is_audited, taint: taint.map(String::from) }
    }

    /// The `taint` rule that `operation` would slip out of, by giving a file another name.
    ///
    /// This is for the gate, which knows a file by its path. The kernel's marks follow the file.
    pub fn taint_left_by(&self, operation: FileOp<'_>) -> Option<String> {
        let (FileOp::Rename { from, to, .. } | FileOp::Link { from, to, .. }) = operation else {
            return None;
        };
        self.watched.taint.rule_left_by_move(from, to).map(String::from)
    }

    /// Whether `path` may be written at its end and nowhere else.
    pub fn is_append_only(&self, path: &Path) -> bool {
        appends_only(&self.held.files, path)
    }

    /// The right that opening `path` to append takes.
    pub fn right_to_append(&self, path: &Path) -> Rights {
        if self.is_append_only(path) || appends_only(&self.stated().files, path) {
            Rights::APPEND
        } else {
            Rights::WRITE
        }
    }

    /// What a record says of `operation`, less the layer.
    pub fn file_event(
        &self,
        operation: FileOp<'_>,
        ruling: &Ruling<FileVerdict>,
        holds: Holds<'_>,
    ) -> Event {
        let files = &self.stated().files;
        let text = |path| Some(self.watched.guest_path(path).to_string_lossy().into_owned());
        let needs = operation.needs().map(|(path, rights)| (path, rights - files.implicit(path)));
        let mut event = Event {
            path: text(operation.path()),
            verdict: Some(ruling.verdict),
            needs: self.rules_for(needs),
            ..Event::of(Op::of(operation))
        };
        if let FileOp::Rename { to, .. } | FileOp::Link { to, .. } = operation {
            event.to = text(to);
        }
        let deciding = |path, rights, holds| files.rule_for(path, rights, holds);
        match &ruling.why {
            FileVerdict::Allowed => {
                let rule =
                    operation.needs().find_map(|(path, rights)| deciding(path, rights, holds));
                event.rule = rule.map(|(_, rule)| rule.into());
            }
            FileVerdict::Lacks(lacks) => {
                event.allow = self.rules_for(lacks.iter().map(|(path, rights)| (&**path, *rights)));
                let lapsed = |when| !holds(when);
                if let Some((when, rule)) =
                    lacks.iter().find_map(|(path, rights)| files.rule_for(path, *rights, &lapsed))
                {
                    let why =
                        if when == When::Startup { "has ended" } else { "is for another function" };
                    (event.rule, event.note) = (Some(rule.into()), Some(format!("`{rule}` {why}")));
                }
            }
            FileVerdict::Excepted(why) => {
                match why.strip_prefix('`').and_then(|rule| rule.strip_suffix('`')) {
                    Some(rule) => event.rule = Some(rule.into()),
                    None => event.note = Some(format!("{why} forbids it")),
                }
                event.needs.take_if(|_| ruling.verdict == Verdict::Denied);
            }
            FileVerdict::Apart(folder) => {
                event.note = Some("within one volume".into());
                event.allow = self.rules_for([(&**folder, Rights::REFER)].into_iter());
            }
            FileVerdict::Gains(rights) => {
                let path = operation.path();
                event.allow =
                    self.rules_for([(path.parent().unwrap_or(path), *rights)].into_iter());
            }
        }
        self.conclude(event)
    }

    fn rules_for<'a>(&self, needs: impl Iterator<Item = (&'a Path, Rights)>) -> Option<String> {
        let rule = |(path, rights): (_, Rights)| {
            FileRule::text_for(&self.watched.rule_path(path), rights.as_flags_give())
        };
        let rules: Vec<_> = needs.filter(|(_, rights)| !rights.is_empty()).map(rule).collect();
        (!rules.is_empty()).then(|| format!("fs-allow={}", rules.join(";")))
    }
}

fn appends_only(files: &FileAccess, path: &Path) -> bool {
    files.allowed(path) & (Rights::WRITE | Rights::APPEND) == Rights::APPEND
}

/// The rule of `listed` that names a right which `operation` takes.
fn matching<'a>(listed: &'a FileAccess, operation: FileOp<'_>) -> Option<&'a str> {
    if listed.is_empty() {
        return None;
    }
    let on = |path, rights| listed.rule_for(path, rights, &|_| true).map(|(_, rule)| rule);
    operation
        .needs()
        .find_map(|(path, rights)| on(path, rights).or_else(|| on(operation.path(), rights)))
}

impl Op {
    /// What a record calls `operation`.
    pub fn of(operation: FileOp<'_>) -> Self {
        match operation {
            FileOp::Use { rights, .. } if rights.intersects(Rights::WRITE | Rights::APPEND) => {
                Self::Write
            }
            FileOp::Use { rights, .. } if rights.contains(Rights::TRUNCATE) => Self::Truncate,
            FileOp::Use { rights, .. }
                if rights.intersects(Rights::REMOVE_FILE | Rights::REMOVE_DIR) =>
            {
                Self::Remove
            }
            FileOp::Use { rights, .. } if rights.intersects(Rights::CHANGE) => Self::Write,
            FileOp::Use { rights, .. } if rights.contains(Rights::EXECUTE) => Self::Execute,
            FileOp::Use { rights, .. } if rights.contains(Rights::LIST) => Self::List,
            FileOp::Use { .. } => Self::Read,
            FileOp::Create { .. } => Self::Create,
            FileOp::Remove { .. } => Self::Remove,
            FileOp::Rename { .. } => Self::Rename,
            FileOp::Link { .. } => Self::Link,
            FileOp::SetTimes { .. } => Self::SetTimes,
        }
    }
}

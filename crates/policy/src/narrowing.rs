//! Finds allow rules that read like exceptions: `/data:rw; /data/conf:ro` leaves `conf` writable.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::Rights;
use crate::edit::UNKNOWN_CWD;
use crate::path::{KERNEL_FOLDERS, Segment, covers};
use crate::rule::{Fault, FileRule};

struct Placed<'a> {
    index: usize,
    rule: &'a FileRule,
    rights: Rights,
    path: PathBuf,
    segments: Vec<Segment>,
}

/// The faults among the `fs-allow` rules of one value or document.
pub(crate) fn check(rules: &[(FileRule, Range<usize>)], cwd: Option<&Path>) -> Vec<Fault> {
    let cwd = cwd.unwrap_or(Path::new(UNKNOWN_CWD));
    let placed: Vec<_> = (rules.iter().enumerate())
        .map(|(index, (rule, _))| Placed {
            index,
            rule,
            rights: rule.rights(),
            path: rule.path.absolute(cwd),
            segments: rule.path.segments(cwd),
        })
        .collect();

    // Writers by the folder in which their pattern starts, so that no rule meets every other.
    let mut writers: HashMap<&Path, Vec<&Placed>> = HashMap::new();
    for writer in placed.iter().filter(|rule| rule.rights.intersects(Rights::CHANGE)) {
        let fixed = writer.segments.iter().take_while(|s| matches!(s, Segment::Name(_))).count();
        let folder = writer.path.ancestors().nth(writer.segments.len() - fixed);
        let known = writers.entry(folder.unwrap_or(&writer.path)).or_default();
        let same = |other: &&Placed| other.path == writer.path && other.rights == writer.rights;
        if !known.last().is_some_and(same) {
            known.push(writer);
        }
    }

    let mut faults = Vec::new();
    for inner in &placed {
        let mut above = inner.path.ancestors().filter_map(|folder| writers.get(folder)).flatten();
        if let Some(outer) = above.find(|outer| narrows(inner, outer)) {
            faults.push(fault(inner, outer, rules[inner.index].1.clone()));
        }
        if inner.rights.contains(Rights::WRITE) && !inner.rights.contains(Rights::APPEND) {
            let message =
                format!("`{}` allows writing anywhere, which includes the end", inner.rule);
            faults.push(Fault::new(rules[inner.index].1.clone(), message, "remove `-append`"));
        }
    }
    faults
}

fn narrows(inner: &Placed, outer: &Placed) -> bool {
    // A rule from outside does not reach into these, so one inside does add something.
    let is_sealed_off = KERNEL_FOLDERS
        .iter()
        .any(|folder| inner.path.starts_with(folder) && !outer.path.starts_with(folder));
    outer.rights.contains(inner.rights)
        && (outer.rights - inner.rights).intersects(Rights::CHANGE)
        && (inner.path != outer.path || inner.index > outer.index)
        && !is_sealed_off
        && covers(&outer.segments, &inner.segments)
}

fn fault(inner: &Placed, outer: &Placed, span: Range<usize>) -> Fault {
    let unwanted = if inner.rights.intersects(Rights::CHANGE) {
        (outer.rights - inner.rights) & Rights::CHANGE
    } else {
        Rights::CHANGE
    };
    let path = &inner.rule.path;
    Fault::new(
        span,
        format!("`{}` takes nothing away from `{}`: allow rules add up", inner.rule, outer.rule),
        format!("replace it with the exception `fs-deny={path}:{unwanted}`"),
    )
}

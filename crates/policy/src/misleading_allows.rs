//! Reports allow rules that look as if they restrict access, but do not.
//!
//! Allow rules add up, so `/data:rw; /data/conf:ro` leaves `conf` writable. The author almost
//! certainly meant a deny rule, and the error says which one to write.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::Rights;
use crate::path::{KERNEL_DIRECTORIES, Segment, UNKNOWN_CWD, covers};
use crate::rule::{FileRule, ParseError};

/// An allow rule with its position in the list, and with its path made absolute.
struct AbsoluteRule<'a> {
    index: usize,
    rule: &'a FileRule,
    rights: Rights,
    path: PathBuf,
    segments: Vec<Segment>,
}

/// Returns the errors for the misleading `fs-allow` rules of one annotation or one section of a
/// document.
pub(crate) fn check(rules: &[(FileRule, Range<usize>)], cwd: Option<&Path>) -> Vec<ParseError> {
    let cwd = cwd.unwrap_or(Path::new(UNKNOWN_CWD));
    let absolute_rules: Vec<_> = (rules.iter().enumerate())
        .map(|(index, (rule, _))| AbsoluteRule {
            index,
            rule,
            rights: rule.rights(),
            path: rule.path.absolute(cwd),
            segments: rule.path.segments(cwd),
        })
        .collect();

    // The rules that allow changes are indexed by the directory in which their pattern starts. That
    // avoids comparing every rule with every other rule.
    let mut writers: HashMap<&Path, Vec<&AbsoluteRule>> = HashMap::new();
    for writer in absolute_rules.iter().filter(|rule| rule.rights.intersects(Rights::CHANGE)) {
        let literal_count = writer
            .segments
            .iter()
            .take_while(|segment| matches!(segment, Segment::Name(_)))
            .count();
        let directory = writer.path.ancestors().nth(writer.segments.len() - literal_count);
        let known = writers.entry(directory.unwrap_or(&writer.path)).or_default();
        let same =
            |other: &&AbsoluteRule| other.path == writer.path && other.rights == writer.rights;
        if !known.last().is_some_and(same) {
            known.push(writer);
        }
    }

    let mut errors = Vec::new();
    for inner in &absolute_rules {
        let mut above =
            inner.path.ancestors().filter_map(|directory| writers.get(directory)).flatten();
        if let Some(outer) = above.find(|outer| appears_to_narrow(inner, outer)) {
            errors.push(narrowing_error(inner, outer, rules[inner.index].1.clone()));
        }
        if inner.rights.contains(Rights::WRITE) && !inner.rights.contains(Rights::APPEND) {
            let message = format!(
                "`{}` allows writing anywhere in a file, which includes appending",
                inner.rule
            );
            errors.push(ParseError::new(rules[inner.index].1.clone(), message, "remove `-append`"));
        }
    }
    errors
}

/// Whether `inner` looks as if it takes away some of the write access that `outer` grants.
fn appears_to_narrow(inner: &AbsoluteRule, outer: &AbsoluteRule) -> bool {
    // `/proc` and `/sys` do not inherit rights from a rule outside them, so a rule inside them does
    // add something.
    let is_not_inherited = KERNEL_DIRECTORIES
        .iter()
        .any(|directory| inner.path.starts_with(directory) && !outer.path.starts_with(directory));
    inner.rights.appear_to_narrow(outer.rights)
        && (inner.path != outer.path || inner.index > outer.index)
        && !is_not_inherited
        && covers(&outer.segments, &inner.segments)
}

fn narrowing_error(inner: &AbsoluteRule, outer: &AbsoluteRule, span: Range<usize>) -> ParseError {
    let unwanted = if inner.rights.intersects(Rights::CHANGE) {
        (outer.rights - inner.rights) & Rights::CHANGE
    } else {
        Rights::CHANGE
    };
    let path = &inner.rule.path;
    ParseError::new(
        span,
        format!("`{}` takes nothing away from `{}`: allow rules add up", inner.rule, outer.rule),
        format!("replace it with the exception `fs-deny={path}:{unwanted}`"),
    )
}

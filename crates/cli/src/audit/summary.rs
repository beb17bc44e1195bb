//! What a task has used: its files as a tree, and its network peers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use clap::builder::styling::AnsiColor;
use serde_json::{Value, json};
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::rule::{FileRule, RulePath, parse_list};
use wasmlsm_policy::{Rights, printable};

use crate::table::painted;

/// How many paths and peers are shown. The events about others are only counted.
const MOST: usize = 200_000;

#[derive(Default)]
pub struct Summary {
    /// With no right for a denial that none would lift.
    files: BTreeMap<PathBuf, BTreeMap<Verdict, Rights>>,
    /// By what was done.
    others: BTreeMap<(bool, String, Verdict), u64>,
    dropped: u64,
}

fn labelled(verdict: Verdict, text: &str) -> String {
    match verdict {
        Verdict::Allowed => text.into(),
        Verdict::WouldDeny => {
            painted(AnsiColor::Yellow, format!("{text} (would be denied)").trim())
        }
        Verdict::Denied => painted(AnsiColor::Red, format!("{text} (denied)").trim()),
    }
}

impl Summary {
    pub fn add(&mut self, event: &Event) {
        if event.op == Op::Drop || self.files.len() + self.others.len() >= MOST {
            self.dropped = self.dropped.saturating_add(event.count);
            return;
        }
        let Some(verdict) = event.verdict else { return };
        let Some(path) = &event.path else {
            let is_network = event.address.is_some() || event.op == Op::Socket;
            if event.op != Op::Socket || verdict == Verdict::Denied {
                let count = self
                    .others
                    .entry((is_network, printable(&event.action()), verdict))
                    .or_default();
                *count = count.saturating_add(event.count);
            }
            return;
        };
        let needs = event
            .needs
            .as_deref()
            .and_then(|own| own.strip_prefix("fs-allow="))
            .unwrap_or_default();
        let rules = parse_list::<FileRule>(needs).into_iter().flatten();
        let mut needs: Vec<_> =
            rules.map(|(rule, _)| (rule.path.as_path().to_owned(), rule.rights())).collect();
        needs.extend(
            (needs.is_empty() && event.is_denial()).then(|| (path.into(), Rights::empty())),
        );
        for (path, rights) in needs {
            let path = wasmlsm_policy::path::absolute("/".as_ref(), &path);
            *self.files.entry(path).or_default().entry(verdict).or_default() |= rights;
        }
    }

    pub fn json(&self) -> Value {
        let files =
            self.files.iter().flat_map(|(path, uses)| uses.iter().map(move |own| (path, own)));
        let files = files.map(|(path, (verdict, rights))| json!({ "path": path, "verdict": verdict, "rights": rights.spelled_out() }));
        let others = |wanted: bool| {
            let listed =
                self.others.iter().filter(move |((is_network, ..), _)| *is_network == wanted);
            Vec::from_iter(listed.map(|((_, action, verdict), count)| json!({ "action": action, "verdict": verdict, "count": count })))
        };
        json!({ "files": Vec::from_iter(files), "network": others(true), "ipc": others(false), "dropped": self.dropped })
    }

    /// The paths that get a line: those that were used, and the folders at which they part.
    fn shown(&self) -> BTreeSet<&Path> {
        let paths = || self.files.keys().map(PathBuf::as_path);
        let forks = paths()
            .zip(paths().skip(1))
            .filter_map(|(own, next)| own.ancestors().find(|folder| next.starts_with(folder)));
        paths().chain(forks).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Files{}", if self.files.is_empty() { ": none" } else { "" })?;
        let mut above = Vec::<&Path>::new();
        for path in self.shown() {
            above.retain(|folder| path.starts_with(folder));
            let name =
                above.last().and_then(|folder| path.strip_prefix(folder).ok()).unwrap_or(path);
            let uses = self.files.get(path).into_iter().flatten();
            let uses: String = uses
                .map(|(verdict, rights)| format!("  {}", labelled(*verdict, &rights.spelled_out())))
                .collect();
            above.push(path);
            writeln!(f, "{}{}{uses}", "  ".repeat(above.len()), RulePath::of(name))?;
        }
        for (heading, wanted) in [("Network", true), ("Other tasks", false)] {
            let mut listed =
                self.others.iter().filter(|((is_network, ..), _)| *is_network == wanted).peekable();
            if wanted || listed.peek().is_some() {
                writeln!(f, "{heading}{}", if listed.peek().is_none() { ": none" } else { "" })?;
            }
            for ((_, action, verdict), count) in listed {
                let times = if *count > 1 { format!(", {count} times") } else { String::new() };
                writeln!(f, "  {}{times}", labelled(*verdict, action))?;
            }
        }
        match self.dropped {
            0 => Ok(()),
            count => writeln!(f, "{count} more events were dropped."),
        }
    }
}

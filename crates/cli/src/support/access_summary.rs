//! Summarizes audit events: the files that a task accessed, as a tree, and its network and IPC
//! peers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use clap::builder::styling::AnsiColor;
use serde_json::{Value, json};
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_policy::rule::{FileRule, RulePath, parse_list};
use wasmlsm_policy::{Rights, printable};

use super::output::colorize;

/// The maximum number of paths and peers in a summary. Further events are counted as dropped.
const MAX_ENTRIES: usize = 200_000;

#[derive(Default)]
pub struct Summary {
    /// The rights used on each path, by verdict. A denial that no rule could allow has no rights.
    files: BTreeMap<PathBuf, BTreeMap<Verdict, Rights>>,
    /// The counts of all other events, keyed by (is a network event, action, verdict).
    others: BTreeMap<(bool, String, Verdict), u64>,
    dropped: u64,
}

fn label_with_verdict(verdict: Verdict, text: &str) -> String {
    match verdict {
        Verdict::Allowed => text.into(),
        Verdict::WouldDeny => {
            colorize(AnsiColor::Yellow, format!("{text} (would be denied)").trim())
        }
        Verdict::Denied => colorize(AnsiColor::Red, format!("{text} (denied)").trim()),
    }
}

impl Summary {
    pub fn add(&mut self, event: &Event) {
        if event.op == Op::Drop || self.files.len() + self.others.len() >= MAX_ENTRIES {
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
            .and_then(|rule| rule.strip_prefix("fs-allow="))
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
        let files = self
            .files
            .iter()
            .flat_map(|(path, uses)| uses.iter().map(move |access| (path, access)));
        let files = files.map(|(path, (verdict, rights))| json!({ "path": path, "verdict": verdict, "rights": rights.to_single_flags() }));
        let others = |want_network: bool| {
            let listed =
                self.others.iter().filter(move |((is_network, ..), _)| *is_network == want_network);
            Vec::from_iter(listed.map(|((_, action, verdict), count)| json!({ "action": action, "verdict": verdict, "count": count })))
        };
        json!({ "files": Vec::from_iter(files), "network": others(true), "ipc": others(false), "dropped": self.dropped })
    }

    /// Returns the paths that get a line in the tree: the accessed paths, and the directories at
    /// which they branch.
    fn tree_paths(&self) -> BTreeSet<&Path> {
        let paths = || self.files.keys().map(PathBuf::as_path);
        let branch_points = paths().zip(paths().skip(1)).filter_map(|(path, next)| {
            path.ancestors().find(|directory| next.starts_with(directory))
        });
        paths().chain(branch_points).collect()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Files{}", if self.files.is_empty() { ": none" } else { "" })?;
        let mut ancestors = Vec::<&Path>::new();
        for path in self.tree_paths() {
            ancestors.retain(|directory| path.starts_with(directory));
            let name = ancestors
                .last()
                .and_then(|directory| path.strip_prefix(directory).ok())
                .unwrap_or(path);
            let uses = self.files.get(path).into_iter().flatten();
            let uses: String = uses
                .map(|(verdict, rights)| {
                    format!("  {}", label_with_verdict(*verdict, &rights.to_single_flags()))
                })
                .collect();
            ancestors.push(path);
            writeln!(f, "{}{}{uses}", "  ".repeat(ancestors.len()), RulePath::of(name))?;
        }
        for (heading, want_network) in [("Network", true), ("Other tasks", false)] {
            let mut listed = self
                .others
                .iter()
                .filter(|((is_network, ..), _)| *is_network == want_network)
                .peekable();
            if want_network || listed.peek().is_some() {
                writeln!(f, "{heading}{}", if listed.peek().is_none() { ": none" } else { "" })?;
            }
            for ((_, action, verdict), count) in listed {
                let times = if *count > 1 { format!(", {count} times") } else { String::new() };
                writeln!(f, "  {}{times}", label_with_verdict(*verdict, action))?;
            }
        }
        match self.dropped {
            0 => Ok(()),
            count => writeln!(f, "{count} more events were dropped."),
        }
    }
}

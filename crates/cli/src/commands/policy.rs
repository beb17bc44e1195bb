//! `wasmlsm policy`: adds rules to a policy document, removes rules, and compares two documents.

use std::collections::BTreeSet;
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::builder::styling::AnsiColor;
use serde_json::json;
use wasmlsm_policy::document::{self, CONDITION_KEYS, Format, RULE_KEYS, Style};
use wasmlsm_policy::edit::Difference;
use wasmlsm_policy::rule::{Rule, parse_list};
use wasmlsm_policy::{PREFIX, Policy, Rules, printable};

use crate::support::{output, policy_input};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Adds rules to a document, and creates the document if it does not exist
    Add(EditArgs),
    /// Removes the given rights from every rule that the given pattern covers
    Remove(EditArgs),
    /// Shows the rights that one document has and the other lacks
    Diff {
        /// The document to compare against
        old: PathBuf,
        /// The document whose differences are shown
        new: PathBuf,
        /// Exit with status 1 if the documents differ
        #[arg(long)]
        exit_code: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct EditArgs {
    /// The policy document, or `-` to read it from stdin and write the result to stdout
    file: PathBuf,
    /// Rules in the form that a denial suggests (`net-allow=connect tcp *:443`) or with a
    /// document's key (`startup.fs=/key:R`). The default key is `fs-allow`
    #[arg(required = true, value_name = "KEY=RULES")]
    rules: Vec<String>,
    /// Print the changes as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(command: &Command) -> Result<bool> {
    match command {
        Command::Add(edit) => edit.apply(true, |rules, added, _| {
            rules.add(added);
            Ok(())
        }),
        Command::Remove(edit) => edit.apply(false, remove),
        Command::Diff { old, new, exit_code, json } => {
            let [old, new] =
                [policy_input::read_document(old)?.0, policy_input::read_document(new)?.0];
            Ok(print_diff(&old, &new, *json) || !exit_code)
        }
    }
}

/// Removes the `unwanted` rights from `rules`. `item` is the user's argument, for messages.
fn remove(rules: &mut Rules, unwanted: Rules, item: &str) -> Result<()> {
    let remaining = rules.difference(&unwanted);
    ensure!(
        unwanted.difference(&remaining) == unwanted,
        "a wider rule still covers `{item}`; remove that rule and add narrower ones, or add a deny"
    );
    let Rules { fs, net, .. } = remaining.overlapping(&unwanted);
    for rule in fs.iter().map(ToString::to_string).chain(net.iter().map(ToString::to_string)) {
        let rule = printable(&rule);
        anstream::eprintln!("warning: `{rule}` stays, and may cover some of `{item}`");
    }
    ensure!(
        remaining != *rules,
        "no rule has all of its paths or ports within `{item}`; `wasmlsm explain` shows what each rule gives"
    );
    *rules = remaining;
    Ok(())
}

/// Prints the rights that `new` removes and adds. Returns whether the policies are equivalent.
fn print_diff(old: &Policy, new: &Policy, json: bool) -> bool {
    let (removed, added) = (old.difference(new), new.difference(old));
    if json {
        output::print_json(&json!({ "removed": removed, "added": added }));
    }
    for (sign, colour, list) in [('-', AnsiColor::Red, &removed), ('+', AnsiColor::Green, &added)] {
        for Difference { key, rule } in list.iter().filter(|_| !json) {
            outln!("{}", output::colorize(colour, printable(&format!("{sign} {key}: {rule}"))));
        }
    }
    removed.is_empty() && added.is_empty()
}

/// Parses a `KEY=RULES` argument into the name of a document section and the rules for it.
fn parse_argument(item: &str) -> Result<(&str, Rules)> {
    let item = item.strip_prefix(PREFIX).unwrap_or(item);
    let is_key =
        |(key, _): &(&str, _)| key.starts_with("functions.") || !key.contains(['/', ':', '"']);
    let (key, rules) = item.split_once('=').filter(is_key).unwrap_or(("fs-allow", item));
    let from_annotation = key.split_once('-').map(|(kind, section)| (section, kind));
    let (section, kind) = key.rsplit_once('.').or(from_annotation).unwrap_or_default();
    let kinds = match section {
        "allow" | "deny" => &RULE_KEYS[..],
        "audit" | "startup" | "taint" => &CONDITION_KEYS,
        _ if section.starts_with("functions.") => &["fs"],
        _ => &[],
    };
    if !kinds.contains(&kind) {
        bail!(
            "`{}` is not a key for rules; use one such as `fs-allow`, `net-deny`, `startup.fs` or `functions.NAME.fs`",
            printable(key)
        );
    }
    fn parse_rules<R: Rule>(rules: &str) -> Result<Vec<R>> {
        let parsed = parse_list(rules).into_iter().map(|result| result.map(|(rule, _)| rule));
        parsed.collect::<Result<_, _>>().with_context(|| format!("in `{}`", printable(rules)))
    }
    let mut parsed = Rules::default();
    match kind {
        "fs" => parsed.fs = parse_rules(rules)?,
        "net" => parsed.net = parse_rules(rules)?,
        "dev" => parsed.dev = parse_rules(rules)?,
        _ => parsed.ipc = parse_rules(rules)?,
    }
    Ok((section, parsed))
}

/// Calls `edit` with the rules of the section of `policy` that has the document key `section`.
fn edit_section<T>(policy: &mut Policy, section: &str, edit: impl FnOnce(&mut Rules) -> T) -> T {
    match section {
        "allow" => edit(&mut policy.allow),
        "deny" => edit(&mut policy.deny),
        "audit" => edit(&mut policy.audit),
        "startup" => edit(&mut policy.startup),
        "taint" => edit(&mut policy.taint),
        _ => {
            let name = section.strip_prefix("functions.").unwrap_or(section);
            let fs = policy.functions.remove(name).unwrap_or_default();
            let mut rules = Rules { fs, ..Rules::default() };
            let result = edit(&mut rules);
            policy.functions.extend((!rules.is_empty()).then(|| (name.into(), rules.fs)));
            result
        }
    }
}

impl EditArgs {
    /// Calls `change` for each rule argument, and writes the document back with its comments and
    /// line endings. Nothing is written unless every change succeeds and the result parses.
    fn apply(
        &self,
        create_if_missing: bool,
        change: impl Fn(&mut Rules, Rules, &str) -> Result<()>,
    ) -> Result<bool> {
        let file = &*self.file;
        let is_new = create_if_missing
            && file != "-"
            && file.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let (old, old_text) =
            if is_new { Default::default() } else { policy_input::read_document(file)? };
        let mut new = old.clone();
        let mut edited = BTreeSet::new();
        for item in &self.rules {
            let ((section, rules), item) = (parse_argument(item)?, printable(item));
            edit_section(&mut new, section, |listed| change(listed, rules, &item))?;
            edited.insert(section);
        }
        // Simplifying after each argument would take quadratic time.
        for section in edited {
            edit_section(&mut new, section, Rules::simplify);
        }
        let mut text = document::write(&new, Style::of(file));
        if Style::of(file) != Style::Json {
            text = document::keep_comments(&old_text, &text, Format::of(file));
        }
        if old_text.contains("\r\n") {
            text = text.lines().flat_map(|line| [line, "\r\n"]).collect();
        }
        document::parse("the edited document", &text, Format::of(file), None)?;
        if file == "-" {
            out!("{text}");
            return Ok(true);
        }
        if new != old || is_new {
            replace_atomically(file, &text)
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
        if print_diff(&old, &new, self.json) && !self.json {
            outln!("{} already has those rules.", file.display());
        }
        Ok(true)
    }
}

/// Replaces `file` by renaming a temporary file over it, and keeps its owner and mode.
fn replace_atomically(file: &Path, text: &str) -> Result<()> {
    let (file, old) = match file.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => (std::path::absolute(file)?, None),
        resolved => (resolved?, Some(file.metadata()?)),
    };
    let mut staged = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(file.parent().unwrap_or(&file))?;
    if let Some(old) = old {
        // Only root can change a file's owner, so a failure is expected and ignored.
        let _ = std::os::unix::fs::fchown(&staged, Some(old.uid()), Some(old.gid()));
        staged.as_file().set_permissions(old.permissions())?;
    }
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    Ok(staged.persist(file).map(drop).map_err(|error| error.error)?)
}

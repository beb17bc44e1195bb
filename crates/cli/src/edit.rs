//! `wasmlsm policy`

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

use crate::{input, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Adds rules to a document, which is made if it is missing
    Add(Edit),
    /// Takes the named rights from each rule that a pattern covers
    Remove(Edit),
    /// Shows the rights that one document has and the other lacks
    Diff {
        old: PathBuf,
        new: PathBuf,
        /// Fail if they differ
        #[arg(long)]
        exit_code: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub struct Edit {
    /// A policy document; `-` edits stdin to stdout
    file: PathBuf,
    /// As a denial suggests them, `net-allow=connect tcp *:443`, or with a document's key,
    /// `startup.fs=/key:R`. With no key they are `fs-allow`
    #[arg(required = true, value_name = "KEY=RULES")]
    rules: Vec<String>,
    /// Print what has changed as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(command: &Command) -> Result<bool> {
    match command {
        Command::Add(edit) => edit.apply(true, |rules, more, _| {
            rules.add(more);
            rules.tidy();
            Ok(())
        }),
        Command::Remove(edit) => edit.apply(false, remove),
        Command::Diff { old, new, exit_code, json } => {
            let [old, new] = [input::read_document(old)?.0, input::read_document(new)?.0];
            Ok(show(&old, &new, *json) || !exit_code)
        }
    }
}

fn remove(rules: &mut Rules, unwanted: Rules, item: &str) -> Result<()> {
    let left = rules.beyond(&unwanted);
    ensure!(
        unwanted.beyond(&left) == unwanted,
        "a wider rule still covers `{item}`; remove that rule and add narrower ones, or add a deny"
    );
    let Rules { fs, net, .. } = left.meeting(&unwanted);
    for rule in fs.iter().map(ToString::to_string).chain(net.iter().map(ToString::to_string)) {
        let rule = printable(&rule);
        anstream::eprintln!("warning: `{rule}` stays, and may cover some of `{item}`");
    }
    ensure!(
        left != *rules,
        "no rule has all of its paths or ports within `{item}`; `wasmlsm explain` shows what each rule gives"
    );
    *rules = left;
    rules.tidy();
    Ok(())
}

/// Returns whether they are the same.
fn show(old: &Policy, new: &Policy, json: bool) -> bool {
    let (removed, added) = (old.beyond(new), new.beyond(old));
    if json {
        table::json(&json!({ "removed": removed, "added": added }));
    }
    for (sign, colour, list) in [('-', AnsiColor::Red, &removed), ('+', AnsiColor::Green, &added)] {
        for Difference { key, rule } in list.iter().filter(|_| !json) {
            outln!("{}", table::painted(colour, printable(&format!("{sign} {key}: {rule}"))));
        }
    }
    removed.is_empty() && added.is_empty()
}

/// The section and the rules of `KEY=RULES`.
fn parse(item: &str) -> Result<(&str, Rules)> {
    let item = item.strip_prefix(PREFIX).unwrap_or(item);
    let is_key =
        |(key, _): &(&str, _)| key.starts_with("functions.") || !key.contains(['/', ':', '"']);
    let (key, rules) = item.split_once('=').filter(is_key).unwrap_or(("fs-allow", item));
    let of_annotation = key.split_once('-').map(|(kind, section)| (section, kind));
    let (section, kind) = key.rsplit_once('.').or(of_annotation).unwrap_or_default();
    let kinds = match section {
        "allow" | "deny" => &RULE_KEYS[..],
        "audit" | "startup" | "taint" => &CONDITION_KEYS,
        _ if section.starts_with("functions.") => &["fs"],
        _ => &[],
    };
    if !kinds.contains(&kind) {
        bail!(
            "`{}` is no key for rules; use one such as `fs-allow`, `net-deny`, `startup.fs` or `functions.NAME.fs`",
            printable(key)
        );
    }
    fn all<R: Rule>(rules: &str) -> Result<Vec<R>> {
        let parsed = parse_list(rules).into_iter().map(|own| own.map(|(rule, _)| rule));
        parsed.collect::<Result<_, _>>().with_context(|| format!("in `{}`", printable(rules)))
    }
    let mut parsed = Rules::default();
    match kind {
        "fs" => parsed.fs = all(rules)?,
        "net" => parsed.net = all(rules)?,
        "dev" => parsed.dev = all(rules)?,
        _ => parsed.ipc = all(rules)?,
    }
    Ok((section, parsed))
}

impl Edit {
    fn apply(
        &self,
        makes_file: bool,
        change: impl Fn(&mut Rules, Rules, &str) -> Result<()>,
    ) -> Result<bool> {
        let file = &*self.file;
        let is_new = makes_file
            && file != "-"
            && file.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
        let (old, old_text) = if is_new { Default::default() } else { input::read_document(file)? };
        let mut new = old.clone();
        for item in &self.rules {
            let ((section, rules), item) = (parse(item)?, printable(item));
            match section {
                "allow" => change(&mut new.allow, rules, &item),
                "deny" => change(&mut new.deny, rules, &item),
                "audit" => change(&mut new.audit, rules, &item),
                "startup" => change(&mut new.startup, rules, &item),
                "taint" => change(&mut new.taint, rules, &item),
                _ => {
                    let name = section.strip_prefix("functions.").unwrap_or(section);
                    let mut own = Rules {
                        fs: new.functions.remove(name).unwrap_or_default(),
                        ..Rules::default()
                    };
                    change(&mut own, rules, &item)?;
                    new.functions.extend((!own.is_empty()).then(|| (name.into(), own.fs)));
                    Ok(())
                }
            }?;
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
            replace(file, &text).with_context(|| format!("cannot write {}", file.display()))?;
        }
        if show(&old, &new, self.json) && !self.json {
            outln!("{} has that already.", file.display());
        }
        Ok(true)
    }
}

/// In one step, and with the owner and mode that it had.
fn replace(file: &Path, text: &str) -> Result<()> {
    let (file, old) = match file.canonicalize() {
        Err(error) if error.kind() == ErrorKind::NotFound => (std::path::absolute(file)?, None),
        resolved => (resolved?, Some(file.metadata()?)),
    };
    let mut staged = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(file.parent().unwrap_or(&file))?;
    if let Some(old) = old {
        // Only root can give a file away.
        let _ = std::os::unix::fs::fchown(&staged, Some(old.uid()), Some(old.gid()));
        staged.as_file().set_permissions(old.permissions())?;
    }
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    Ok(staged.persist(file).map(drop).map_err(|error| error.error)?)
}

//! Translates the paths of a policy document from the guest's view to this machine's.
//!
//! In a container the two are the same, because volumes are mounted where the guest sees them. Here
//! the guest sees directories under other names, while Landlock and the gate use the real paths.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use wasmlsm_policy::path::{self, Segment};
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{Policy, Preopen, printable};

/// The guest's view of this machine's directories.
pub struct GuestPaths {
    /// Each preopen's absolute path in the guest, and its path on this machine.
    directories: Vec<(PathBuf, PathBuf)>,
    guest_cwd: PathBuf,
    host_cwd: PathBuf,
}

impl GuestPaths {
    pub fn new(preopens: &[Preopen], guest_cwd: &Path) -> Result<Self> {
        let directory = |preopen: &Preopen| {
            (path::absolute(Path::new("/"), preopen.name().as_ref()), preopen.path().to_owned())
        };
        Ok(Self {
            directories: preopens.iter().map(directory).collect(),
            guest_cwd: guest_cwd.into(),
            host_cwd: std::env::current_dir().context("cannot find the working directory")?,
        })
    }

    /// Pairs of a directory's real path and its path in the guest, with which denials and audit
    /// records name files as the guest does.
    pub fn renamed_directories(&self) -> Vec<(OsString, OsString)> {
        self.directories.iter().map(|(guest, host)| (host.into(), guest.into())).collect()
    }

    /// If `document` is written with the guest's paths, replaces them with this machine's and
    /// returns true.
    ///
    /// A document may also be written with this machine's paths. The choice is made once for all of
    /// its rules, so that a container's `/tmp:rw` is never taken for this machine's `/tmp`.
    pub fn translate(&self, document: &mut Policy) -> Result<bool> {
        let Policy { allow, deny, audit, startup, taint, functions, .. } = document;
        // A document is for this machine only if a rule says so and none is for the guest. A deny
        // rule that was wrongly taken for this machine's would match nothing, and so fail open.
        let denies_on_host = deny.fs.iter().any(|rule| self.is_preopened(&self.on_host(rule)));
        let others = [&*allow, audit, startup, taint].into_iter().map(|rules| &rules.fs);
        let others = Vec::from_iter(others.chain(functions.values()).flatten());
        let is_for_host = denies_on_host || others.iter().any(|rule| self.may_be_host_path(rule));
        let mut rules = others.into_iter().chain(&deny.fs).peekable();
        let has_rules = rules.peek().is_some() && !self.directories.is_empty();
        let is_for_guest =
            rules.any(|rule| self.is_guest_path(rule)) || (has_rules && !is_for_host);

        let sections = [allow, deny, audit, startup, taint].map(|rules| &mut rules.fs);
        let lists = Vec::from_iter(sections.into_iter().chain(functions.values_mut()));
        for rules in lists.into_iter().filter(|_| is_for_guest) {
            let translated = rules.iter().map(|rule| self.translate_rule(rule));
            *rules = translated.collect::<Result<Vec<_>>>()?.concat();
        }
        Ok(is_for_guest)
    }

    /// The path on this machine that `rule` names, up to its first wildcard.
    fn on_host(&self, rule: &FileRule) -> PathBuf {
        literal_prefix(Path::new("/"), &rule.path.segments(&self.host_cwd))
    }

    fn is_preopened(&self, on_host: &Path) -> bool {
        self.directories.iter().any(|(_, host)| on_host.starts_with(host))
    }

    /// Whether `rule` is a sign of a document for this machine. A rule for `/`, a pattern that starts
    /// there and an optional rule for a missing file make sense in either view.
    fn may_be_host_path(&self, rule: &FileRule) -> bool {
        let on_host = self.on_host(rule);
        on_host != Path::new("/")
            && (!rule.optional || self.is_preopened(&on_host) || on_host.exists())
    }

    /// Whether `rule` means something else to the guest than on this machine, and the guest's meaning
    /// is the plausible one: the guest has such a file, or this machine lacks a file that must exist.
    fn is_guest_path(&self, rule: &FileRule) -> bool {
        let on_host = self.on_host(rule);
        let segments = rule.path.segments(&self.guest_cwd);
        let is_missing_on_host =
            !(rule.optional || self.is_preopened(&on_host) || on_host.exists());
        let is_renamed = |directory: &Path| {
            self.directories.iter().any(|(guest, host)| host == directory && guest != host)
        };
        // A pattern that starts with a wildcard is no sign of either view.
        matches!(segments.first(), Some(Segment::Name(_)))
            && self.matches(&segments).into_iter().any(|(directory, rest)| {
                let in_guest = literal_prefix(directory, rest);
                is_renamed(directory)
                    && in_guest != on_host
                    && (in_guest.exists() || is_missing_on_host)
            })
    }

    /// Returns one rule for each of the guest's directories that `rule` covers or reaches into.
    fn translate_rule(&self, rule: &FileRule) -> Result<Vec<FileRule>> {
        let segments = rule.path.segments(&self.guest_cwd);
        let written = literal_prefix(Path::new("/"), &segments);
        // As in a container, `/dev` does not come from the directory that is the guest's root.
        let is_in_dev = |path: &Path| path.starts_with("/dev");
        if is_in_dev(&written) && !self.directories.iter().any(|(guest, _)| is_in_dev(guest)) {
            return Ok(vec![rule.clone()]);
        }
        let matches = self.matches(&segments);
        ensure!(
            rule.optional || !matches.is_empty(),
            "`{rule}`: the guest has no {0}; give it one with `--mapdir DIRECTORY:{0}`, or make the \
             rule optional: `?{rule}`",
            printable(&written.to_string_lossy())
        );
        let is_pattern = |segments: &[Segment]| !segments.iter().all(is_name);
        // The rule has to match in only one of the directories.
        let is_one_of_several = matches.len() > 1;
        let translate = |(directory, rest): (&Path, &[Segment])| {
            let optional = rule.optional || (is_one_of_several && !rest.is_empty());
            let mut path = directory.to_owned();
            path.extend(rest.iter().map(text_of));
            let text = path.to_str().with_context(|| {
                format!("`{rule}`: the name of {} is not UTF-8; rename it", directory.display())
            })?;
            ensure!(
                !is_pattern(rest) || !directory.to_string_lossy().contains(['*', '?']),
                "`{rule}`: a pattern cannot be used in {}, whose name has a wildcard; rename it",
                directory.display()
            );
            ensure!(
                optional || is_pattern(rest) || path.try_exists().unwrap_or(true),
                "`{rule}`: the guest has no such file, because {} does not exist; create it, or make \
                 the rule optional: `?{rule}`",
                printable(text)
            );
            let path = match is_pattern(rest) {
                true => RulePath::Glob(text.into()),
                false => RulePath::Literal(text.into()),
            };
            Ok(FileRule { optional, path, flags: rule.flags.clone() })
        };
        matches.into_iter().map(translate).collect()
    }

    /// Finds the directories on this machine in which a path of the guest can match, each with the
    /// segments that remain to be matched there. None remain if the path covers the whole directory.
    fn matches<'a>(&self, segments: &'a [Segment]) -> Vec<(&Path, &'a [Segment])> {
        let written = literal_prefix(Path::new("/"), segments);
        let guest_paths = self.directories.iter().map(|(guest, _)| guest);
        let innermost = guest_paths.filter(|guest| written.starts_with(guest)).max();
        // A directory hides the files that an outer directory has at the same path.
        let visible = (self.directories.iter())
            .filter(|(guest, _)| innermost.is_none_or(|innermost| guest.starts_with(innermost)));
        visible
            .flat_map(|(guest, host)| {
                let positions = positions_after(segments, guest).into_iter();
                positions.map(move |position| (&**host, &segments[position..]))
            })
            .collect()
    }
}

/// The indexes of the segments at which matching can continue inside `directory`.
fn positions_after(segments: &[Segment], directory: &Path) -> BTreeSet<usize> {
    let mut positions = BTreeSet::from([0]);
    for name in directory.iter().skip(1).map(|name| name.to_string_lossy()) {
        let mut next = BTreeSet::new();
        while let Some(position) = positions.pop_first() {
            match &segments[position..] {
                [] => _ = next.insert(position),
                // `**` matches this directory and perhaps more, or no directory at all.
                [Segment::Deep, _, ..] => {
                    next.insert(position);
                    positions.insert(position + 1);
                }
                [segment, ..] => next.extend(segment.matches(&name).then_some(position + 1)),
            }
        }
        positions = next;
    }
    positions
}

fn is_name(segment: &Segment) -> bool {
    matches!(segment, Segment::Name(_))
}

fn text_of(segment: &Segment) -> String {
    match segment {
        Segment::Name(name) => name.clone(),
        Segment::Wild(pattern) => pattern.to_string(),
        Segment::Deep => "**".into(),
    }
}

/// Joins `base` and the segments before the first wildcard.
fn literal_prefix(base: &Path, segments: &[Segment]) -> PathBuf {
    let mut path = base.to_owned();
    path.extend(segments.iter().take_while(|segment| is_name(segment)).map(text_of));
    path
}

#[cfg(test)]
mod tests {
    use wasmlsm_policy::document::{self, Format};

    use super::*;

    /// Translates the allow `rules` for a guest with the directories `mappings`, as (host, guest).
    /// Rules after ` but not ` are deny rules. `@` stands for a temporary directory, which contains `root/etc`, `data/a` and `scratch`.
    fn translate(mappings: &[(&str, &str)], rules: &str) -> Result<String> {
        let home = tempfile::tempdir().unwrap();
        for directory in ["root/etc", "data/a", "scratch"] {
            std::fs::create_dir_all(home.path().join(directory)).unwrap();
        }
        let preopen =
            |(host, guest): &(&str, &str)| Preopen::new(guest.as_ref(), &home.path().join(host));
        let paths = GuestPaths::new(&Vec::from_iter(mappings.iter().map(preopen)), "/".as_ref())?;
        let home = home.path().to_str().unwrap();
        let rules = rules.replace('@', home).replace(" but not ", "'}\ndeny: {fs: '");
        let text = format!("allow: {{fs: '{rules}'}}");
        let mut policy = document::parse("policy", &text, Format::Yaml, None)?;
        paths.translate(&mut policy)?;
        let rules =
            Vec::from_iter(policy.allow.fs.iter().chain(&policy.deny.fs).map(ToString::to_string));
        Ok(rules.join("; ").replace(home, "@"))
    }

    #[test]
    fn a_guest_path_becomes_a_rule_for_each_directory_that_it_reaches() {
        let mappings = [("root", "/"), ("data", "/srv/data"), ("scratch", "/tmp")];
        for (written, translated) in [
            ("/srv/data/a:ro; /tmp:rw; etc:R", "@/data/a:ro; @/scratch:rw; @/root/etc:R"),
            ("/:ro", "@/root:ro; @/data:ro; @/scratch:ro"),
            ("/srv/data/*.txt:R; /dev/stdout:W", "@/data/*.txt:R; /dev/stdout:W"),
            ("/srv/**/a:R", "?@/root/srv/**/a:R; ?@/data/**/a:R"),
            ("/srv/data/../../../etc:R", "@/root/etc:R"),
        ] {
            assert_eq!(translate(&mappings, written).unwrap(), translated);
        }
    }

    #[test]
    fn a_deny_rule_beside_an_allow_of_the_root_is_the_guests() {
        for (denied, translated) in [("?/*.key:*", "?@/root/*.key:*"), ("?/usr:*", "?@/root/usr:*")]
        {
            let rules = translate(&[("root", "/")], &format!("/:ro but not {denied}")).unwrap();
            assert_eq!(rules, format!("@/root:ro; {translated}"));
        }
        let for_host = translate(&[("root", "/")], "/:ro but not @/root/etc:*").unwrap();
        assert_eq!(for_host, "/:ro; @/root/etc:*");
    }

    #[test]
    fn a_document_with_this_machines_paths_is_unchanged() {
        for mapping in [("data", "/"), ("data", "/data"), ("data", "/tmp")] {
            for rules in [
                "@/data/a:R; ?/opt/absent:R",
                "@:ro",
                "/:ro; @/data:rw",
                "@/data/*:R",
                "@/data/absent:R",
            ] {
                assert_eq!(translate(&[mapping], rules).unwrap(), rules);
            }
        }
    }

    #[test]
    fn a_directory_that_the_guest_lacks_is_never_taken_from_this_machine() {
        let mappings = [("data", "/data")];
        assert_eq!(translate(&mappings, "/data:ro; ?/tmp:rw").unwrap(), "@/data:ro");
        let error = translate(&mappings, "/data:ro; /tmp:rw").unwrap_err();
        assert!(error.to_string().contains("`--mapdir DIRECTORY:/tmp`"));
        let error = translate(&mappings, "/data/absent:R").unwrap_err();
        assert!(error.to_string().contains("the guest has no such file"));
    }
}

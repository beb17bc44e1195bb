//! Finds what is risky about a learned policy, and keeps unused secrets out of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::secrets::through_var_run;
use wasmlsm_policy::{Policy, Rights, edit::PatternIndex};

use crate::{Event, Op};

const DNS_PORT: u16 = 53;

/// What the events say about a task, apart from the rules that they need.
#[derive(Debug, Default)]
pub(super) struct Cautions {
    secrets: BTreeSet<PathBuf>,
    used_secrets: BTreeSet<PathBuf>,
    /// A file that the task created directly in `/`.
    created_in_root: Option<String>,
    writes_bytecode: bool,
    /// Whether the task asked a DNS server itself, as a native program does.
    resolves_names: bool,
    /// An address to which the task connected afterwards.
    resolved_address: Option<SocketAddr>,
}

impl Cautions {
    pub fn observe(&mut self, event: &Event) {
        self.secrets.extend(event.secrets.iter().map(PathBuf::from));
        let peer = event.address.as_deref().filter(|_| event.op == Op::Connect);
        match peer.and_then(|peer| peer.parse::<SocketAddr>().ok()) {
            Some(peer) if peer.port() == DNS_PORT => self.resolves_names = true,
            Some(peer) if self.resolves_names && !peer.ip().is_loopback() => {
                self.resolved_address.get_or_insert(peer);
            }
            _ => {}
        }
        let Some(path) = event.path.as_deref().map(Path::new) else { return };
        let is_used = |secret: &&PathBuf| {
            path.starts_with(secret) || path.starts_with(through_var_run(secret))
        };
        self.used_secrets.extend(self.secrets.iter().filter(is_used).cloned());
        let created =
            event.to.as_deref().map(Path::new).or((event.op == Op::Create).then_some(path));
        let Some(created) = created else { return };
        self.writes_bytecode |= created.iter().any(|name| name == "__pycache__");
        if created.parent() == Some(Path::new("/")) {
            self.created_in_root.get_or_insert_with(|| RulePath::of(created).to_string());
        }
    }

    /// Denies each secret that the task did not use, but that a rule which is not in `base` covers.
    /// Returns a warning for each.
    pub fn deny_unused_secrets(&self, base: &Policy, policy: &mut Policy) -> Vec<String> {
        let index = |policy: &Policy| PatternIndex::of(policy.file_grants().map(|(_, rule)| rule));
        let (before, after, denies) = (index(base), index(policy), PatternIndex::of(&base.deny.fs));
        let mut warnings = Vec::new();
        for secret in self.secrets.difference(&self.used_secrets) {
            let reads = |rules: &PatternIndex| {
                [secret.clone(), through_var_run(secret)].iter().any(|path| {
                    let rule = FileRule::new(RulePath::of(path), Rights::READ, false);
                    rules.rights_for(&rule).contains(Rights::READ)
                })
            };
            let is_inside = |rule: &FileRule| rule.path.as_path().starts_with(secret);
            let is_wanted = reads(&before) || base.file_grants().any(|(_, rule)| is_inside(rule));
            if reads(&after) && !is_wanted && !reads(&denies) {
                let rule = FileRule::new(RulePath::of(secret), Rights::all(), true);
                warnings.push(format!(
                    "a learned rule covers the secret {}, which the task did not use, so the policy \
                     denies it",
                    rule.path
                ));
                policy.allow.fs.retain(|rule| !is_inside(rule));
                policy.deny.fs.push(rule);
            }
        }
        warnings
    }

    /// The warnings about the learned file `rules`. `risky` are the paths that are both writable and
    /// executable.
    pub fn warnings(&self, rules: &[FileRule], risky: &BTreeSet<PathBuf>) -> Vec<String> {
        let mut warnings = Vec::new();
        for rule in rules.iter().filter(|rule| rule.path.as_path() == "/") {
            let cause = match &self.created_in_root {
                Some(path) => format!(
                    "the task created {path}, and a right on a directory applies to everything \
                     beneath it; make the task create it in a directory such as /tmp, by setting \
                     TMPDIR or its working directory, and learn again"
                ),
                None => "the task used / itself, and a right on a directory applies to everything \
                         beneath it; remove the rule if the task can do without it"
                    .into(),
            };
            warnings.push(format!(
                "`{rule}` covers every file of the container and its volumes: {cause}"
            ));
        }
        if let Some(path) = risky.first() {
            warnings.push(format!(
                "{} is both writable and executable, so the task can run any program that it writes",
                RulePath::of(path)
            ));
        }
        warnings.extend(self.resolved_address.map(|address| {
            format!(
                "the task resolves host names itself, so the rules have today's addresses, such as \
                 {address}; write a CIDR range for each address that can change"
            )
        }));
        if self.writes_bytecode {
            warnings.push(
                "Python wrote to __pycache__, so the policy lets the task change its own code; set \
                 PYTHONDONTWRITEBYTECODE=1, or run `python -m compileall` in the image, and learn again"
                    .into(),
            );
        }
        warnings
    }
}

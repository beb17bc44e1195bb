//! The Landlock project's own format. Its keys are in camel case in JSON, and snake case in TOML.

use std::collections::{BTreeSet, HashMap};

use super::{Entries, Reader, field, items};
use crate::diagnostic::suggest;
use crate::document::tree::Node;
use crate::rule::{NetRule, RulePath};
use crate::{Rights, limits};

/// Each access, our right for it, and the ABI that brought it.
const FILES: [(&str, Rights, u32); 16] = [
    ("execute", Rights::EXECUTE, 1),
    ("write_file", Rights::WRITE.union(Rights::APPEND), 1),
    ("read_file", Rights::READ, 1),
    ("read_dir", Rights::LIST, 1),
    ("remove_dir", Rights::REMOVE_DIR, 1),
    ("remove_file", Rights::REMOVE_FILE, 1),
    ("make_char", Rights::MAKE_CHAR, 1),
    ("make_dir", Rights::MAKE_DIR, 1),
    ("make_reg", Rights::MAKE_FILE, 1),
    ("make_sock", Rights::MAKE_SOCKET, 1),
    ("make_fifo", Rights::MAKE_FIFO, 1),
    ("make_block", Rights::MAKE_BLOCK, 1),
    ("make_sym", Rights::MAKE_SYMLINK, 1),
    ("refer", Rights::REFER, 2),
    ("truncate", Rights::TRUNCATE, 3),
    ("ioctl_dev", Rights::IOCTL, 5),
];
const FILE_GROUPS: [(&str, Rights); 3] = [
    ("abi.all", Rights::all()),
    ("abi.read_execute", Rights::RO.union(Rights::EXECUTE)),
    ("abi.read_write", Rights::all().difference(Rights::EXECUTE)),
];
const PORTS: [(&str, &[&str]); 3] =
    [("bind_tcp", &["bind"]), ("connect_tcp", &["connect"]), ("abi.all", &["bind", "connect"])];
const ABI_PORTS: u32 = 4;

const RULESET: [&str; 1] = ["ruleset"];
const PATH_BENEATH: [&str; 2] = ["pathBeneath", "path_beneath"];
const NET_PORT: [&str; 2] = ["netPort", "net_port"];
const ALLOWED: [&str; 2] = ["allowedAccess", "allowed_access"];
const HANDLED_FS: [&str; 2] = ["handledAccessFs", "handled_access_fs"];
const HANDLED_NET: [&str; 2] = ["handledAccessNet", "handled_access_net"];

struct Config<'a> {
    reader: &'a mut Reader,
    abi: Option<u32>,
    variables: HashMap<&'a str, Vec<&'a str>>,
    /// How many more bytes of paths may be put together.
    room: usize,
}

pub(super) fn read<'a>(reader: &'a mut Reader, root: &'a Node) {
    let keys = [&["abi", "variable"], &RULESET[..], &PATH_BENEATH, &NET_PORT].concat();
    let top = root.entries(&keys, &mut reader.faults);
    let abi = field(&top, &["abi"]).and_then(|node| {
        let abi = node.scalar().and_then(|text| text.parse().ok()).filter(|abi| *abi > 0);
        reader
            .faults
            .extend(abi.is_none().then(|| node.fault("this is no ABI", "give its number")));
        abi
    });
    let mut config = Config { reader, abi, variables: HashMap::new(), room: 4 * limits::SIZE };
    for variable in items(field(&top, &["variable"])) {
        config.variable(variable);
    }
    let mut handled: Rights =
        items(field(&top, &RULESET)).iter().map(|own| config.ruleset(own)).collect();
    let paths: Vec<_> =
        items(field(&top, &PATH_BENEATH)).iter().flat_map(|own| config.paths(own)).collect();
    handled.extend(paths.iter().map(|(.., rights)| *rights));
    for ports in items(field(&top, &NET_PORT)) {
        config.ports(ports);
    }

    for (node, path, mut rights) in paths.into_iter().take(limits::RULES + 1) {
        // The source lets any file be truncated unless it handles that.
        if rights.contains(Rights::WRITE) && !handled.contains(Rights::TRUNCATE) {
            rights |= Rights::TRUNCATE;
        }
        let rule = config.reader.file_rule(node, RulePath::Literal(path), rights, false);
        config.reader.policy.allow.fs.extend(rule);
    }
    if config.reader.policy.rule_count() > limits::RULES {
        let message = format!("it comes to over {} rules", limits::RULES);
        config.reader.faults.push(root.fault(message, "write rules for folders, not each file"));
    }
    config.reader.note("what the source does not handle it allows, and this policy denies");
}

impl<'a> Config<'a> {
    fn entries(&mut self, table: &'a Node, keys: &[&[&str]]) -> Entries<'a> {
        table.entries(&keys.concat(), &mut self.reader.faults)
    }

    fn variable(&mut self, table: &'a Node) {
        let entries = self.entries(table, &[&["name", "literal"]]);
        let name =
            self.reader.require(table, &entries, &["name"]).and_then(|own| self.reader.text(own));
        let values =
            items(field(&entries, &["literal"])).iter().filter_map(|own| self.reader.text(own));
        self.variables.entry(name.unwrap_or_default()).or_default().extend(values);
    }

    /// Returns the file rights that it handles.
    fn ruleset(&mut self, table: &'a Node) -> Rights {
        let entries = self.entries(table, &[&HANDLED_FS, &HANDLED_NET, &["scoped"]]);
        for scope in items(field(&entries, &["scoped"])) {
            let why = "a container's namespaces keep it apart; `ipc-allow` rules go further";
            self.reader.no_equal(scope, "a scope", why);
        }
        for access in items(field(&entries, &HANDLED_NET)) {
            self.reader.keyword(access, "network access", &PORTS);
        }
        self.rights(field(&entries, &HANDLED_FS))
    }

    /// The ABI that says what the group `node` stands for.
    fn abi_for(&mut self, node: &Node) -> u32 {
        let fault =
            || node.fault("this group means nothing without an ABI", "add `abi` at the top");
        self.reader.faults.extend(self.abi.is_none().then(fault));
        self.abi.unwrap_or(0)
    }

    fn rights(&mut self, list: Option<&Node>) -> Rights {
        let singles = FILES.map(|(name, rights, _)| (name, (rights, false)));
        let table =
            [&singles[..], &FILE_GROUPS.map(|(name, rights)| (name, (rights, true)))].concat();
        let one = |node| match self.reader.keyword(node, "file access", &table)? {
            (rights, false) => Some(rights),
            (group, true) => {
                let abi = self.abi_for(node);
                Some(group & FILES.iter().filter(|own| own.2 <= abi).map(|own| own.1).collect())
            }
        };
        items(list).iter().filter_map(one).collect()
    }

    fn paths(&mut self, table: &'a Node) -> Vec<(&'a Node, String, Rights)> {
        let entries = self.entries(table, &[&ALLOWED, &["parent"]]);
        let allowed = self.reader.require(table, &entries, &ALLOWED);
        let rights = self.rights(allowed);
        let mut paths = Vec::new();
        for parent in items(self.reader.require(table, &entries, &["parent"])) {
            let Some(text) = self.reader.text(parent) else { continue };
            match self.expand(text) {
                Ok(all) => paths.extend(all.into_iter().map(|path| (parent, path, rights))),
                Err((message, help)) => self.reader.faults.push(parent.fault(message, help)),
            }
        }
        paths
    }

    /// Each path that `text` stands for. `${NAME}` is any value of a variable, and `$$` is `$`.
    fn expand(&mut self, text: &str) -> Result<Vec<String>, (String, String)> {
        let (mut paths, mut rest) = (vec![String::new()], text);
        while !rest.is_empty() {
            let plain = rest.find('$').unwrap_or(rest.len()).max(1);
            let choices = if let Some(after) = rest.strip_prefix("${") {
                let name;
                (name, rest) =
                    after.split_once('}').ok_or(("`${` is not closed".into(), "add `}`".into()))?;
                self.variables.get(name).cloned().ok_or_else(|| {
                    (
                        format!("no variable is called `{name}`"),
                        suggest(name, self.variables.keys().copied()),
                    )
                })?
            } else {
                let part = &rest[..plain];
                rest = rest.strip_prefix("$$").unwrap_or(&rest[plain..]);
                vec![part]
            };
            let bytes =
                |all: &mut dyn Iterator<Item = usize>| all.map(|length| length + 1).sum::<usize>();
            let size = bytes(&mut paths.iter().map(String::len)) * choices.len()
                + bytes(&mut choices.iter().map(|own| own.len())) * paths.len();
            self.room = self.room.checked_sub(size).ok_or((
                "the variables come to too many paths".into(),
                "name their folders".into(),
            ))?;
            paths = paths
                .iter()
                .flat_map(|start| choices.iter().map(move |end| format!("{start}{end}")))
                .collect();
        }
        Ok(paths)
    }

    fn ports(&mut self, table: &'a Node) {
        let entries = self.entries(table, &[&ALLOWED, &["port"]]);
        let ports = items(self.reader.require(table, &entries, &["port"]));
        let mut actions = BTreeSet::<&str>::new();
        for access in items(self.reader.require(table, &entries, &ALLOWED)) {
            let named = self.reader.keyword(access, "network access", &PORTS).unwrap_or_default();
            if named.len() < 2 || self.abi_for(access) >= ABI_PORTS {
                actions.extend(named);
            }
        }
        for (action, port) in
            actions.iter().flat_map(|action| ports.iter().map(move |port| (action, port)))
        {
            match port.scalar().and_then(|text| text.parse::<u16>().ok()) {
                Some(number) => {
                    let rule: Option<NetRule> =
                        self.reader.rule(port, &format!("{action} tcp *:{number}"));
                    self.reader.policy.allow.net.extend(rule);
                }
                None => self
                    .reader
                    .faults
                    .push(port.fault("this is no port", "give a number up to 65535")),
            }
        }
    }
}

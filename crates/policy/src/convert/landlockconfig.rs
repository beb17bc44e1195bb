//! Converts landlockconfig, the Landlock project's own format. Its keys are in camel case in JSON,
//! and in snake case in TOML.

use std::collections::{BTreeSet, HashMap};

use super::reader::{Entries, Reader, field, items};
use crate::diagnostic::suggest;
use crate::document::tree::Node;
use crate::rule::{NetRule, RulePath};
use crate::{Rights, limits};

/// Each Landlock file access, with the equivalent rights and the ABI that introduced it.
const FILE_ACCESSES: [(&str, Rights, u32); 16] = [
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
const PORT_ACCESSES: [(&str, &[&str]); 3] =
    [("bind_tcp", &["bind"]), ("connect_tcp", &["connect"]), ("abi.all", &["bind", "connect"])];
const ABI_PORTS: u32 = 4;

const RULESET: [&str; 1] = ["ruleset"];
const PATH_BENEATH: [&str; 2] = ["pathBeneath", "path_beneath"];
const NET_PORT: [&str; 2] = ["netPort", "net_port"];
const ALLOWED: [&str; 2] = ["allowedAccess", "allowed_access"];
const HANDLED_FS: [&str; 2] = ["handledAccessFs", "handled_access_fs"];
const HANDLED_NET: [&str; 2] = ["handledAccessNet", "handled_access_net"];

struct Converter<'a> {
    reader: &'a mut Reader,
    abi: Option<u32>,
    variables: HashMap<&'a str, Vec<&'a str>>,
    /// How many more bytes of paths the expansion of variables may produce. The limit stops a small
    /// input from using unbounded memory.
    expansion_budget: usize,
}

pub(super) fn read<'a>(reader: &'a mut Reader, root: &'a Node) {
    let keys = [&["abi", "variable"], &RULESET[..], &PATH_BENEATH, &NET_PORT].concat();
    let top = root.entries(&keys, &mut reader.errors);
    let abi = field(&top, &["abi"]).and_then(|node| {
        let abi = node.scalar().and_then(|text| text.parse().ok()).filter(|abi| *abi > 0);
        reader.errors.extend(
            abi.is_none()
                .then(|| node.error("this is not a Landlock ABI version", "give its number")),
        );
        abi
    });
    let mut converter = Converter {
        reader,
        abi,
        variables: HashMap::new(),
        expansion_budget: 4 * limits::MAX_BYTES,
    };
    for variable in items(field(&top, &["variable"])) {
        converter.variable(variable);
    }
    let mut handled: Rights =
        items(field(&top, &RULESET)).iter().map(|table| converter.ruleset(table)).collect();
    let paths: Vec<_> =
        items(field(&top, &PATH_BENEATH)).iter().flat_map(|table| converter.paths(table)).collect();
    handled.extend(paths.iter().map(|(.., rights)| *rights));
    for ports in items(field(&top, &NET_PORT)) {
        converter.ports(ports);
    }

    for (node, path, mut rights) in paths.into_iter().take(limits::MAX_RULES + 1) {
        // Landlock allows truncating any file unless the ruleset handles that access.
        if rights.contains(Rights::WRITE) && !handled.contains(Rights::TRUNCATE) {
            rights |= Rights::TRUNCATE;
        }
        let rule = converter.reader.file_rule(node, RulePath::Literal(path), rights, false);
        converter.reader.policy.allow.fs.extend(rule);
    }
    if converter.reader.policy.rule_count() > limits::MAX_RULES {
        let message = format!("the converted policy has more than {} rules", limits::MAX_RULES);
        converter
            .reader
            .errors
            .push(root.error(message, "write rules for directories, not for each file"));
    }
    converter.reader.note(
        "the source allows every access that it does not handle; the converted policy denies those",
    );
}

impl<'a> Converter<'a> {
    fn entries(&mut self, table: &'a Node, keys: &[&[&str]]) -> Entries<'a> {
        table.entries(&keys.concat(), &mut self.reader.errors)
    }

    fn variable(&mut self, table: &'a Node) {
        let entries = self.entries(table, &[&["name", "literal"]]);
        let name =
            self.reader.require(table, &entries, &["name"]).and_then(|node| self.reader.text(node));
        let values =
            items(field(&entries, &["literal"])).iter().filter_map(|node| self.reader.text(node));
        self.variables.entry(name.unwrap_or_default()).or_default().extend(values);
    }

    /// Reads a `ruleset` table, and returns the file rights that it handles.
    fn ruleset(&mut self, table: &'a Node) -> Rights {
        let entries = self.entries(table, &[&HANDLED_FS, &HANDLED_NET, &["scoped"]]);
        for scope in items(field(&entries, &["scoped"])) {
            let help = "a container's namespaces already isolate it; `ipc-allow` rules restrict it further";
            self.reader.leave_out(scope, "a scope", help);
        }
        for access in items(field(&entries, &HANDLED_NET)) {
            self.reader.keyword(access, "network access", &PORT_ACCESSES);
        }
        self.rights(field(&entries, &HANDLED_FS))
    }

    /// The ABI version that defines the access group at `node`. Reports an error if the source
    /// gives none.
    fn abi_for(&mut self, node: &Node) -> u32 {
        let error =
            || node.error("this group means nothing without an ABI", "add `abi` at the top");
        self.reader.errors.extend(self.abi.is_none().then(error));
        self.abi.unwrap_or(0)
    }

    fn rights(&mut self, list: Option<&Node>) -> Rights {
        let singles = FILE_ACCESSES.map(|(name, rights, _)| (name, (rights, false)));
        let table =
            [&singles[..], &FILE_GROUPS.map(|(name, rights)| (name, (rights, true)))].concat();
        let access_rights = |node| match self.reader.keyword(node, "file access", &table)? {
            (rights, false) => Some(rights),
            (group, true) => {
                let abi = self.abi_for(node);
                let known = FILE_ACCESSES.iter().filter(|(_, _, since)| *since <= abi);
                Some(group & known.map(|(_, rights, _)| *rights).collect())
            }
        };
        items(list).iter().filter_map(access_rights).collect()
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
                Err((message, help)) => self.reader.errors.push(parent.error(message, help)),
            }
        }
        paths
    }

    /// Expands `text` into paths. `${NAME}` stands for each value of a variable, and `$$` for `$`.
    fn expand(&mut self, text: &str) -> Result<Vec<String>, (String, String)> {
        let (mut paths, mut rest) = (vec![String::new()], text);
        while !rest.is_empty() {
            let literal_length = rest.find('$').unwrap_or(rest.len()).max(1);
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
                let part = &rest[..literal_length];
                rest = rest.strip_prefix("$$").unwrap_or(&rest[literal_length..]);
                vec![part]
            };
            let bytes =
                |all: &mut dyn Iterator<Item = usize>| all.map(|length| length + 1).sum::<usize>();
            let size = bytes(&mut paths.iter().map(String::len)) * choices.len()
                + bytes(&mut choices.iter().map(|choice| choice.len())) * paths.len();
            self.expansion_budget = self.expansion_budget.checked_sub(size).ok_or((
                "the variables expand to too many paths".into(),
                "name their parent directories instead".into(),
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
            let named =
                self.reader.keyword(access, "network access", &PORT_ACCESSES).unwrap_or_default();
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
                    .errors
                    .push(port.error("this is not a port", "give a number up to 65535")),
            }
        }
    }
}

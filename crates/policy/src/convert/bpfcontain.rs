//! Converts BPFContain policies, which have lists of rules that allow, deny, or taint the
//! container.

use super::reader::{Reader, field, items};
use crate::document::tree::{Node, Value};
use crate::rule::{Action, DevRule, IpcRule, NetRule, RulePath, is_policy_name};
use crate::{Capabilities, Policy, Rights, Rules, capability};

const KEYS: [&str; 11] = [
    "name",
    "cmd",
    "defaultTaint",
    "complain",
    "privileged",
    "allow",
    "rights",
    "deny",
    "restrictions",
    "taint",
    "taints",
];
const RULES: [&str; 11] = [
    "fs",
    "filesystem",
    "file",
    "device",
    "dev",
    "numberedDevice",
    "net",
    "ipc",
    "signal",
    "capability",
    "cap",
];
const BOOLEANS: [(&str, bool); 2] = [("true", true), ("false", false)];
/// Every letter that a BPFContain file access can have.
const LETTERS: &str = "rwxadclmi";
const ACCESSES: [(&str, &str); 6] = [
    ("readOnly", "r"),
    ("readWrite", "rwa"),
    ("readAppend", "ra"),
    ("library", "rm"),
    ("exec", "rx"),
    ("any", LETTERS),
];
const DEVICES: [(&str, &str); 4] =
    [("terminal", "terminal"), ("tty", "terminal"), ("null", "null"), ("random", "random")];
const SIGNAL_SETS: [(&str, &str); 4] = [
    ("fatal", "TERM,INT"),
    ("superFatal", "TERM,INT,KILL"),
    ("stop", "TSTP,TTIN,TTOU"),
    ("superStop", "TSTP,TTIN,TTOU,STOP"),
];

// BPFContain's network access categories, as bits. `TRAFFIC` is `send` and `recv` together.
const CLIENT: u8 = 1;
const SERVER: u8 = 2;
const TRAFFIC: u8 = 4 | 8;
const NETWORK: [(&str, u8); 5] = [
    ("client", CLIENT),
    ("server", SERVER),
    ("send", 4),
    ("recv", 8),
    ("any", CLIENT | SERVER | TRAFFIC),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum List {
    Allow,
    Deny,
    Taint,
}

/// The state for converting one allow, deny or taint list.
struct Section<'a> {
    reader: &'a mut Reader,
    list: List,
    rules: Rules,
    capabilities: u64,
    network: Vec<(&'a Node, u8)>,
}

pub(super) fn read(reader: &mut Reader, root: &Node) {
    let top = root.entries(&KEYS, &mut reader.errors);
    let (mut starts_tainted, mut capabilities) = (true, [0; 2]);
    for (key, _, value) in &top {
        let list = match *key {
            "allow" | "rights" => List::Allow,
            "deny" | "restrictions" => List::Deny,
            "taint" | "taints" => List::Taint,
            _ => {
                setting(reader, key, value, &mut starts_tainted);
                continue;
            }
        };
        let mut section =
            Section { reader, list, rules: Rules::default(), capabilities: 0, network: Vec::new() };
        items(Some(value)).iter().for_each(|rule| section.rule(rule));
        section.finish_network();
        let (mut more, rules) = (Policy::default(), section.rules);
        match list {
            List::Allow => {
                (more.allow, capabilities[0]) = (rules, capabilities[0] | section.capabilities)
            }
            List::Deny => {
                (more.deny, capabilities[1]) = (rules, capabilities[1] | section.capabilities)
            }
            List::Taint => more.taint = rules,
        }
        reader.policy.add(more);
    }

    let kept = capabilities[0] & !capabilities[1];
    reader.policy.capabilities = Some(Capabilities(kept & ((1 << capability::NAMES.len()) - 1)))
        .filter(|_| kept != u64::MAX);
    let everything = Policy::built_in("container").unwrap_or_default().allow;
    let has_taints =
        top.iter().any(|(key, _, list)| key.starts_with("taint") && !items(Some(list)).is_empty());
    match (starts_tainted, has_taints) {
        (true, false) => {}
        (true, true) => {
            reader.policy.taint = Rules::default();
            reader.note("the taint rules are left out: with `defaultTaint`, the container is tainted from the start");
        }
        (false, false) => reader.policy.add(Policy { allow: everything, ..Policy::default() }),
        // If all taint rules were left out, startup rules would leave the task unrestricted
        // forever, so it gets none.
        (false, true) if reader.policy.taint.is_empty() => {}
        (false, true) => reader.policy.startup = everything,
    }
    if !starts_tainted {
        reader.note("the task has only the capabilities of the tainted container, even before it is tainted");
    }
    if reader.policy.allow.ipc.is_empty() {
        reader.note("with no `ipc` rule, only the container's namespaces restrict IPC");
    }
}

fn setting(reader: &mut Reader, key: &str, value: &Node, starts_tainted: &mut bool) {
    match key {
        "name" => reader.name(value),
        "cmd" => reader.note("`cmd` is left out: the image or the client gives the command"),
        _ => match (key, reader.keyword(value, "value", &BOOLEANS)) {
            ("defaultTaint", Some(value)) => *starts_tainted = value,
            ("complain", Some(true)) => {
                reader.leave_out(value, "`complain`", "annotate the task with `mode=audit`")
            }
            (_, Some(true)) => {
                reader.leave_out(value, "`privileged`", "no task may mount or load programs")
            }
            _ => {}
        },
    }
}

impl<'a> Section<'a> {
    fn rule(&mut self, rule: &'a Node) {
        for (kind, key, value) in rule.entries(&RULES, &mut self.reader.errors) {
            match kind {
                "fs" | "filesystem" => self.file(value, true),
                "file" => self.file(value, false),
                "net" => {
                    let parts = value.items().iter();
                    let parts = parts.filter_map(|part| {
                        Some((part, self.reader.keyword(part, "network access", &NETWORK)?))
                    });
                    self.network.extend(parts);
                }
                _ if self.list == List::Taint => {
                    self.reader.leave_out(
                        key,
                        &format!("a taint by `{kind}`"),
                        "only files and the network taint a task",
                    );
                }
                "device" | "dev" => self.device(value),
                "numberedDevice" => self.numbered_device(value),
                "ipc" => {
                    let peer = self.peer(value);
                    for kind in ["unix", "sysv"] {
                        self.rules.ipc.extend(peer.and_then(|peer| {
                            self.reader.rule::<IpcRule>(value, &format!("{kind} {peer}"))
                        }));
                    }
                }
                "signal" => self.signal(value),
                _ => value.items().iter().for_each(|name| self.capability(name)),
            }
        }
    }

    /// The access letters of `access`, which is either letters or a keyword such as `readOnly`.
    fn letters<'n>(&mut self, access: &'n Node) -> &'n str {
        match self.reader.text(access).unwrap_or_default() {
            letters if letters.chars().all(|letter| LETTERS.contains(letter)) => letters,
            _ => self.reader.keyword(access, "access", &ACCESSES).unwrap_or_default(),
        }
    }

    fn file(&mut self, table: &Node, is_file_system: bool) {
        let entries = table.entries(&["pathname", "path", "access"], &mut self.reader.errors);
        let path = self.reader.require(table, &entries, &["pathname", "path"]);
        let Some((node, access)) = path.zip(self.reader.require(table, &entries, &["access"]))
        else {
            return;
        };
        let (Some(path), letters) = (self.reader.text(node), self.letters(access)) else { return };
        let path = match path {
            _ if is_file_system && self.list != List::Allow => {
                return self.reader.leave_out(
                    node,
                    "a whole file system",
                    "name its mount point in a `file` rule",
                );
            }
            _ if is_file_system || !path.contains(['*', '?', '[']) => {
                RulePath::Literal(path.into())
            }
            _ if path.contains('[') => {
                return self.reader.leave_out(node, "`[…]` in a pattern", "list the files");
            }
            _ => RulePath::Glob(path.into()),
        };
        let rights = self.rights(access, letters, is_file_system);
        if self.list == List::Allow {
            self.reader.note(match is_file_system {
                true => {
                    "an `fs` rule covers its path and the volumes beneath it, not one file system"
                }
                false => "a `file` rule that names a directory covers the files beneath it too",
            });
            if rights.intersects(Rights::CHANGE) && !letters.contains('c') {
                self.reader
                    .note("a native program may change the mode of any file that it may write");
            }
        }
        self.rules.fs.extend(self.reader.file_rule(node, path, rights, true));
    }

    fn rights(&mut self, access: &Node, letters: &str, is_directory: bool) -> Rights {
        if LETTERS.chars().all(|letter| letters.contains(letter)) {
            return if is_directory || self.list != List::Allow {
                Rights::all()
            } else {
                Rights::ON_FILE
            };
        }
        let if_directory = |rights| if is_directory { rights } else { Rights::empty() };
        let letter_rights = |letter| match letter {
            'r' => Rights::READ | if_directory(Rights::LIST),
            'w' => Rights::W | if_directory(Rights::MAKE_FILE | Rights::MAKE_DIR),
            'a' => Rights::APPEND,
            'x' => Rights::EXECUTE,
            'i' => Rights::IOCTL,
            'd' if is_directory => Rights::REMOVE_FILE | Rights::REMOVE_DIR,
            'l' if is_directory => Rights::REFER,
            // Mapping is part of the right to read, and changing the mode is part of the right to
            // write.
            'm' if letters.contains('r') => Rights::empty(),
            'c' if letters.contains('w') && self.list == List::Allow => Rights::empty(),
            _ => {
                let help = "changing a mode is part of `w`, mapping is part of `r`, and `d` and `l` apply only to a directory";
                self.reader.leave_out(access, &format!("the access `{letter}` here"), help);
                Rights::empty()
            }
        };
        letters.chars().map(letter_rights).collect()
    }

    fn device(&mut self, value: &Node) {
        // YAML parses the unquoted device name `null` as a null value.
        let device = match value.value {
            Value::Null => Some("null"),
            _ => self.reader.keyword(value, "device", &DEVICES),
        };
        let access = if device == Some("random") && self.list == List::Allow { "r" } else { "" };
        self.rules.dev.extend(
            device.and_then(|device| {
                self.reader.rule::<DevRule>(value, &format!("{device} {access}"))
            }),
        );
    }

    fn numbered_device(&mut self, table: &Node) {
        let entries = table.entries(&["major", "minor", "access"], &mut self.reader.errors);
        let major = self.reader.require(table, &entries, &["major"]);
        let Some((major, access)) = major.zip(self.reader.require(table, &entries, &["access"]))
        else {
            return;
        };
        let rights = self.letters(access);
        let access = match (rights.contains('r'), rights.contains('w')) {
            (true, true) => "rw",
            (true, false) => "r",
            (false, true) => "w",
            (false, false) => {
                return self.reader.leave_out(access, "this access to a device", "give `r` or `w`");
            }
        };
        let minor = field(&entries, &["minor"]).filter(|node| !matches!(node.value, Value::Null));
        let minor = minor.and_then(|node| self.reader.text(node)).unwrap_or("*");
        let numbers = format!("{}:{minor}", self.reader.text(major).unwrap_or("0"));
        // BPFContain does not say whether it means a character or a block device. To be safe, a
        // deny rule covers both and an allow rule covers one.
        let kinds = if self.list == List::Deny { &["c", "b"][..] } else { &["c"] };
        if self.list == List::Allow {
            self.reader
                .note("a `numberedDevice` is treated as a character device, and any ioctl on it is allowed");
        }
        for kind in kinds {
            self.rules
                .dev
                .extend(self.reader.rule::<DevRule>(table, &format!("{kind} {numbers} {access}")));
        }
    }

    fn peer<'n>(&mut self, node: &'n Node) -> Option<&'n str> {
        let name = self.reader.text(node)?;
        if !is_policy_name(name) {
            self.reader.leave_out(
                node,
                "this name",
                "a policy name has up to 63 letters, digits, `-`, `_` and `.`",
            );
        }
        Some(name).filter(|name| is_policy_name(name))
    }

    fn signal(&mut self, table: &Node) {
        let entries = table.entries(&["to", "signals"], &mut self.reader.errors);
        let peer = self.reader.require(table, &entries, &["to"]).and_then(|to| self.peer(to));
        let signals = items(self.reader.require(table, &entries, &["signals"]));
        for signal in signals {
            let (Some(peer), Some(name)) = (peer, self.reader.text(signal)) else { continue };
            let list = match SIGNAL_SETS.iter().find(|(set, _)| *set == name) {
                Some((_, list)) => list,
                // `HUP` is a placeholder that is removed below. Without a list of signals, a peer
                // that is named like a signal would be parsed as one.
                None if name == "any" => "HUP",
                None if name != "check" => name,
                // Allowing any other signal also allows `check`.
                None if signals.len() > 1 && self.list == List::Allow => continue,
                None => {
                    self.reader.leave_out(
                        signal,
                        "`check` alone",
                        "it is allowed or denied together with the other signals",
                    );
                    continue;
                }
            };
            let rule: Option<IpcRule> = self.reader.rule(signal, &format!("signal {peer} {list}"));
            let remove_placeholder =
                |rule| if name == "any" { IpcRule { signals: Vec::new(), ..rule } } else { rule };
            self.rules.ipc.extend(rule.map(remove_placeholder));
            self.reader.note("a `signal` rule applies in both directions");
        }
    }

    fn capability(&mut self, name: &Node) {
        let names = capability::NAMES.map(|name| name.replace('_', "").to_lowercase());
        let bits = names.iter().zip(0..).map(|(name, bit)| (&**name, 1_u64 << bit));
        let table: Vec<_> = bits.chain([("any", u64::MAX)]).collect();
        self.capabilities |= self.reader.keyword(name, "capability", &table).unwrap_or(0);
    }

    /// Converts the collected network categories. wasmlsm has rules only for connecting and
    /// binding, and those include sending and receiving.
    fn finish_network(&mut self) {
        let all = self.network.iter().fold(0, |all, (_, bits)| all | bits);
        let is_expressible = match self.list {
            List::Allow => all & TRAFFIC == TRAFFIC && all & (CLIENT | SERVER) != 0,
            List::Deny | List::Taint => {
                all & TRAFFIC == 0 || all & (CLIENT | SERVER) == CLIENT | SERVER
            }
        };
        for (node, bits) in &self.network {
            if !is_expressible && (self.list == List::Allow || bits & TRAFFIC != 0) {
                let help = "`send` and `recv` are always allowed or denied together with `client` or `server`";
                self.reader.leave_out(node, "this network access on its own", help);
            }
        }
        for (bit, action) in [(CLIENT, Action::Connect), (SERVER, Action::Bind)] {
            if all & bit != 0 && (is_expressible || self.list != List::Allow) {
                self.rules.net.push(NetRule::everywhere(action));
            }
        }
    }
}

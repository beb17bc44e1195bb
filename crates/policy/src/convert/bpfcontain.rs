//! BPFContain: lists of rules to allow, to deny, and to taint a container by.

use super::{Reader, field, items};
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
const TRUTHS: [(&str, bool); 2] = [("true", true), ("false", false)];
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

/// One of the three lists, as it is being read.
struct Section<'a> {
    reader: &'a mut Reader,
    list: List,
    rules: Rules,
    capabilities: u64,
    network: Vec<(&'a Node, u8)>,
}

pub(super) fn read(reader: &mut Reader, root: &Node) {
    let top = root.entries(&KEYS, &mut reader.faults);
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
            reader.note("the taint rules are left out: with `defaultTaint`, there is nothing for them to end");
        }
        (false, false) => reader.policy.add(Policy { allow: everything, ..Policy::default() }),
        // If what would taint it is left out, the task must not stay free for ever.
        (false, true) if reader.policy.taint.is_empty() => {}
        (false, true) => reader.policy.startup = everything,
    }
    if !starts_tainted {
        reader.note("the capabilities are those of the tainted container from the start");
    }
    if reader.policy.allow.ipc.is_empty() {
        reader.note("with no `ipc` rule, only the container's namespaces restrict IPC");
    }
}

fn setting(reader: &mut Reader, key: &str, value: &Node, starts_tainted: &mut bool) {
    match key {
        "name" => reader.name(value),
        "cmd" => reader.note("`cmd` is left out: the image or the client gives the command"),
        _ => match (key, reader.keyword(value, "value", &TRUTHS)) {
            ("defaultTaint", Some(truth)) => *starts_tainted = truth,
            ("complain", Some(true)) => {
                reader.no_equal(value, "`complain`", "annotate the task with `mode=audit`")
            }
            (_, Some(true)) => {
                reader.no_equal(value, "`privileged`", "no task may mount or load programs")
            }
            _ => {}
        },
    }
}

impl<'a> Section<'a> {
    fn rule(&mut self, rule: &'a Node) {
        for (kind, key, value) in rule.entries(&RULES, &mut self.reader.faults) {
            match kind {
                "fs" | "filesystem" => self.file(value, true),
                "file" => self.file(value, false),
                "net" => {
                    let parts = value.items().iter();
                    let parts = parts.filter_map(|own| {
                        Some((own, self.reader.keyword(own, "network access", &NETWORK)?))
                    });
                    self.network.extend(parts);
                }
                _ if self.list == List::Taint => {
                    self.reader.no_equal(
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

    fn letters<'n>(&mut self, access: &'n Node) -> &'n str {
        match self.reader.text(access).unwrap_or_default() {
            letters if letters.chars().all(|letter| LETTERS.contains(letter)) => letters,
            _ => self.reader.keyword(access, "access", &ACCESSES).unwrap_or_default(),
        }
    }

    fn file(&mut self, table: &Node, is_file_system: bool) {
        let entries = table.entries(&["pathname", "path", "access"], &mut self.reader.faults);
        let path = self.reader.require(table, &entries, &["pathname", "path"]);
        let Some((node, access)) = path.zip(self.reader.require(table, &entries, &["access"]))
        else {
            return;
        };
        let (Some(path), letters) = (self.reader.text(node), self.letters(access)) else { return };
        let path = match path {
            _ if is_file_system && self.list != List::Allow => {
                return self.reader.no_equal(
                    node,
                    "a whole file system",
                    "name its mount point in a `file` rule",
                );
            }
            _ if is_file_system || !path.contains(['*', '?', '[']) => {
                RulePath::Literal(path.into())
            }
            _ if path.contains('[') => {
                return self.reader.no_equal(node, "`[…]` in a pattern", "list the files");
            }
            _ => RulePath::Glob(path.into()),
        };
        let rights = self.rights(access, letters, is_file_system);
        if self.list == List::Allow {
            self.reader.note(match is_file_system {
                true => {
                    "an `fs` rule covers its path and the volumes beneath it, not one file system"
                }
                false => "a `file` rule that names a folder covers the files beneath it too",
            });
            if rights.intersects(Rights::CHANGE) && !letters.contains('c') {
                self.reader.note("a native program may change the mode of what it may write");
            }
        }
        self.rules.fs.extend(self.reader.file_rule(node, path, rights, true));
    }

    fn rights(&mut self, access: &Node, letters: &str, is_folder: bool) -> Rights {
        if LETTERS.chars().all(|letter| letters.contains(letter)) {
            return if is_folder || self.list != List::Allow {
                Rights::all()
            } else {
                Rights::ON_FILE
            };
        }
        let beneath = |rights| if is_folder { rights } else { Rights::empty() };
        let one = |letter| match letter {
            'r' => Rights::READ | beneath(Rights::LIST),
            'w' => Rights::W | beneath(Rights::MAKE_FILE | Rights::MAKE_DIR),
            'a' => Rights::APPEND,
            'x' => Rights::EXECUTE,
            'i' => Rights::IOCTL,
            'd' if is_folder => Rights::REMOVE_FILE | Rights::REMOVE_DIR,
            'l' if is_folder => Rights::REFER,
            // These come and go with reading and writing.
            'm' if letters.contains('r') => Rights::empty(),
            'c' if letters.contains('w') && self.list == List::Allow => Rights::empty(),
            _ => {
                let why =
                    "modes go with `w` and mapping with `r`; `d` and `l` are rights on a folder";
                self.reader.no_equal(access, &format!("the access `{letter}` here"), why);
                Rights::empty()
            }
        };
        letters.chars().map(one).collect()
    }

    fn device(&mut self, value: &Node) {
        // YAML takes `null` for nothing.
        let device = match value.value {
            Value::Null => Some("null"),
            _ => self.reader.keyword(value, "device", &DEVICES),
        };
        let access = if device == Some("random") && self.list == List::Allow { "r" } else { "" };
        self.rules.dev.extend(
            device.and_then(|own| self.reader.rule::<DevRule>(value, &format!("{own} {access}"))),
        );
    }

    fn numbered_device(&mut self, table: &Node) {
        let entries = table.entries(&["major", "minor", "access"], &mut self.reader.faults);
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
                return self.reader.no_equal(access, "this access to a device", "give `r` or `w`");
            }
        };
        let minor = field(&entries, &["minor"]).filter(|own| !matches!(own.value, Value::Null));
        let minor = minor.and_then(|own| self.reader.text(own)).unwrap_or("*");
        let numbers = format!("{}:{minor}", self.reader.text(major).unwrap_or("0"));
        // The source does not say which kind it means.
        let kinds = if self.list == List::Deny { &["c", "b"][..] } else { &["c"] };
        if self.list == List::Allow {
            self.reader
                .note("a `numberedDevice` is taken for a character device, and takes any ioctl");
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
            self.reader.no_equal(
                node,
                "this name",
                "ours have up to 63 letters, digits, `-`, `_` and `.`",
            );
        }
        Some(name).filter(|name| is_policy_name(name))
    }

    fn signal(&mut self, table: &Node) {
        let entries = table.entries(&["to", "signals"], &mut self.reader.faults);
        let peer = self.reader.require(table, &entries, &["to"]).and_then(|to| self.peer(to));
        let signals = items(self.reader.require(table, &entries, &["signals"]));
        for signal in signals {
            let (Some(peer), Some(name)) = (peer, self.reader.text(signal)) else { continue };
            let list = match SIGNAL_SETS.iter().find(|(set, _)| *set == name) {
                Some((_, list)) => list,
                // The list keeps a peer that is named like a signal from passing for one.
                None if name == "any" => "HUP",
                None if name != "check" => name,
                // It comes with any other.
                None if signals.len() > 1 && self.list == List::Allow => continue,
                None => {
                    self.reader.no_equal(
                        signal,
                        "`check` alone",
                        "it comes and goes with the other signals",
                    );
                    continue;
                }
            };
            let rule: Option<IpcRule> = self.reader.rule(signal, &format!("signal {peer} {list}"));
            let every =
                |rule| if name == "any" { IpcRule { signals: Vec::new(), ..rule } } else { rule };
            self.rules.ipc.extend(rule.map(every));
            self.reader.note("a `signal` rule holds in both directions");
        }
    }

    fn capability(&mut self, name: &Node) {
        let plain = capability::NAMES.map(|own| own.replace('_', "").to_lowercase());
        let each = plain.iter().zip(0..).map(|(own, bit)| (&**own, 1_u64 << bit));
        let table: Vec<_> = each.chain([("any", u64::MAX)]).collect();
        self.capabilities |= self.reader.keyword(name, "capability", &table).unwrap_or(0);
    }

    /// Our rules are about connecting and binding. Sending and receiving come with those.
    fn finish_network(&mut self) {
        let all = self.network.iter().fold(0, |all, (_, bits)| all | bits);
        let is_whole = match self.list {
            List::Allow => all & TRAFFIC == TRAFFIC && all & (CLIENT | SERVER) != 0,
            List::Deny | List::Taint => {
                all & TRAFFIC == 0 || all & (CLIENT | SERVER) == CLIENT | SERVER
            }
        };
        for (node, bits) in &self.network {
            if !is_whole && (self.list == List::Allow || bits & TRAFFIC != 0) {
                let why = "`send` and `recv` always come and go with `client` or `server`";
                self.reader.no_equal(node, "this part of the network alone", why);
            }
        }
        for (bit, action) in [(CLIENT, Action::Connect), (SERVER, Action::Bind)] {
            if all & bit != 0 && (is_whole || self.list != List::Allow) {
                self.rules.net.push(NetRule::everywhere(action));
            }
        }
    }
}

//! Rules in the form that the programs read: the twin of `bpf/maps.h`.

use std::net::IpAddr;

use sha2::{Digest, Sha256};
use wasmlsm_policy::rule::{
    Action, Address, DevKind, DevRule, IpcKind, IpcRule, NetRule, Protocol,
};
use wasmlsm_policy::{NetAccess, Policy};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::{Error, Result};

/// Declares C structs, and keeps what the test needs to compare them with the compiled ones.
macro_rules! structs {
    ($($name:ident = $c:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
            #[repr(C)]
            pub(super) struct $name { $(pub $field: $type,)* }
        )*
        #[cfg(test)]
        const STRUCTS: &[(&str, usize, &[(&str, usize)])] = &[$((
            $c,
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field)),)*],
        ),)*];
    };
}

structs! {
    NetEntry = "net_rule" { address: [u8; 16], mask: [u8; 16], low: u16, high: u16, flags: u32, }
    NetPolicy = "net_policy" { count: u32, connects: u32, rules: [NetEntry; 256], }
    DevEntry = "dev_rule" { r#type: u32, number: u32, mask: u32, rights: u32, }
    FilePolicy = "file_policy" { count: u32, rules: [DevEntry; 64], }
    MountKey = "mount_key" { cgroup: u64, mount: u64, }
    MountEntry = "mount_limits" { refused: u32, refused_once_tainted: u32, tainting: u32, }
    WatchEntry = "watch" { everything: u64, dropped: u64, }
    RepeatKey = "repeat_key" { cgroup: u64, sight: u64, }
    SightHead = "sight" { key: u64, kind: u32, error: u32, detail: u32, more: u32, }
    IpcEntry = "ipc_rule" { peer: u64, signals: u64, flags: u64, }
    IpcPolicy = "ipc_policy" { count: u32, node: u32, closed: u64, rules: [IpcEntry; 64], }
}

const DENY: u32 = 1 << 0;
const NET_CONNECT: u32 = 1 << 1;
const NET_BIND: u32 = 1 << 2;
const NET_PROTOCOLS: [(Protocol, u32); 2] = [(Protocol::Tcp, 1 << 3), (Protocol::Udp, 1 << 4)];
const NET_V4: u32 = 1 << 5;
const NET_V6: u32 = 1 << 6;
const NET_STARTUP: u32 = 1 << 7;
const NET_TAINT: u32 = 1 << 8;
pub(super) const IPC_KINDS: [(IpcKind, u32); 5] = [
    (IpcKind::Unix, 1 << 1),
    (IpcKind::Signal, 1 << 2),
    (IpcKind::SysV, 1 << 3),
    (IpcKind::Mq, 1 << 4),
    (IpcKind::Ptrace, 1 << 5),
];
/// Inside the kernel, a device's major number is above this many bits of its minor number.
const MINOR_BITS: u32 = 20;

pub(super) fn too_many(what: &str, most: usize) -> Error {
    let cause = format!("the BPF LSM holds at most {most} {what} for a task");
    Error::refused("the policy", cause, "merge some of them")
}

/// Copies `entries` into `slots`, and returns how many there were.
fn fill<T>(slots: &mut [T], entries: impl Iterator<Item = T>, what: &str) -> Result<u32> {
    let most = slots.len();
    let (mut slots, mut count) = (slots.iter_mut(), 0);
    for entry in entries {
        *slots.next().ok_or_else(|| too_many(what, most))? = entry;
        count += 1;
    }
    Ok(count)
}

fn flagged<'a, R>(allow: &'a [R], deny: &'a [R]) -> impl Iterator<Item = (&'a R, u32)> {
    allow.iter().map(|rule| (rule, 0)).chain(deny.iter().map(|rule| (rule, DENY)))
}

fn bits<T: Copy>(table: &[(T, u32)], holds: impl Fn(T) -> bool) -> u32 {
    table.iter().filter(|(value, _)| holds(*value)).map(|(_, bit)| bit).sum()
}

pub(super) fn net_policy(rules: &Policy) -> Result<NetPolicy> {
    let octets = |ip| match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let network = NetAccess::of(rules);
    let entry = |(rule, role): (&NetRule, u32)| {
        let (address, mask, families) = match &rule.address {
            // Of a rule for a name, the kernel holds the port.
            Address::Any | Address::Name(_) => ([0; 16], [0; 16], NET_V4 | NET_V6),
            Address::Net(net) => {
                let family = if net.addr().is_ipv4() { NET_V4 } else { NET_V6 };
                (octets(net.network()), octets(net.netmask()), family)
            }
        };
        let action = if rule.action == Action::Connect { NET_CONNECT } else { NET_BIND };
        let protocols = bits(&NET_PROTOCOLS, |protocol| rule.is_about(rule.action, protocol));
        let (low, high) = rule.ports.clone().into_inner();
        NetEntry { address, mask, low, high, flags: role | action | protocols | families }
    };
    let mut policy = NetPolicy::new_zeroed();
    policy.connects =
        bits(&NET_PROTOCOLS, |protocol| network.ever_allows(Action::Connect, protocol));
    // For a name, the port alone would take in too much.
    let is_for_gate = |(rule, role): &(&NetRule, u32)| {
        *role & (DENY | NET_TAINT) != 0 && matches!(rule.address, Address::Name(_))
    };
    let startup = rules.startup.net.iter().map(|rule| (rule, NET_STARTUP));
    let taint = rules.taint.net.iter().map(|rule| (rule, NET_TAINT));
    let entries = startup.chain(taint).chain(flagged(&rules.allow.net, &rules.deny.net));
    let entries = entries.filter(|rule| !is_for_gate(rule)).map(entry);
    policy.count = fill(&mut policy.rules, entries, "network rules")?;
    Ok(policy)
}

pub(super) fn file_policy(denies: &[DevRule]) -> Result<FilePolicy> {
    let entries = denies.iter().flat_map(|rule| {
        rule.target.numbers().into_iter().map(|numbers| DevEntry {
            r#type: if numbers.kind == DevKind::Char { libc::S_IFCHR } else { libc::S_IFBLK },
            number: numbers.major.unwrap_or(0) << MINOR_BITS | numbers.minor.unwrap_or(0),
            mask: numbers.major.map_or(0, |_| u32::MAX << MINOR_BITS)
                | numbers.minor.map_or(0, |_| (1 << MINOR_BITS) - 1),
            rights: rule.access.rights().bits(),
        })
    });
    let mut policy = FilePolicy::new_zeroed();
    policy.count = fill(&mut policy.rules, entries, "denied device numbers")?;
    Ok(policy)
}

pub(super) fn ipc_policy(rules: &Policy, scope: &str, node: u32) -> Result<IpcPolicy> {
    let entry = |(rule, deny): (&IpcRule, u32)| IpcEntry {
        peer: rule.peer.as_ref().map_or(0, |name| peer(scope, name)),
        signals: match &rule.signals[..] {
            [] => u64::MAX,
            signals => signals.iter().map(|signal| 1 << (signal - 1)).sum(),
        },
        flags: (deny | bits(&IPC_KINDS, |kind| rule.kind.is_none_or(|own| own == kind))).into(),
    };
    let mut policy = IpcPolicy::new_zeroed();
    policy.node = node;
    policy.closed = (!rules.allow.ipc.is_empty()).into();
    let entries = flagged(&rules.allow.ipc, &rules.deny.ipc).map(entry);
    policy.count = fill(&mut policy.rules, entries, "IPC rules")?;
    Ok(policy)
}

/// The number for the policy `name` within `scope`: never 0, and the same in every version.
pub(super) fn peer(scope: &str, name: &str) -> u64 {
    let digest = Sha256::new().chain_update(scope).chain_update([0]).chain_update(name).finalize();
    digest.iter().take(8).fold(0, |hash, byte| hash << 8 | u64::from(*byte)) | 1
}

#[cfg(test)]
mod tests {
    use libbpf_rs::btf::types::{MemberAttr, Struct};
    use libbpf_rs::btf::{Btf, HasSize};

    use super::STRUCTS;
    use crate::bpf::programs::Family;

    #[test]
    fn every_struct_has_the_layout_that_the_programs_were_compiled_with() {
        let btfs = Family::ALL.map(|own| Btf::from_raw(own.name(), own.object()).unwrap().unwrap());
        for (name, size, fields) in STRUCTS {
            let compiled =
                btfs.iter().find_map(|btf| btf.type_by_name::<Struct>(name)).expect(name);
            let members = compiled.iter().map(|member| {
                let MemberAttr::Normal { offset } = member.attr else { panic!("a bit field") };
                (member.name.unwrap().to_str().unwrap(), offset as usize / 8)
            });
            let fields = fields.iter().map(|(field, at)| (field.trim_start_matches("r#"), *at));
            assert_eq!(members.collect::<Vec<_>>(), fields.collect::<Vec<_>>(), "{name}");
            assert_eq!(compiled.size(), *size, "{name}");
        }
    }

    #[test]
    fn the_programs_number_the_rights_as_we_do() {
        let header = include_str!("../../../../bpf/maps.h");
        for (name, right) in wasmlsm_policy::Rights::all().iter_names() {
            let line = format!("RIGHT_{name} = 1 << {},", right.bits().trailing_zeros());
            assert!(header.contains(&line), "{line}");
        }
    }
}

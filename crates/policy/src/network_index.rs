//! An index that finds the network rules which cover a given rule, without comparing it with each.
//!
//! Rules are grouped by action, protocol and address. Only a few groups can cover a rule: those of
//! the networks that contain its address, or of the domains above its host name. Within a group, one
//! binary search compares the ports.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use crate::rule::{Action, Address, NetRule, Protocol};

/// A set of network rules, indexed for [`Self::covers`].
#[derive(Debug, Default)]
pub struct NetworkIndex {
    /// The port ranges of each group that no other range of the group contains. Both their starts
    /// and their ends ascend.
    groups: HashMap<Group, Vec<RangeInclusive<u16>>>,
    /// The prefix lengths that the rules use.
    prefix_lengths: BTreeSet<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Group {
    is_bind: bool,
    protocol: Option<Protocol>,
    address: AddressKey,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum AddressKey {
    Any,
    Net(IpNet),
    Name(String),
}

impl Group {
    fn of(rule: &NetRule) -> Self {
        let address = match &rule.address {
            Address::Any => AddressKey::Any,
            Address::Net(net) => AddressKey::Net(net.trunc()),
            Address::Name(name) => AddressKey::Name(name.to_string()),
        };
        Self { is_bind: rule.action == Action::Bind, protocol: rule.protocol, address }
    }
}

impl NetworkIndex {
    /// Builds the index of `rules`.
    pub fn of<'a>(rules: impl IntoIterator<Item = &'a NetRule>) -> Self {
        let mut index = Self::default();
        for rule in rules {
            if let Address::Net(net) = &rule.address {
                index.prefix_lengths.insert(net.prefix_len());
            }
            index.groups.entry(Group::of(rule)).or_default().push(rule.ports.clone());
        }
        for ranges in index.groups.values_mut() {
            ranges.sort_by_key(|ports| (*ports.start(), std::cmp::Reverse(*ports.end())));
            ranges.dedup_by(|later, kept| later.end() <= kept.end());
        }
        index
    }

    /// Whether one indexed rule [covers](NetRule::covers) `rule`.
    pub fn covers(&self, rule: &NetRule) -> bool {
        self.candidates(rule).any(|(_, ports)| ports.end() >= rule.ports.end())
    }

    /// Drops each rule that another one covers. Of equal rules, the first is kept.
    pub(crate) fn drop_covered(rules: &mut Vec<NetRule>) {
        let (index, mut kept) = (Self::of(&*rules), std::collections::HashSet::new());
        rules.retain(|rule| {
            let own = Group::of(rule);
            let is_covered = index.candidates(rule).any(|(group, ports)| {
                ports.end() >= rule.ports.end() && (*group != own || *ports != rule.ports)
            });
            !is_covered && kept.insert((own, rule.ports.clone()))
        });
    }

    /// For each group that could cover `rule`, the one port range that has to be compared: the last
    /// that starts at or before the rule's.
    fn candidates(&self, rule: &NetRule) -> impl Iterator<Item = (&Group, &RangeInclusive<u16>)> {
        let Group { is_bind, protocol, address } = Group::of(rule);
        let mut addresses = vec![AddressKey::Any];
        match address {
            AddressKey::Any => {}
            AddressKey::Net(net) => {
                let lengths = self.prefix_lengths.range(..=net.prefix_len());
                let networks = lengths.filter_map(|length| IpNet::new(net.addr(), *length).ok());
                addresses.extend(networks.map(|network| AddressKey::Net(network.trunc())));
            }
            AddressKey::Name(name) => {
                let domains = name.match_indices('.').map(|(dot, _)| format!("*{}", &name[dot..]));
                addresses.extend(domains.map(AddressKey::Name));
                addresses.push(AddressKey::Name(name));
            }
        }
        let protocols = [None].into_iter().chain(protocol.map(Some));
        let groups = addresses.into_iter().flat_map(move |address| {
            let group = move |protocol| Group { is_bind, protocol, address: address.clone() };
            protocols.clone().map(group)
        });
        let start = *rule.ports.start();
        groups.filter_map(move |group| {
            let (group, ranges) = self.groups.get_key_value(&group)?;
            let count = ranges.partition_point(|ports| *ports.start() <= start);
            Some((group, ranges[..count].last()?))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::rule::{Rule, SpannedText};

    fn parse(text: &str) -> NetRule {
        NetRule::parse(SpannedText::new(text)).unwrap()
    }

    fn rules() -> impl Strategy<Value = Vec<NetRule>> {
        let address = r"\*|10\.[01]\.0\.[12]|10\.[01]\.0\.0/(16|24)|0\.0\.0\.0/0|\[fd00::[12]\]|\[fd00::/(8|16)\]";
        let ports = r"\*|[1-4]|[12]-[34]";
        let text = format!(
            r"((connect|bind) (tcp|udp|any) ({address})|connect (tcp|any) (\*\.)?([ab]\.){{0,2}}test):({ports})"
        );
        let rule = proptest::string::string_regex(&text).unwrap().prop_map(|text| parse(&text));
        prop::collection::vec(rule, 0..30)
    }

    proptest! {
        #[test]
        fn the_index_agrees_with_comparing_every_pair(indexed in rules(), others in rules()) {
            let index = NetworkIndex::of(&indexed);
            for rule in &others {
                prop_assert_eq!(index.covers(rule), indexed.iter().any(|outer| outer.covers(rule)));
            }
            let is_kept = |(position, rule): &(usize, &NetRule)| {
                let mut outers = indexed.iter().enumerate();
                !outers.any(|(other, outer)| outer.covers(rule) && (outer != *rule || other < *position))
            };
            let expected = indexed.iter().enumerate().filter(is_kept).map(|(_, rule)| rule.clone());
            let mut simplified = indexed.clone();
            NetworkIndex::drop_covered(&mut simplified);
            prop_assert_eq!(simplified, Vec::from_iter(expected));
        }
    }

    #[test]
    fn the_comparisons_for_each_rule_do_not_grow_with_the_number_of_rules() {
        let shapes: [fn(usize) -> String; 4] = [
            |n| format!("connect tcp 10.0.{}.{}:443", n / 256, n % 256),
            |n| format!("connect tcp 10.0.0.1:{n}-{}", n + 100),
            |n| format!("connect tcp host{n}.example.com:443"),
            |n| format!("bind any [fd00:{n:x}::/32]:{n}"),
        ];
        for shape in shapes {
            for count in [500, 5000] {
                let rules = Vec::from_iter((0..count).map(|n| parse(&shape(n))));
                let index = NetworkIndex::of(&rules);
                let comparisons: usize =
                    rules.iter().map(|rule| index.candidates(rule).count()).sum();
                assert_eq!(comparisons, count, "{}", shape(1));
            }
        }
    }
}

// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Matches an address and port against a task's TCP and UDP rules, for the LSM programs and for the
// cgroup programs. crates/policy/src/network.rs reaches the same verdicts and explains them.
#pragma once

#include "maps.h"

enum operation { CONNECT, SEND, BIND, LISTEN };

union address {
    __u64 halves[2];
    __be32 words[4];
};

struct sockaddr_ip {
    __u16 family;
    __be16 port;
    __be32 v4;
    union address v6;
};

// The operation that is being checked, and the verdict so far.
struct query {
    struct net_policy *policy;
    // This is null if no host name has resolved to the address.
    struct host_rules *host_rules;
    union address address;
    // Exactly one action, one protocol and one address family.
    __u32 flags;
    __u16 port;
    bool is_listen;
    bool allowed;
    bool is_tainted;
    bool taints;
};

HASH_MAP(net_policies, __u64, struct net_policy, MAX_TASKS);
HASH_MAP(host_addresses, struct host_key, struct host_rules, MAX_HOST_ADDRESSES);

// The bpf_loop() callback that applies one rule. A matching allow rule does not end the loop, so it
// can never hide a later deny rule.
static long apply_rule(__u64 index, struct query *query) {
    if (index >= MAX_NET_RULES)
        return 1;
    struct net_rule *rule = &query->policy->rules[index];
    __u64 *address = query->address.halves;
    __u32 action_and_protocol = query->flags & ~(NET_V4 | NET_V6);
    if ((rule->flags & action_and_protocol) != action_and_protocol)
        return 0;

    bool same_family = (rule->flags & query->flags) == query->flags;
    bool port_matches = rule->first_port <= query->port && query->port <= rule->last_port;
    bool address_matches = same_family && (address[0] & rule->mask[0]) == rule->address[0] &&
                           (address[1] & rule->mask[1]) == rule->address[1];
    if (rule->flags & NET_HOST_NAME) {
        struct host_rules *named = query->host_rules;
        address_matches = named && (named->bits[index / 8] >> (index % 8) & 1);
    }
    if (!(rule->flags & NET_DENY)) {
        if (!address_matches || !(port_matches || (query->is_listen && rule->first_port == 0)))
            return 0;
        // A socket that was bound under a startup rule may still start listening after the taint.
        bool is_expired = (rule->flags & NET_STARTUP) && query->is_tainted &&
                          !(query->is_listen && rule->first_port != 0);
        if (rule->flags & NET_TAINT)
            query->taints = true;
        else if (!is_expired)
            query->allowed = true;
        return 0;
    }
    // The wildcard address includes every address that a rule denies. The IPv6 wildcard includes
    // the IPv4 addresses too.
    bool wildcard = !address[0] && !address[1] && (same_family || (query->flags & NET_V6));
    if (!port_matches || !(address_matches || wildcard))
        return 0;
    query->allowed = false;
    return 1;
}

// Returns whether `policy`, which belongs to `cgroup`, allows the operation. `tainted` points to
// the task's taint flag, which the operation may set, or is null if the task has none.
static __always_inline bool allows_address(struct net_policy *policy, __u64 cgroup, __u32 *tainted,
                                           enum operation operation, __u32 protocol,
                                           struct sockaddr_ip *peer) {
    struct query query = {
        .policy = policy, .port = bpf_ntohs(peer->port), .is_listen = operation == LISTEN};
    if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
        return false;
    query.flags = protocol == IPPROTO_TCP ? NET_TCP : NET_UDP;
    bool may_connect = policy->connect_protocols & query.flags;
    query.flags |= operation == CONNECT || operation == SEND ? NET_CONNECT : NET_BIND;

    bool is_v4_mapped = !peer->v6.halves[0] && peer->v6.words[2] == bpf_htonl(0xffff);
    if (peer->family == AF_INET6 && !is_v4_mapped) {
        query.address = peer->v6;
        query.flags |= NET_V6;
    } else {
        query.address.words[0] = peer->family == AF_INET6 ? peer->v6.words[3] : peer->v4;
        query.flags |= NET_V4;
    }

    bool wildcard = !query.address.halves[0] && !query.address.halves[1];
    // A client may bind to the wildcard address and port 0 before it connects, without a bind rule.
    if (operation == BIND && wildcard && !query.port && may_connect)
        return true;
    if (operation == CONNECT || operation == SEND) {
        struct host_key key = {.cgroup = cgroup,
                               .address = {query.address.halves[0], query.address.halves[1]},
                               .family = query.flags & (NET_V4 | NET_V6)};
        query.host_rules = bpf_map_lookup_elem(&host_addresses, &key);
    }
    query.is_tainted = tainted && *tainted;
    bpf_loop(policy->count, apply_rule, &query, 0);
    if (!query.allowed)
        return false;
    if (tainted && query.taints)
        *tainted = 1;
    return true;
}

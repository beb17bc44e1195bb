// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Enforces TCP and UDP rules by address and port. crates/policy/src/network.rs reaches the same
// verdicts and explains them. seccomp prevents a task with network rules from creating any other
// kind of IP socket.
#include "maps.h"

#define AF_UNSPEC 0
#define AF_INET 2
#define AF_INET6 10
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17
#define MSG_FASTOPEN 0x20000000
#define SOCKADDR_IN_SIZE 16
// The size without the scope id, which the kernel treats as optional.
#define SOCKADDR_IN6_SIZE 24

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
DECLARE_TAINTS_MAP;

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

static __always_inline int check_address(struct net_policy *policy, enum operation operation,
                                         struct sock *sock, struct sockaddr_ip *peer) {
    struct query query = {
        .policy = policy, .port = bpf_ntohs(peer->port), .is_listen = operation == LISTEN};
    __u16 protocol = sock->sk_protocol;
    if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
        return -EACCES;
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
        return 0;
    __u32 *tainted = lookup_current(&taints);
    query.is_tainted = tainted && *tainted;
    bpf_loop(policy->count, apply_rule, &query, 0);
    if (!query.allowed)
        return -EACCES;
    if (tainted && query.taints)
        *tainted = 1;
    return 0;
}

static __always_inline bool is_ip(struct sock *sock) {
    __u16 family = sock ? sock->__sk_common.skc_family : AF_UNSPEC;
    return family == AF_INET || family == AF_INET6;
}

static __always_inline int check_sockaddr(enum operation operation, struct socket *socket,
                                          void *name, int length) {
    struct net_policy *policy = lookup_current(&net_policies);
    struct sock *sock = socket->sk;
    if (!policy || !is_ip(sock))
        return 0;
    // The kernel has copied the address into a buffer that is large enough for any family, so this
    // read stays in bounds.
    struct sockaddr_ip peer;
    if (bpf_probe_read_kernel(&peer, sizeof(peer), name))
        return -EACCES;
    if (peer.family == AF_UNSPEC) {
        // For connect(), AF_UNSPEC means "disconnect". The other IPv4 calls treat it as AF_INET.
        if (operation == CONNECT)
            return 0;
        if (sock->__sk_common.skc_family != AF_INET)
            return -EACCES;
        peer.family = AF_INET;
    }
    if (!(peer.family == AF_INET && length >= SOCKADDR_IN_SIZE) &&
        !(peer.family == AF_INET6 && length >= SOCKADDR_IN6_SIZE))
        return -EACCES;
    return check_address(policy, operation, sock, &peer);
}

LSM_PROG(socket_connect, on_connect, struct socket *socket, void *name, int length) {
    return check_sockaddr(CONNECT, socket, name, length);
}

LSM_PROG(socket_bind, on_bind, struct socket *socket, void *name, int length) {
    return check_sockaddr(BIND, socket, name, length);
}

LSM_PROG(socket_sendmsg, on_sendmsg, struct socket *socket, struct msghdr *message) {
    void *name = message->msg_name;
    struct sock *sock = socket->sk;
    if (!name || !sock)
        return 0;
    // TCP ignores the address, unless Fast Open turns the call into a connect().
    if (sock->sk_protocol == IPPROTO_TCP && !(message->msg_flags & MSG_FASTOPEN))
        return 0;
    return check_sockaddr(SEND, socket, name, message->msg_namelen);
}

// listen() assigns an address to a socket that was never bound, without calling the bind hook.
LSM_PROG(socket_listen, on_listen, struct socket *socket) {
    struct net_policy *policy = lookup_current(&net_policies);
    struct sock *sock = socket->sk;
    if (!policy || !is_ip(sock))
        return 0;
    struct sockaddr_ip local = {.family = sock->__sk_common.skc_family,
                                .port = bpf_htons(sock->__sk_common.skc_num),
                                .v4 = sock->__sk_common.skc_rcv_saddr};
    if (bpf_core_field_exists(sock->__sk_common.skc_v6_rcv_saddr))
        BPF_CORE_READ_INTO(&local.v6, sock, __sk_common.skc_v6_rcv_saddr);
    return check_address(policy, LISTEN, sock, &local);
}

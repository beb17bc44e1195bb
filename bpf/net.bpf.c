// SPDX-License-Identifier: MIT OR GPL-2.0-only
// TCP and UDP by address and port. crates/policy/src/network.rs reaches the same verdicts, and
// says why. Seccomp keeps a task with network rules from making any other kind of IP socket.
#include "maps.h"

#define AF_UNSPEC 0
#define AF_INET 2
#define AF_INET6 10
#define IPPROTO_TCP 6
#define IPPROTO_UDP 17
#define MSG_FASTOPEN 0x20000000
#define SOCKADDR_IN_SIZE 16
// Without the scope id, which the kernel does not insist on.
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

struct search {
    struct net_policy *policy;
    union address address;
    // One action, one protocol and one family.
    __u32 flags;
    __u16 port;
    bool listens;
    bool allowed;
    bool is_tainted;
    bool taints;
};

HASH_MAP(net_policies, __u64, struct net_policy, MAX_TASKS);
TAINTS;

// Every rule is looked at, so a narrow one can never hide a wide one.
static long weigh(__u64 index, struct search *search) {
    if (index >= MAX_NET_RULES)
        return 1;
    struct net_rule *rule = &search->policy->rules[index];
    __u64 *address = search->address.halves;
    __u32 use = search->flags & ~(NET_V4 | NET_V6);
    if ((rule->flags & use) != use)
        return 0;

    bool family = (rule->flags & search->flags) == search->flags;
    bool port = rule->low <= search->port && search->port <= rule->high;
    bool contains = family && (address[0] & rule->mask[0]) == rule->address[0] &&
                    (address[1] & rule->mask[1]) == rule->address[1];
    if (!(rule->flags & NET_DENY)) {
        if (!contains || !(port || (search->listens && rule->low == 0)))
            return 0;
        // A socket that a startup rule has let be bound may still begin to listen.
        bool has_ended = (rule->flags & NET_STARTUP) && search->is_tainted &&
                         !(search->listens && rule->low != 0);
        if (rule->flags & NET_TAINT)
            search->taints = true;
        else if (!has_ended)
            search->allowed = true;
        return 0;
    }
    bool wildcard = !address[0] && !address[1] && (family || (search->flags & NET_V6));
    if (!port || !(contains || wildcard))
        return 0;
    search->allowed = false;
    return 1;
}

static __always_inline int judge(struct net_policy *policy, enum operation operation,
                                 struct sock *sock, struct sockaddr_ip *peer) {
    struct search search = {
        .policy = policy, .port = bpf_ntohs(peer->port), .listens = operation == LISTEN};
    __u16 protocol = sock->sk_protocol;
    if (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP)
        return -EACCES;
    search.flags = protocol == IPPROTO_TCP ? NET_TCP : NET_UDP;
    bool connects = policy->connects & search.flags;
    search.flags |= operation == CONNECT || operation == SEND ? NET_CONNECT : NET_BIND;

    bool mapped = !peer->v6.halves[0] && peer->v6.words[2] == bpf_htonl(0xffff);
    if (peer->family == AF_INET6 && !mapped) {
        search.address = peer->v6;
        search.flags |= NET_V6;
    } else {
        search.address.words[0] = peer->family == AF_INET6 ? peer->v6.words[3] : peer->v4;
        search.flags |= NET_V4;
    }

    bool wildcard = !search.address.halves[0] && !search.address.halves[1];
    if (operation == BIND && wildcard && !search.port && connects)
        return 0;
    __u32 *tainted = own_entry(&taints);
    search.is_tainted = tainted && *tainted;
    bpf_loop(policy->count, weigh, &search, 0);
    if (!search.allowed)
        return -EACCES;
    if (tainted && search.taints)
        *tainted = 1;
    return 0;
}

static __always_inline bool is_ip(struct sock *sock) {
    __u16 family = sock ? sock->__sk_common.skc_family : AF_UNSPEC;
    return family == AF_INET || family == AF_INET6;
}

static __always_inline int judge_named(enum operation operation, struct socket *socket, void *name,
                                       int length) {
    struct net_policy *policy = own_entry(&net_policies);
    struct sock *sock = socket->sk;
    if (!policy || !is_ip(sock))
        return 0;
    // The kernel has copied the address into a buffer that is large enough for any.
    struct sockaddr_ip peer;
    if (bpf_probe_read_kernel(&peer, sizeof(peer), name))
        return -EACCES;
    if (peer.family == AF_UNSPEC) {
        // To connect() this means "disconnect". IPv4's other calls read it as AF_INET.
        if (operation == CONNECT)
            return 0;
        if (sock->__sk_common.skc_family != AF_INET)
            return -EACCES;
        peer.family = AF_INET;
    }
    if (!(peer.family == AF_INET && length >= SOCKADDR_IN_SIZE) &&
        !(peer.family == AF_INET6 && length >= SOCKADDR_IN6_SIZE))
        return -EACCES;
    return judge(policy, operation, sock, &peer);
}

LSM_PROG(socket_connect, on_connect, struct socket *socket, void *name, int length) {
    return judge_named(CONNECT, socket, name, length);
}

LSM_PROG(socket_bind, on_bind, struct socket *socket, void *name, int length) {
    return judge_named(BIND, socket, name, length);
}

LSM_PROG(socket_sendmsg, on_sendmsg, struct socket *socket, struct msghdr *message) {
    void *name = message->msg_name;
    struct sock *sock = socket->sk;
    if (!name || !sock)
        return 0;
    // TCP ignores the address, unless Fast Open makes a connect() of this.
    if (sock->sk_protocol == IPPROTO_TCP && !(message->msg_flags & MSG_FASTOPEN))
        return 0;
    return judge_named(SEND, socket, name, message->msg_namelen);
}

// A socket that was never bound gets an address here, with no call of bind().
LSM_PROG(socket_listen, on_listen, struct socket *socket) {
    struct net_policy *policy = own_entry(&net_policies);
    struct sock *sock = socket->sk;
    if (!policy || !is_ip(sock))
        return 0;
    struct sockaddr_ip own = {.family = sock->__sk_common.skc_family,
                              .port = bpf_htons(sock->__sk_common.skc_num),
                              .v4 = sock->__sk_common.skc_rcv_saddr};
    if (bpf_core_field_exists(sock->__sk_common.skc_v6_rcv_saddr))
        BPF_CORE_READ_INTO(&own.v6, sock, __sk_common.skc_v6_rcv_saddr);
    return judge(policy, LISTEN, sock, &own);
}

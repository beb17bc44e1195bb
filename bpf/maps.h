// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What user space writes for each task. crates/confine/src/bpf/layout.rs is its twin, and a test
// compares the two.
//
// Every key starts with a cgroup id, in every version, so that any shim can collect any other's
// dead entries.
#pragma once

#include "kernel.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

#define MAX_TASKS 4096
#define MAX_NET_RULES 256
#define MAX_DEV_RULES 64
#define MAX_IPC_RULES 64

// Entries take memory only while they exist.
#define HASH_MAP(name, key_type, value_type, entries)                                              \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_HASH);                                                           \
        __uint(map_flags, BPF_F_NO_PREALLOC);                                                      \
        __uint(max_entries, entries);                                                              \
        __type(key, key_type);                                                                     \
        __type(value, value_type);                                                                 \
    } name SEC(".maps")

// The current task's entry in a map that is keyed by cgroup id.
static __always_inline void *own_entry(void *map) {
    __u64 cgroup = bpf_get_current_cgroup_id();
    return bpf_map_lookup_elem(map, &cgroup);
}

// The verifier believes that no argument of a hook is null, and removes a test for that. This gives
// the address as a number that it knows nothing about.
static __always_inline __u64 address_of(const void *argument) {
    __u64 address = 0;
    bpf_probe_read_kernel(&address, sizeof(address), &argument);
    return address;
}

// From Linux 6.12 the verifier must be able to prove that an LSM program returns 0 or a negated
// errno. It cannot when clang turns a choice between the two into arithmetic, such as `allowed -
// 1`. These comparisons supply the proof, and are in assembly so that no optimizer can remove them.
// Any other value becomes a denial.
static __always_inline int as_lsm_result(int result) {
    asm volatile("if %[result] s> 0 goto +1\n"
                 "if %[result] s>= %[lowest] goto +1\n"
                 "%[result] = %[denied]\n"
                 : [result] "+w"(result)
                 : [lowest] "i"(-MAX_ERRNO), [denied] "i"(-EPERM));
    return result;
}

// Defines the program `name` for an LSM hook, with the hook's arguments. Every LSM program is
// defined this way, so that its result passes through as_lsm_result().
#define LSM_PROG(hook, name, ...)                                                                  \
    static __always_inline int name##_body(__u64 *ctx);                                            \
    SEC("lsm/" #hook)                                                                              \
    int name(__u64 *ctx) {                                                                         \
        return as_lsm_result(name##_body(ctx));                                                    \
    }                                                                                              \
    static __always_inline int BPF_PROG(name##_body, ##__VA_ARGS__)

// Whether each task that has `startup` rules is tainted. Nothing sets it back.
#define TAINTS HASH_MAP(taints, __u64, __u32, MAX_TASKS)

enum net_flag {
    NET_DENY = 1 << 0,
    NET_CONNECT = 1 << 1,
    NET_BIND = 1 << 2,
    NET_TCP = 1 << 3,
    NET_UDP = 1 << 4,
    NET_V4 = 1 << 5,
    NET_V6 = 1 << 6,
    NET_STARTUP = 1 << 7,
    NET_TAINT = 1 << 8,
};

// Addresses are in network order, an IPv4 one in the first four bytes.
struct net_rule {
    __u64 address[2];
    __u64 mask[2];
    __u16 low;
    __u16 high;
    __u32 flags;
};

struct net_policy {
    __u32 count;
    // NET_TCP and NET_UDP, if some rule allows connecting over them.
    __u32 connects;
    struct net_rule rules[MAX_NET_RULES];
};

// The bits of `Rights` in crates/policy.
enum right {
    RIGHT_READ = 1 << 0,
    RIGHT_WRITE = 1 << 1,
    RIGHT_APPEND = 1 << 2,
    RIGHT_TRUNCATE = 1 << 3,
    RIGHT_EXECUTE = 1 << 4,
    RIGHT_IOCTL = 1 << 5,
    RIGHT_LIST = 1 << 6,
    RIGHT_MAKE_FILE = 1 << 7,
    RIGHT_MAKE_DIR = 1 << 8,
    RIGHT_MAKE_SYMLINK = 1 << 9,
    RIGHT_MAKE_SOCKET = 1 << 10,
    RIGHT_MAKE_FIFO = 1 << 11,
    RIGHT_MAKE_CHAR = 1 << 12,
    RIGHT_MAKE_BLOCK = 1 << 13,
    RIGHT_REMOVE_FILE = 1 << 14,
    RIGHT_REMOVE_DIR = 1 << 15,
    RIGHT_REFER = 1 << 16,
};

// Denies `rights` on the devices of `type` whose kernel number, under `mask`, is `number`.
struct dev_rule {
    __u32 type;
    __u32 number;
    __u32 mask;
    __u32 rights;
};

struct file_policy {
    __u32 count;
    struct dev_rule rules[MAX_DEV_RULES];
};

struct mount_key {
    __u64 cgroup;
    __u64 mount;
};

// Rights on the files of one mount.
struct mount_limits {
    __u32 refused;
    __u32 refused_once_tainted;
    __u32 tainting;
};

enum ipc_flag {
    IPC_DENY = 1 << 0,
    IPC_UNIX = 1 << 1,
    IPC_SIGNAL = 1 << 2,
    IPC_SYSV = 1 << 3,
    IPC_MQ = 1 << 4,
    IPC_PTRACE = 1 << 5,
};

struct ipc_rule {
    // A hash of the peer's name and scope; 0 for anyone.
    __u64 peer;
    // Bit N - 1 for signal N.
    __u64 signals;
    __u64 flags;
};

struct ipc_policy {
    __u32 count;
    // The mount namespace of the shim, by which the node's own processes are known.
    __u32 node;
    // Whether what no rule allows is denied.
    __u64 closed;
    struct ipc_rule rules[MAX_IPC_RULES];
};

struct watch {
    // Whether what is allowed is reported too.
    __u64 everything;
    __u64 dropped;
};

struct repeat_key {
    __u64 cgroup;
    __u64 sight;
};

// What `detail` and `more` hold, and what follows the sight.
enum sight_kind {
    SIGHT_USE,          // rights, open flags; a path
    SIGHT_CREATE,       // the mode; a path
    SIGHT_REMOVE,       // the mode; a path
    SIGHT_RENAME,       // the modes of what is at both; two paths
    SIGHT_LINK,         // the same
    SIGHT_OPEN_BY_NAME, // nothing, open flags; a folder's path and a name
    SIGHT_LANDLOCK,     // Landlock's own bits for what was lacking; a path
    SIGHT_CONNECT,      // the protocol; a sockaddr
    SIGHT_BIND,
    SIGHT_LISTEN,
    SIGHT_IPC, // an ipc_flag
};

struct sight {
    // A hash of all the rest.
    __u64 key;
    __u32 kind;
    // 0 if the kernel allowed it.
    __u32 error;
    __u32 detail;
    __u32 more;
};

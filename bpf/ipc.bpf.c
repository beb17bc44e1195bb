// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Enforces IPC rules. An operation is allowed only if the policies of both tasks allow it.
#include "maps.h"

#define MQUEUE_MAGIC 0x19800202
#define F_SETOWN 8
#define F_SETOWN_EX 15
#define FIOSETOWN 0x8901
#define SIOCSPGRP 0x8902
#define ALL_SIGNALS (~0ULL)
#define MAX_OBJECTS 262144

HASH_MAP(ipc_policies, __u64, struct ipc_policy, MAX_TASKS);

// All versions of the shim share the next two maps, so their layout must never change.
//
// For each task that has a policy name or IPC rules: the hash of its name, or 0 if it has none.
HASH_MAP(peers, __u64, __u64, 2 * MAX_TASKS);
// The cgroup that created each SysV object and POSIX queue of those tasks, keyed by the object's
// kernel address.
HASH_MAP(owners, __u64, __u64, MAX_OBJECTS);

// The operation that is being checked, and the verdict so far.
struct query {
    struct ipc_policy *policy;
    __u64 kind;
    // The signal's bit, or 0 for the null signal, which only tests whether a process exists.
    __u64 signal;
    __u64 peer;
    bool allowed;
};

// The bpf_loop() callback that applies one rule. A matching deny rule ends the loop.
static long apply_rule(__u64 index, struct query *query) {
    if (index >= MAX_IPC_RULES)
        return 1;
    struct ipc_rule *rule = &query->policy->rules[index];
    if (!(rule->flags & query->kind) || (rule->peer && rule->peer != query->peer))
        return 0;
    bool signal_matches = rule->signals == ALL_SIGNALS || (rule->signals & query->signal);
    if (!(rule->flags & IPC_DENY)) {
        if (signal_matches || !query->signal)
            query->allowed = true;
        return 0;
    }
    if (!signal_matches)
        return 0;
    query->allowed = false;
    return 1;
}

// Whether the policy of the cgroup `subject` allows IPC with the cgroup `other`. A cgroup without a
// policy allows everything.
static __noinline bool policy_allows(__u64 subject, __u64 other, __u64 kind, __u64 signal) {
    struct ipc_policy *policy = bpf_map_lookup_elem(&ipc_policies, &subject);
    if (!policy)
        return true;
    struct query query = {policy, kind, signal,
                          .allowed = subject == other || !policy->default_deny};
    __u64 *peer = bpf_map_lookup_elem(&peers, &other);
    if (peer && subject != other)
        query.peer = *peer;
    bpf_loop(policy->count, apply_rule, &query, 0);
    return query.allowed;
}

static __always_inline int check_ipc(__u64 other, __u64 kind, __u64 signal) {
    __u64 current = bpf_get_current_cgroup_id();
    if (policy_allows(current, other, kind, signal) && policy_allows(other, current, kind, signal))
        return 0;
    return -EPERM;
}

static __always_inline __u64 cgroup_of(struct task_struct *task) {
    return BPF_CORE_READ(task, cgroups, dfl_cgrp, kn, id);
}

// Whether the caller is in the mount namespace of the shim that registered `target`. The shim, any
// shim that replaces it, and the node's operator must be able to stop and inspect a task.
static __always_inline bool is_host_process(__u64 target) {
    struct ipc_policy *policy = bpf_map_lookup_elem(&ipc_policies, &target);
    struct task_struct *self = (void *)bpf_get_current_task();
    return policy && BPF_CORE_READ(self, nsproxy, mnt_ns, ns.inum) == policy->host_mount_ns;
}

LSM_PROG(task_kill, on_kill, struct task_struct *target, void *info, int signal,
         void *credentials) {
    __u64 other = cgroup_of(target);
    // If credentials are passed, the kernel sends the signal, and the current task is unrelated.
    if (opaque_address(credentials) || other == bpf_get_current_cgroup_id() ||
        is_host_process(other))
        return 0;
    return check_ipc(other, IPC_SIGNAL, signal ? 1ULL << ((signal - 1) & 63) : 0);
}

// When the kernel signals the owner of a file, no hook knows which task chose that owner. A task
// whose signals are restricted may therefore make only itself the owner.

static long find_signal_deny_rule(__u64 index, struct query *query) {
    if (index >= MAX_IPC_RULES)
        return 1;
    __u64 flags = query->policy->rules[index].flags;
    if ((flags & IPC_DENY) && (flags & IPC_SIGNAL))
        query->allowed = false;
    return 0;
}

static __always_inline int check_set_owner(void) {
    struct ipc_policy *policy = lookup_current(&ipc_policies);
    if (!policy)
        return 0;
    struct query query = {policy, .allowed = !policy->default_deny};
    bpf_loop(policy->count, find_signal_deny_rule, &query, 0);
    return query.allowed ? 0 : -EPERM;
}

LSM_PROG(file_fcntl, on_set_owner, struct file *file, unsigned int command, unsigned long owner) {
    if (command == F_SETOWN_EX || (command == F_SETOWN && owner && owner != current_pid()))
        return check_set_owner();
    return 0;
}

LSM_PROG(file_ioctl, on_socket_owner, struct file *file, unsigned int command) {
    return command == FIOSETOWN || command == SIOCSPGRP ? check_set_owner() : 0;
}

LSM_PROG(ptrace_access_check, on_ptrace, struct task_struct *target) {
    __u64 other = cgroup_of(target);
    return is_host_process(other) ? 0 : check_ipc(other, IPC_PTRACE, 0);
}

LSM_PROG(ptrace_traceme, on_traceme, struct task_struct *parent) {
    return check_ipc(cgroup_of(parent), IPC_PTRACE, 0);
}

// A unix socket belongs to the cgroup that created it, regardless of its name.

LSM_PROG(unix_stream_connect, on_unix_connect, struct sock *sender, struct sock *other) {
    return check_ipc(BPF_CORE_READ(other, sk_cgrp_data.cgroup, kn, id), IPC_UNIX, 0);
}

LSM_PROG(unix_may_send, on_unix_send, struct socket *sender, struct socket *other) {
    return check_ipc(BPF_CORE_READ(other, sk, sk_cgrp_data.cgroup, kn, id), IPC_UNIX, 0);
}

static __always_inline int remove_owner(__u64 object) {
    bpf_map_delete_elem(&owners, &object);
    return 0;
}

static __always_inline int check_create(__u64 object, __u64 kind) {
    __u64 current = bpf_get_current_cgroup_id();
    // An earlier object may have had the same address, so its entry is removed.
    if (!bpf_map_lookup_elem(&peers, &current))
        return remove_owner(object);
    if (!policy_allows(current, current, kind, 0))
        return -EPERM;
    return bpf_map_update_elem(&owners, &object, &current, 0) ? -ENOSPC : 0;
}

// An object with no recorded owner is treated as belonging to an unnamed task.
static __always_inline int check_use(__u64 object, __u64 kind) {
    __u64 *owner = bpf_map_lookup_elem(&owners, &object);
    return check_ipc(owner ? *owner : 0, kind, 0);
}

LSM_PROG(ipc_permission, on_sysv_use, __u64 object) {
    return check_use(object, IPC_SYSV);
}

// Creating, changing and removing a SysV object do not call the hook above.
#define SYSV_HOOKS(kind, control)                                                                  \
    LSM_PROG(kind##_alloc_security, on_##kind##_make, __u64 object) {                              \
        return check_create(object, IPC_SYSV);                                                     \
    }                                                                                              \
    LSM_PROG(kind##_##control, on_##control, __u64 object) {                                       \
        return opaque_address((void *)object) ? check_use(object, IPC_SYSV) : 0;                   \
    }                                                                                              \
    LSM_PROG(kind##_free_security, on_##kind##_free, __u64 object) {                               \
        return remove_owner(object);                                                               \
    }

SYSV_HOOKS(msg_queue, msgctl)
SYSV_HOOKS(sem, semctl)
SYSV_HOOKS(shm, shmctl)

// A POSIX queue is a file. It is identified by its dentry, which lives as long as its name.

static __always_inline bool is_queue(struct inode *inode) {
    return inode->i_sb->s_magic == MQUEUE_MAGIC;
}

LSM_PROG(inode_create, on_mq_make, struct inode *directory, __u64 name) {
    return is_queue(directory) ? check_create(name, IPC_MQ) : 0;
}

LSM_PROG(file_open, on_mq_open, struct file *file) {
    struct inode *inode = file->f_inode;
    if (!is_queue(inode) || (inode->i_mode & S_IFMT) == S_IFDIR)
        return 0;
    return check_use((__u64)BPF_CORE_READ(file, f_path.dentry), IPC_MQ);
}

LSM_PROG(inode_unlink, on_mq_unlink, struct inode *directory, __u64 name) {
    return is_queue(directory) ? check_use(name, IPC_MQ) : 0;
}

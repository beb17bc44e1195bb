// SPDX-License-Identifier: MIT OR GPL-2.0-only
// IPC between tasks. An operation needs the consent of the policies at both of its ends.
#include "maps.h"

#define MQUEUE_MAGIC 0x19800202
#define F_SETOWN 8
#define F_SETOWN_EX 15
#define FIOSETOWN 0x8901
#define SIOCSPGRP 0x8902
#define ALL_SIGNALS (~0ULL)
#define MAX_OBJECTS 262144

HASH_MAP(ipc_policies, __u64, struct ipc_policy, MAX_TASKS);

// Tasks of every version of the shim meet in these two, so their layout never changes.
// The hash of each task's name, or 0, if it has a name or IPC rules.
HASH_MAP(peers, __u64, __u64, 2 * MAX_TASKS);
// The cgroup that made each SysV object and POSIX queue of those tasks, by its kernel address.
HASH_MAP(owners, __u64, __u64, MAX_OBJECTS);

struct search {
    struct ipc_policy *policy;
    __u64 kind;
    // The signal's bit. For the null signal, which only asks whether a process is there, 0.
    __u64 signal;
    __u64 peer;
    bool allowed;
};

static long weigh(__u64 index, struct search *search) {
    if (index >= MAX_IPC_RULES)
        return 1;
    struct ipc_rule *rule = &search->policy->rules[index];
    if (!(rule->flags & search->kind) || (rule->peer && rule->peer != search->peer))
        return 0;
    bool listed = rule->signals == ALL_SIGNALS || (rule->signals & search->signal);
    if (!(rule->flags & IPC_DENY)) {
        if (listed || !search->signal)
            search->allowed = true;
        return 0;
    }
    if (!listed)
        return 0;
    search->allowed = false;
    return 1;
}

// Whether the policy of cgroup `own`, if it has one, lets it deal with cgroup `other`.
static __noinline bool consents(__u64 own, __u64 other, __u64 kind, __u64 signal) {
    struct ipc_policy *policy = bpf_map_lookup_elem(&ipc_policies, &own);
    if (!policy)
        return true;
    struct search search = {policy, kind, signal, .allowed = own == other || !policy->closed};
    __u64 *peer = bpf_map_lookup_elem(&peers, &other);
    if (peer && own != other)
        search.peer = *peer;
    bpf_loop(policy->count, weigh, &search, 0);
    return search.allowed;
}

static __always_inline int judge(__u64 other, __u64 kind, __u64 signal) {
    __u64 own = bpf_get_current_cgroup_id();
    if (consents(own, other, kind, signal) && consents(other, own, kind, signal))
        return 0;
    return -EPERM;
}

static __always_inline __u64 cgroup_of(struct task_struct *task) {
    return BPF_CORE_READ(task, cgroups, dfl_cgrp, kn, id);
}

// The shim, whatever replaces it, and the node's operator must be able to stop and inspect a task.
static __always_inline bool comes_from_the_node(__u64 target) {
    struct ipc_policy *policy = bpf_map_lookup_elem(&ipc_policies, &target);
    struct task_struct *self = (void *)bpf_get_current_task();
    return policy && BPF_CORE_READ(self, nsproxy, mnt_ns, ns.inum) == policy->node;
}

LSM_PROG(task_kill, on_kill, struct task_struct *target, void *info, int signal,
         void *on_behalf_of) {
    __u64 other = cgroup_of(target);
    // With credentials, the kernel is the sender, and the current task has nothing to do with it.
    if (address_of(on_behalf_of) || other == bpf_get_current_cgroup_id() ||
        comes_from_the_node(other))
        return 0;
    return judge(other, IPC_SIGNAL, signal ? 1ULL << ((signal - 1) & 63) : 0);
}

// The kernel signals the owner of a file with no hook that knows who chose that owner. So a task
// whose signals are restricted may name itself alone.

static long note_signal_rule(__u64 index, struct search *search) {
    if (index >= MAX_IPC_RULES)
        return 1;
    __u64 flags = search->policy->rules[index].flags;
    if ((flags & IPC_DENY) && (flags & IPC_SIGNAL))
        search->allowed = false;
    return 0;
}

static __always_inline int judge_new_owner(void) {
    struct ipc_policy *policy = own_entry(&ipc_policies);
    if (!policy)
        return 0;
    struct search search = {policy, .allowed = !policy->closed};
    bpf_loop(policy->count, note_signal_rule, &search, 0);
    return search.allowed ? 0 : -EPERM;
}

// This process's id in its own pid namespace.
static __always_inline int own_pid(void) {
    struct task_struct *self = (void *)bpf_get_current_task();
    struct pid *pid = BPF_CORE_READ(self, group_leader, thread_pid);
    struct upid *innermost = (void *)pid + bpf_core_field_offset(struct pid, numbers) +
                             BPF_CORE_READ(pid, level) * bpf_core_type_size(struct upid);
    return BPF_CORE_READ(innermost, nr);
}

LSM_PROG(file_fcntl, on_set_owner, struct file *file, unsigned int command, unsigned long owner) {
    if (command == F_SETOWN_EX || (command == F_SETOWN && owner && owner != own_pid()))
        return judge_new_owner();
    return 0;
}

LSM_PROG(file_ioctl, on_socket_owner, struct file *file, unsigned int command) {
    return command == FIOSETOWN || command == SIOCSPGRP ? judge_new_owner() : 0;
}

LSM_PROG(ptrace_access_check, on_ptrace, struct task_struct *target) {
    __u64 other = cgroup_of(target);
    return comes_from_the_node(other) ? 0 : judge(other, IPC_PTRACE, 0);
}

LSM_PROG(ptrace_traceme, on_traceme, struct task_struct *parent) {
    return judge(cgroup_of(parent), IPC_PTRACE, 0);
}

// A unix socket belongs to the cgroup that made it, whatever its name.

LSM_PROG(unix_stream_connect, on_unix_connect, struct sock *own, struct sock *other) {
    return judge(BPF_CORE_READ(other, sk_cgrp_data.cgroup, kn, id), IPC_UNIX, 0);
}

LSM_PROG(unix_may_send, on_unix_send, struct socket *own, struct socket *other) {
    return judge(BPF_CORE_READ(other, sk, sk_cgrp_data.cgroup, kn, id), IPC_UNIX, 0);
}

static __always_inline int forget(__u64 object) {
    bpf_map_delete_elem(&owners, &object);
    return 0;
}

static __always_inline int judge_making(__u64 object, __u64 kind) {
    __u64 own = bpf_get_current_cgroup_id();
    // The address may have been another object's.
    if (!bpf_map_lookup_elem(&peers, &own))
        return forget(object);
    if (!consents(own, own, kind, 0))
        return -EPERM;
    return bpf_map_update_elem(&owners, &object, &own, 0) ? -ENOSPC : 0;
}

// An object with no known owner is some stranger's.
static __always_inline int judge_use(__u64 object, __u64 kind) {
    __u64 *owner = bpf_map_lookup_elem(&owners, &object);
    return judge(owner ? *owner : 0, kind, 0);
}

LSM_PROG(ipc_permission, on_sysv_use, __u64 object) {
    return judge_use(object, IPC_SYSV);
}

// Making an object, and changing or removing it, never come to the hook above.
#define SYSV_HOOKS(kind, control)                                                                  \
    LSM_PROG(kind##_alloc_security, on_##kind##_make, __u64 object) {                              \
        return judge_making(object, IPC_SYSV);                                                     \
    }                                                                                              \
    LSM_PROG(kind##_##control, on_##control, __u64 object) {                                       \
        return address_of((void *)object) ? judge_use(object, IPC_SYSV) : 0;                       \
    }                                                                                              \
    LSM_PROG(kind##_free_security, on_##kind##_free, __u64 object) {                               \
        return forget(object);                                                                     \
    }

SYSV_HOOKS(msg_queue, msgctl)
SYSV_HOOKS(sem, semctl)
SYSV_HOOKS(shm, shmctl)

// A POSIX queue is a file, whose dentry lives as long as its name.

static __always_inline bool is_queue(struct inode *inode) {
    return inode->i_sb->s_magic == MQUEUE_MAGIC;
}

LSM_PROG(inode_create, on_mq_make, struct inode *folder, __u64 name) {
    return is_queue(folder) ? judge_making(name, IPC_MQ) : 0;
}

LSM_PROG(file_open, on_mq_open, struct file *file) {
    struct inode *inode = file->f_inode;
    if (!is_queue(inode) || (inode->i_mode & S_IFMT) == S_IFDIR)
        return 0;
    return judge_use((__u64)BPF_CORE_READ(file, f_path.dentry), IPC_MQ);
}

LSM_PROG(inode_unlink, on_mq_unlink, struct inode *folder, __u64 name) {
    return is_queue(folder) ? judge_use(name, IPC_MQ) : 0;
}

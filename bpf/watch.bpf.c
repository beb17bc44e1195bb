// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reports what the kernel has allowed or refused a task. These programs decide nothing.
//
// An LSM hook never sees what an earlier module denied, so they sit on the return of the security_*
// functions. Where the kernel refuses that, Landlock's tracepoints still tell of its own denials.
// The start of a program's name says which family it is loaded with.
#include "files.h"

#define AT_FDCWD -100
#define AF_INET 2
#define AF_INET6 10
#define IPPROTO_TCP 6
#define MSG_FASTOPEN 0x20000000
#define LANDLOCK_BIND_TCP 0x1
#define LANDLOCK_BIND_UDP 0x4
#define NAME_SIZE 256
#define PATH_SIZE 4096
// Linux 7 allocates no task storage of over 8 KiB. Paths that do not fit are counted as dropped.
#define NAMES_SIZE 7680

// The names of a path come innermost first, each with its NUL. An empty one ends the path.
struct draft {
    struct sight sight;
    char names[NAMES_SIZE + NAME_SIZE];
    __u32 length;
};

HASH_MAP(watches, __u64, struct watch, MAX_TASKS);

// A ring for each task, so that a flood costs no other task an event.
struct {
    __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
    __uint(max_entries, MAX_TASKS);
    __type(key, __u64);
    __array(
        values, struct {
            __uint(type, BPF_MAP_TYPE_RINGBUF);
            __uint(max_entries, 1 << 16);
        });
} rings SEC(".maps");

// How often what is in a ring has happened again. The shim takes each count out after a while.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 1 << 15);
    __type(key, struct repeat_key);
    __type(value, __u64);
} repeats SEC(".maps");

// A program can be preempted, so a buffer for each processor would not do.
struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct draft);
} drafts SEC(".maps");

static __always_inline void count_dropped(void) {
    struct watch *watch = own_entry(&watches);
    if (watch)
        __sync_fetch_and_add(&watch->dropped, 1);
}

static __always_inline void mix(struct draft *draft, __u64 value) {
    __u64 key = (draft->sight.key ^ value) * 0x9e3779b97f4a7c15ULL;
    draft->sight.key = key ^ (key >> 29);
}

// An empty draft, unless the current task is not to be reported on.
static __always_inline struct draft *begin(enum sight_kind kind, int result) {
    struct watch *watch = own_entry(&watches);
    if (!watch || (!result && !watch->everything))
        return NULL;
    struct draft *draft = bpf_task_storage_get(&drafts, bpf_get_current_task_btf(), NULL,
                                               BPF_LOCAL_STORAGE_GET_F_CREATE);
    if (!draft) {
        count_dropped();
        return NULL;
    }
    draft->sight = (struct sight){.kind = kind, .error = -result};
    draft->length = 0;
    return draft;
}

static __always_inline int send(struct draft *draft) {
    struct sight *sight = &draft->sight;
    mix(draft, (__u64)sight->kind << 32 | sight->error);
    mix(draft, (__u64)sight->detail << 32 | sight->more);
    struct repeat_key key = {bpf_get_current_cgroup_id(), sight->key};
    __u64 none = 0, *count = bpf_map_lookup_elem(&repeats, &key);
    if (count) {
        __sync_fetch_and_add(count, 1);
        return 0;
    }
    void *ring = own_entry(&rings);
    __u64 length = draft->length;
    if (!ring || length > sizeof(draft->names) ||
        bpf_ringbuf_output(ring, draft, sizeof(*sight) + length, 0))
        count_dropped();
    else
        bpf_map_update_elem(&repeats, &key, &none, 0);
    return 0;
}

struct climb {
    struct draft *draft;
    struct mount *mount;
    struct dentry *dentry;
};

static long climb_one(__u64 index, struct climb *climb) {
    struct mount *mount = climb->mount;
    struct dentry *dentry = climb->dentry;
    if (dentry == BPF_CORE_READ(mount, mnt.mnt_root)) {
        climb->mount = BPF_CORE_READ(mount, mnt_parent);
        climb->dentry = BPF_CORE_READ(mount, mnt_mountpoint);
        return climb->mount == mount;
    }
    climb->dentry = BPF_CORE_READ(dentry, d_parent);
    struct draft *draft = climb->draft;
    __u64 at = draft->length;
    if (climb->dentry == dentry || at >= NAMES_SIZE)
        return 1;
    long size =
        bpf_probe_read_kernel_str(&draft->names[at], NAME_SIZE, BPF_CORE_READ(dentry, d_name.name));
    draft->length += size > 0 ? size : 0;
    // The kernel has hashed the name along with its folder.
    mix(draft, BPF_CORE_READ(dentry, d_name.hash_len));
    return 0;
}

// Adds the path of `dentry`, or of `path` itself. It fails for what the task has no path to: pipes,
// and the layers beneath an overlay.
static __noinline bool add_path(struct draft *draft, const struct path *path,
                                struct dentry *dentry) {
    struct mount *mount = mount_of(BPF_CORE_READ(path, mnt));
    struct task_struct *self = (void *)bpf_get_current_task();
    if (BPF_CORE_READ(mount, mnt_ns) != BPF_CORE_READ(self, nsproxy, mnt_ns))
        return false;
    struct climb climb = {draft, mount, (void *)address_of(dentry) ?: BPF_CORE_READ(path, dentry)};
    mix(draft, (__u64)mount);
    bpf_loop(PATH_SIZE, climb_one, &climb, 0);
    __u64 at = draft->length;
    if (at >= NAMES_SIZE) {
        count_dropped();
        return false;
    }
    draft->names[at] = 0;
    draft->length++;
    return true;
}

static __always_inline int see_file(enum sight_kind kind, int result, const struct path *path,
                                    struct dentry *dentry, __u32 detail, __u32 more) {
    struct draft *draft = begin(kind, result);
    if (!draft || !add_path(draft, path, dentry))
        return 0;
    draft->sight.detail = detail;
    draft->sight.more = more;
    return send(draft);
}

static __always_inline long returned(void *ctx) {
    __u64 result = 0;
    bpf_get_func_ret(ctx, &result);
    return result;
}

// These come first in every program, so that other tasks pay for one lookup and no more.
#define UNLESS_WATCHED_RETURN                                                                      \
    if (!own_entry(&watches))                                                                      \
    return 0

static __always_inline const struct path *path_of(struct file *file) {
    return (void *)address_of(file) + bpf_core_field_offset(struct file, f_path);
}

static __always_inline __u32 mode_of(struct dentry *dentry) {
    return BPF_CORE_READ(dentry, d_inode, i_mode);
}

SEC("fexit/security_file_open")
int BPF_PROG(file_open, struct file *file) {
    UNLESS_WATCHED_RETURN;
    return see_file(SIGHT_USE, returned(ctx), path_of(file), NULL, to_open(file), file->f_flags);
}

SEC("fexit/security_path_truncate")
int BPF_PROG(file_truncate, const struct path *path) {
    UNLESS_WATCHED_RETURN;
    return see_file(SIGHT_USE, returned(ctx), (void *)address_of(path), NULL, RIGHT_TRUNCATE, 0);
}

SEC("fexit/security_file_truncate")
int BPF_PROG(file_ftruncate, struct file *file) {
    UNLESS_WATCHED_RETURN;
    return see_file(SIGHT_USE, returned(ctx), path_of(file), NULL, RIGHT_TRUNCATE, 0);
}

#define SEE_NAME(hook, kind, type)                                                                 \
    SEC("fexit/security_path_" #hook)                                                              \
    int BPF_PROG(file_##hook, const struct path *folder, struct dentry *name) {                    \
        UNLESS_WATCHED_RETURN;                                                                     \
        return see_file(kind, returned(ctx), (void *)address_of(folder), (void *)address_of(name), \
                        type, 0);                                                                  \
    }

SEE_NAME(mknod, SIGHT_CREATE, ctx[2] & S_IFMT)
SEE_NAME(mkdir, SIGHT_CREATE, S_IFDIR)
SEE_NAME(symlink, SIGHT_CREATE, S_IFLNK)
SEE_NAME(unlink, SIGHT_REMOVE, 0)
SEE_NAME(rmdir, SIGHT_REMOVE, S_IFDIR)

// Links and renames stay within one mount.
static __always_inline int see_move(enum sight_kind kind, int result, const struct path *folder,
                                    struct dentry *old, struct dentry *new) {
    struct draft *draft = begin(kind, result);
    folder = (void *)address_of(folder);
    if (!draft || !add_path(draft, folder, (void *)address_of(old)) ||
        !add_path(draft, folder, (void *)address_of(new)))
        return 0;
    draft->sight.detail = mode_of(old);
    draft->sight.more = mode_of(new);
    return send(draft);
}

SEC("fexit/security_path_link")
int BPF_PROG(file_link, struct dentry *old, const struct path *to, struct dentry *new) {
    return see_move(SIGHT_LINK, returned(ctx), to, old, new);
}

SEC("fexit/security_path_rename")
int BPF_PROG(file_rename, const struct path *from, struct dentry *old, const struct path *to,
             struct dentry *new) {
    return see_move(SIGHT_RENAME, returned(ctx), to, old, new);
}

// A read-only mount refuses before any hook, so of such an open only the name as given is known.
static __always_inline int see_read_only(__u64 *ctx) {
    struct draft *draft = returned(ctx) == -EROFS ? begin(SIGHT_OPEN_BY_NAME, -EROFS) : NULL;
    if (!draft)
        return 0;
    struct task_struct *self = (void *)bpf_get_current_task();
    const struct path *start =
        (void *)BPF_CORE_READ(self, fs) + bpf_core_field_offset(struct fs_struct, pwd);
    int folder = ctx[0];
    if (folder != AT_FDCWD) {
        struct file *file = NULL;
        bpf_probe_read_kernel(&file, sizeof(file), BPF_CORE_READ(self, files, fdt, fd) + folder);
        start = path_of(file);
    }
    // Both the name and the flags are the first member of their struct.
    const char *name = NULL;
    bpf_probe_read_kernel(&name, sizeof(name), (void *)ctx[1]);
    bpf_probe_read_kernel(&draft->sight.more, sizeof(__u32), (void *)ctx[2]);
    if (!add_path(draft, start, NULL))
        return 0;
    __u64 at = draft->length;
    if (at > sizeof(draft->names) - PATH_SIZE) {
        count_dropped();
        return 0;
    }
    long size = bpf_probe_read_kernel_str(&draft->names[at], PATH_SIZE, name);
    draft->length += size > 0 ? size : 0;
    // The name has no hash, so each of these is sent, and the shim counts them.
    mix(draft, bpf_ktime_get_ns());
    return send(draft);
}

SEC("fexit/do_filp_open")
int file_filp_open(__u64 *ctx) {
    return see_read_only(ctx);
}

// Its name from Linux 7.0 on.
SEC("fexit/do_file_open")
int file_file_open(__u64 *ctx) {
    return see_read_only(ctx);
}

static __always_inline int send_address(struct draft *draft, struct sock *sock) {
    __u16 family = BPF_CORE_READ(sock, __sk_common.skc_family);
    if (family != AF_INET && family != AF_INET6)
        return 0;
    draft->sight.detail = BPF_CORE_READ(sock, sk_protocol);
    __u64 *words = (void *)draft->names;
    // What follows an IPv4 address is left over from something else.
    if ((words[0] & 0xffff) != AF_INET6)
        words[1] = words[2] = 0;
    for (int index = 0; index < 3; index++)
        mix(draft, words[index]);
    draft->length = 3 * sizeof(__u64);
    return send(draft);
}

static __always_inline int see_address(enum sight_kind kind, int result, struct sock *sock,
                                       const void *name) {
    struct draft *draft = begin(kind, result);
    if (!draft || bpf_probe_read_kernel(draft->names, 3 * sizeof(__u64), name))
        return 0;
    return send_address(draft, sock);
}

SEC("fexit/security_socket_connect")
int BPF_PROG(net_connect, struct socket *socket, void *name) {
    return see_address(SIGHT_CONNECT, returned(ctx), socket->sk, name);
}

SEC("fexit/security_socket_bind")
int BPF_PROG(net_bind, struct socket *socket, void *name) {
    return see_address(SIGHT_BIND, returned(ctx), socket->sk, name);
}

SEC("fexit/security_socket_sendmsg")
int BPF_PROG(net_send, struct socket *socket, struct msghdr *message) {
    void *name = message->msg_name;
    if (!name || (socket->sk->sk_protocol == IPPROTO_TCP && !(message->msg_flags & MSG_FASTOPEN)))
        return 0;
    return see_address(SIGHT_CONNECT, returned(ctx), socket->sk, name);
}

SEC("fexit/security_socket_listen")
int BPF_PROG(net_listen, struct socket *socket) {
    struct draft *draft = begin(SIGHT_LISTEN, returned(ctx));
    if (!draft)
        return 0;
    struct sock *sock = socket->sk;
    __u16 *head = (void *)draft->names;
    head[0] = sock->__sk_common.skc_family;
    head[1] = bpf_htons(sock->__sk_common.skc_num);
    *(__be32 *)&draft->names[4] = sock->__sk_common.skc_rcv_saddr;
    if (bpf_core_field_exists(sock->__sk_common.skc_v6_rcv_saddr))
        bpf_core_read(&draft->names[8], sizeof(struct in6_addr),
                      &sock->__sk_common.skc_v6_rcv_saddr);
    return send_address(draft, sock);
}

#define SEE_IPC(hook, flag)                                                                        \
    SEC("fexit/security_" #hook)                                                                   \
    int ipc_##hook(__u64 *ctx) {                                                                   \
        int result = returned(ctx);                                                                \
        struct draft *draft = result ? begin(SIGHT_IPC, result) : NULL;                            \
        if (!draft)                                                                                \
            return 0;                                                                              \
        draft->sight.detail = flag;                                                                \
        return send(draft);                                                                        \
    }

SEE_IPC(task_kill, IPC_SIGNAL)
SEE_IPC(unix_stream_connect, IPC_UNIX)
SEE_IPC(unix_may_send, IPC_UNIX)
SEE_IPC(ipc_permission, IPC_SYSV)
SEE_IPC(ptrace_access_check, IPC_PTRACE)

// The arguments of both: the domain, two flags, what was lacking, and then the object.

SEC("tp_btf/landlock_deny_access_fs")
int landlock_file(__u64 *ctx) {
    struct landlock_blockers *lacking = (void *)ctx[3];
    return see_file(SIGHT_LANDLOCK, -EACCES, (void *)address_of((void *)ctx[4]), NULL,
                    BPF_CORE_READ(lacking, access), 0);
}

SEC("tp_btf/landlock_deny_access_net")
int landlock_net(__u64 *ctx) {
    struct landlock_blockers *lacking = (void *)ctx[3];
    bool binds = BPF_CORE_READ(lacking, access) & (LANDLOCK_BIND_TCP | LANDLOCK_BIND_UDP);
    return see_address(binds ? SIGHT_BIND : SIGHT_CONNECT, -EACCES, (void *)ctx[4], (void *)ctx[6]);
}

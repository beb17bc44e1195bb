// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Devices by number, and exceptions to file rules.
//
// An exception is known by its mount. The shim binds each excepted path over itself, so the
// exception follows a renamed parent, and the kernel refuses to link or move a file out of it.
#include "files.h"

#define F_SETFL 4
// No fcntl() command has this number. With it, a task taints itself.
#define TAINT_COMMAND 0x7761736d
#define MAP_SHARED 0x1
#define RENAME_EXCHANGE 0x2
#define RENAME_WHITEOUT 0x4
#define MAX_MOUNTS 65536

HASH_MAP(file_policies, __u64, struct file_policy, MAX_TASKS);
HASH_MAP(mount_limits, struct mount_key, struct mount_limits, MAX_MOUNTS);
TAINTS;

static __always_inline struct mount_limits *limits_at(struct vfsmount *visible) {
    struct mount *mount = mount_of(visible);
    struct mount_key key = {bpf_get_current_cgroup_id(), BPF_CORE_READ(mount, mnt_id)};
    return bpf_map_lookup_elem(&mount_limits, &key);
}

static __always_inline int judge_at(struct vfsmount *mount, __u32 wanted) {
    struct mount_limits *limits = limits_at(mount);
    if (!limits)
        return 0;
    __u32 *tainted = own_entry(&taints);
    if ((wanted & limits->refused) ||
        (tainted && *tainted && (wanted & limits->refused_once_tainted)))
        return -EACCES;
    if (tainted && (wanted & limits->tainting))
        *tainted = 1;
    return 0;
}

static __always_inline int judge(const struct path *path, __u32 wanted) {
    return own_entry(&file_policies) ? judge_at(BPF_CORE_READ(path, mnt), wanted) : 0;
}

// For a file that is open already, of which a taint takes nothing.
static __always_inline int judge_open_file(struct file *file, __u32 wanted) {
    if (!own_entry(&file_policies))
        return 0;
    struct mount_limits *limits = limits_at(BPF_CORE_READ(file, f_path.mnt));
    return limits && (wanted & limits->refused) ? -EACCES : 0;
}

static __always_inline __u32 to_make(__u32 mode) {
    switch (mode & S_IFMT) {
    case S_IFDIR:
        return RIGHT_MAKE_DIR;
    case S_IFLNK:
        return RIGHT_MAKE_SYMLINK;
    case S_IFSOCK:
        return RIGHT_MAKE_SOCKET;
    case S_IFIFO:
        return RIGHT_MAKE_FIFO;
    case S_IFCHR:
        return RIGHT_MAKE_CHAR;
    case S_IFBLK:
        return RIGHT_MAKE_BLOCK;
    default:
        return RIGHT_MAKE_FILE;
    }
}

static __always_inline __u32 to_remove(__u32 mode) {
    return (mode & S_IFMT) == S_IFDIR ? RIGHT_REMOVE_DIR : RIGHT_REMOVE_FILE;
}

static __always_inline bool is_device(__u32 type) {
    return type == S_IFCHR || type == S_IFBLK;
}

LSM_PROG(file_open, on_open, struct file *file) {
    struct file_policy *policy = own_entry(&file_policies);
    if (!policy)
        return 0;
    __u32 type = file->f_inode->i_mode & S_IFMT;
    __u32 wanted = to_open(file);
    if (judge_at(BPF_CORE_READ(file, f_path.mnt), wanted))
        return -EACCES;
    if (!is_device(type))
        return 0;

    // Access mode 3 opens a device for its ioctls alone, which can do both.
    if (!wanted)
        wanted = RIGHT_READ | RIGHT_WRITE;
    __u32 number = file->f_inode->i_rdev;
    for (__u32 index = 0; index < MAX_DEV_RULES && index < policy->count; index++) {
        struct dev_rule *rule = &policy->rules[index];
        if (rule->type == type && (number & rule->mask) == rule->number && (rule->rights & wanted))
            return -EACCES;
    }
    return 0;
}

// A file that is open for writing where RIGHT_WRITE is refused was opened to append. These three
// hooks and seccomp keep it that way.

LSM_PROG(file_fcntl, on_fcntl, struct file *file, unsigned int command, unsigned long flags) {
    __u32 *tainted = command == TAINT_COMMAND ? own_entry(&taints) : NULL;
    if (tainted) {
        *tainted = 1;
        return -EXDEV;
    }
    if (command != F_SETFL || (flags & O_APPEND) || !(file->f_mode & FMODE_WRITE))
        return 0;
    return judge_open_file(file, RIGHT_WRITE);
}

LSM_PROG(mmap_file, on_mmap, struct file *file, unsigned long asked, unsigned long protection,
         unsigned long flags) {
    // The protection is no guide, since mprotect() can change it. There may be no file, of which
    // only a probing read is safe, and gives 0.
    if (!(flags & MAP_SHARED) || !(BPF_CORE_READ(file, f_mode) & FMODE_WRITE))
        return 0;
    return judge_open_file(file, RIGHT_WRITE);
}

LSM_PROG(file_ioctl, on_ioctl, struct file *file) {
    if (is_device(file->f_inode->i_mode & S_IFMT))
        return judge_open_file(file, RIGHT_IOCTL);
    // File systems have ioctls that swap or free a file's blocks.
    return file->f_mode & FMODE_WRITE ? judge_open_file(file, RIGHT_WRITE) : 0;
}

LSM_PROG(path_truncate, on_truncate, const struct path *path) {
    return judge(path, RIGHT_TRUNCATE);
}

// From Linux 6.2. Before, ftruncate() and O_TRUNC come to the hook above.
LSM_PROG(file_truncate, on_ftruncate, struct file *file) {
    return judge_open_file(file, RIGHT_TRUNCATE);
}

LSM_PROG(path_mknod, on_mknod, const struct path *folder, struct dentry *name,
         unsigned short mode) {
    return judge(folder, to_make(mode));
}

LSM_PROG(path_mkdir, on_mkdir, const struct path *folder) {
    return judge(folder, RIGHT_MAKE_DIR);
}

LSM_PROG(path_symlink, on_symlink, const struct path *folder) {
    return judge(folder, RIGHT_MAKE_SYMLINK);
}

LSM_PROG(path_unlink, on_unlink, const struct path *folder) {
    return judge(folder, RIGHT_REMOVE_FILE);
}

LSM_PROG(path_rmdir, on_rmdir, const struct path *folder) {
    return judge(folder, RIGHT_REMOVE_DIR);
}

// Links and renames stay within one mount, so one set of limits is both ends'.

LSM_PROG(path_link, on_link, struct dentry *old, const struct path *folder) {
    __u32 wanted = to_make(BPF_CORE_READ(old, d_inode, i_mode));
    if (BPF_CORE_READ(old, d_parent) != BPF_CORE_READ(folder, dentry))
        wanted |= RIGHT_REFER;
    return judge(folder, wanted);
}

LSM_PROG(path_rename, on_rename, const struct path *from, struct dentry *old, const struct path *to,
         struct dentry *new, unsigned int flags) {
    if (!own_entry(&file_policies))
        return 0;
    __u32 moved = BPF_CORE_READ(old, d_inode, i_mode);
    __u32 replaced = BPF_CORE_READ(new, d_inode, i_mode);
    __u32 wanted = to_remove(moved) | to_make(moved);
    if (replaced)
        wanted |= to_remove(replaced) | (flags & RENAME_EXCHANGE ? to_make(replaced) : 0);
    if (flags & RENAME_WHITEOUT)
        wanted |= RIGHT_MAKE_CHAR;
    if (BPF_CORE_READ(from, dentry) != BPF_CORE_READ(to, dentry))
        wanted |= RIGHT_REFER;
    return judge(from, wanted);
}

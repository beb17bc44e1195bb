// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Enforces device rules by device number, and the exceptions to file rules.
//
// An exception is identified by its mount id. The shim bind-mounts each excepted path over itself,
// so the exception follows a renamed parent, and the kernel refuses to hard-link or rename a file
// out of it.
#include "devices.h"
#include "files.h"

#define F_SETFL 4
// No real fcntl() command has this number. A task uses it to taint itself.
#define TAINT_COMMAND 0x7761736d
#define MAP_SHARED 0x1
#define RENAME_EXCHANGE 0x2
#define RENAME_WHITEOUT 0x4
#define MAX_MOUNTS 65536

// A task's mount limits apply only if it has an entry in `file_policies`.
HASH_MAP(mount_limits, struct mount_key, struct mount_limits, MAX_MOUNTS);
DECLARE_TAINTS_MAP;

static __always_inline struct mount_limits *limits_of_mount(struct vfsmount *vfsmount) {
    struct mount *mount = mount_of(vfsmount);
    struct mount_key key = {bpf_get_current_cgroup_id(), BPF_CORE_READ(mount, mnt_id)};
    return bpf_map_lookup_elem(&mount_limits, &key);
}

static __always_inline int check_mount(struct vfsmount *mount, __u32 rights) {
    struct mount_limits *limits = limits_of_mount(mount);
    if (!limits)
        return 0;
    __u32 *tainted = lookup_current(&taints);
    if ((rights & limits->denied) ||
        (tainted && *tainted && (rights & limits->denied_once_tainted)))
        return -EACCES;
    if (tainted && (rights & limits->tainting))
        *tainted = 1;
    return 0;
}

static __always_inline int check_path(const struct path *path, __u32 rights) {
    return lookup_current(&file_policies) ? check_mount(BPF_CORE_READ(path, mnt), rights) : 0;
}

// Checks an operation on a file that is already open. A taint takes no rights from such a file.
static __always_inline int check_open_file(struct file *file, __u32 rights) {
    if (!lookup_current(&file_policies))
        return 0;
    struct mount_limits *limits = limits_of_mount(BPF_CORE_READ(file, f_path.mnt));
    return limits && (rights & limits->denied) ? -EACCES : 0;
}

static __always_inline __u32 rights_to_create(__u32 mode) {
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

static __always_inline __u32 rights_to_remove(__u32 mode) {
    return (mode & S_IFMT) == S_IFDIR ? RIGHT_REMOVE_DIR : RIGHT_REMOVE_FILE;
}

static __always_inline bool is_device(__u32 type) {
    return type == S_IFCHR || type == S_IFBLK;
}

LSM_PROG(file_open, on_open, struct file *file) {
    struct file_policy *policy = lookup_current(&file_policies);
    if (!policy)
        return 0;
    __u32 type = file->f_inode->i_mode & S_IFMT;
    __u32 rights = rights_to_open(file);
    if (check_mount(BPF_CORE_READ(file, f_path.mnt), rights))
        return -EACCES;
    if (!is_device(type))
        return 0;

    // Access mode 3 opens a device only for ioctls, which can both read and write.
    if (!rights)
        rights = RIGHT_READ | RIGHT_WRITE;
    return denies_device(policy, type, file->f_inode->i_rdev, rights) ? -EACCES : 0;
}

// Where RIGHT_WRITE is denied, a file that is open for writing must have been opened to append. The
// next three hooks, together with seccomp, keep it append-only.

LSM_PROG(file_fcntl, on_fcntl, struct file *file, unsigned int command, unsigned long flags) {
    __u32 *tainted = command == TAINT_COMMAND ? lookup_current(&taints) : NULL;
    if (tainted) {
        *tainted = 1;
        return -EXDEV;
    }
    if (command != F_SETFL || (flags & O_APPEND) || !(file->f_mode & FMODE_WRITE))
        return 0;
    return check_open_file(file, RIGHT_WRITE);
}

LSM_PROG(mmap_file, on_mmap, struct file *file, unsigned long requested_protection,
         unsigned long protection, unsigned long flags) {
    // The protection is ignored, because mprotect() can change it later. `file` is null for an
    // anonymous mapping, so it is read with a probe, which then returns 0.
    if (!(flags & MAP_SHARED) || !(BPF_CORE_READ(file, f_mode) & FMODE_WRITE))
        return 0;
    return check_open_file(file, RIGHT_WRITE);
}

LSM_PROG(file_ioctl, on_ioctl, struct file *file) {
    if (is_device(file->f_inode->i_mode & S_IFMT))
        return check_open_file(file, RIGHT_IOCTL);
    // Some file systems have ioctls that swap or free a file's blocks.
    return file->f_mode & FMODE_WRITE ? check_open_file(file, RIGHT_WRITE) : 0;
}

LSM_PROG(path_truncate, on_truncate, const struct path *path) {
    return check_path(path, RIGHT_TRUNCATE);
}

// This hook exists from Linux 6.2. On older kernels, ftruncate() and O_TRUNC call the hook above.
LSM_PROG(file_truncate, on_ftruncate, struct file *file) {
    return check_open_file(file, RIGHT_TRUNCATE);
}

LSM_PROG(path_mknod, on_mknod, const struct path *directory, struct dentry *name,
         unsigned short mode) {
    return check_path(directory, rights_to_create(mode));
}

LSM_PROG(path_mkdir, on_mkdir, const struct path *directory) {
    return check_path(directory, RIGHT_MAKE_DIR);
}

LSM_PROG(path_symlink, on_symlink, const struct path *directory) {
    return check_path(directory, RIGHT_MAKE_SYMLINK);
}

LSM_PROG(path_unlink, on_unlink, const struct path *directory) {
    return check_path(directory, RIGHT_REMOVE_FILE);
}

LSM_PROG(path_rmdir, on_rmdir, const struct path *directory) {
    return check_path(directory, RIGHT_REMOVE_DIR);
}

// A hard link or a rename cannot cross mounts, so the same limits apply to both of its paths.

LSM_PROG(path_link, on_link, struct dentry *old, const struct path *directory) {
    __u32 rights = rights_to_create(BPF_CORE_READ(old, d_inode, i_mode));
    if (BPF_CORE_READ(old, d_parent) != BPF_CORE_READ(directory, dentry))
        rights |= RIGHT_REFER;
    return check_path(directory, rights);
}

LSM_PROG(path_rename, on_rename, const struct path *from, struct dentry *old, const struct path *to,
         struct dentry *new, unsigned int flags) {
    if (!lookup_current(&file_policies))
        return 0;
    __u32 moved = BPF_CORE_READ(old, d_inode, i_mode);
    __u32 replaced = BPF_CORE_READ(new, d_inode, i_mode);
    __u32 rights = rights_to_remove(moved) | rights_to_create(moved);
    if (replaced)
        rights |=
            rights_to_remove(replaced) | (flags & RENAME_EXCHANGE ? rights_to_create(replaced) : 0);
    if (flags & RENAME_WHITEOUT)
        rights |= RIGHT_MAKE_CHAR;
    if (BPF_CORE_READ(from, dentry) != BPF_CORE_READ(to, dentry))
        rights |= RIGHT_REFER;
    return check_path(from, rights);
}

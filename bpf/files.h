// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Helpers that are shared by the programs that check file operations and those that report them.
#pragma once

#include "maps.h"

#define FMODE_READ 0x1
#define FMODE_WRITE 0x2
#define __FMODE_EXEC 0x20
#define O_APPEND 02000

// Returns the `struct mount` that contains `vfsmount`. The argument must come from a probe read:
// the verifier treats that as a plain number, and so allows arithmetic on it.
static __always_inline struct mount *mount_of(struct vfsmount *vfsmount) {
    return (void *)vfsmount - bpf_core_field_offset(struct mount, mnt);
}

// The rights that are needed to open `file`.
static __always_inline __u32 rights_to_open(struct file *file) {
    __u32 rights = 0;
    if (file->f_mode & FMODE_READ)
        rights |= (file->f_inode->i_mode & S_IFMT) == S_IFDIR ? RIGHT_LIST : RIGHT_READ;
    if (file->f_mode & FMODE_WRITE)
        rights |= file->f_flags & O_APPEND ? RIGHT_APPEND : RIGHT_WRITE;
    if (file->f_flags & __FMODE_EXEC)
        rights |= RIGHT_EXECUTE;
    return rights;
}

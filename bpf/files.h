// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What the programs that judge files and those that watch them share.
#pragma once

#include "maps.h"

#define FMODE_READ 0x1
#define FMODE_WRITE 0x2
#define OPENED_TO_EXECUTE 0x20
#define O_APPEND 02000

// `visible` must be a probe's result: a plain number, on which the verifier allows arithmetic.
static __always_inline struct mount *mount_of(struct vfsmount *visible) {
    return (void *)visible - bpf_core_field_offset(struct mount, mnt);
}

// The rights that opening `file` takes.
static __always_inline __u32 to_open(struct file *file) {
    __u32 wanted = 0;
    if (file->f_mode & FMODE_READ)
        wanted |= (file->f_inode->i_mode & S_IFMT) == S_IFDIR ? RIGHT_LIST : RIGHT_READ;
    if (file->f_mode & FMODE_WRITE)
        wanted |= file->f_flags & O_APPEND ? RIGHT_APPEND : RIGHT_WRITE;
    if (file->f_flags & OPENED_TO_EXECUTE)
        wanted |= RIGHT_EXECUTE;
    return wanted;
}

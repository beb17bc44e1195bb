// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Denies every registered task the operations with which it could undo its confinement, whatever
// capabilities it has: bpf(), loading kernel code, and changing mounts.
#include "maps.h"

// No real bpf() command has this number, so the kernel returns EINVAL for it. User space knows that
// these programs are active when it gets EXDEV instead.
#define CANARY_COMMAND 0x7761736d

DECLARE_TASKS_MAP;

static __always_inline int deny_if_registered(void) {
    return lookup_current(&tasks) ? -EPERM : 0;
}

LSM_PROG(bpf, on_bpf, int command) {
    return command == CANARY_COMMAND ? -EXDEV : deny_if_registered();
}

#define DENY_HOOK(hook)                                                                            \
    LSM_PROG(hook, on_##hook) {                                                                    \
        return deny_if_registered();                                                               \
    }

// These hooks cover kernel modules and kexec images that are loaded from a file, from memory or on
// demand.
DENY_HOOK(kernel_read_file)
DENY_HOOK(kernel_load_data)
DENY_HOOK(kernel_module_request)

DENY_HOOK(sb_mount)
DENY_HOOK(sb_remount)
DENY_HOOK(sb_umount)
DENY_HOOK(sb_pivotroot)
DENY_HOOK(move_mount)

// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What no registered task may do, whatever its capabilities: each of these could undo the rest.
#include "maps.h"

// No bpf() command has this number. The kernel answers EINVAL, unless these programs are live.
#define CANARY_COMMAND 0x7761736d

HASH_MAP(tasks, __u64, __u8, MAX_TASKS);

static __always_inline int refuse(void) {
    return own_entry(&tasks) ? -EPERM : 0;
}

LSM_PROG(bpf, on_bpf, int command) {
    return command == CANARY_COMMAND ? -EXDEV : refuse();
}

#define REFUSE(hook)                                                                               \
    LSM_PROG(hook, on_##hook) {                                                                    \
        return refuse();                                                                           \
    }

// Modules and kexec images, from a file, from memory and on demand.
REFUSE(kernel_read_file)
REFUSE(kernel_load_data)
REFUSE(kernel_module_request)

REFUSE(sb_mount)
REFUSE(sb_remount)
REFUSE(sb_umount)
REFUSE(sb_pivotroot)
REFUSE(move_mount)

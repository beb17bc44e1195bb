// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The part of watch.bpf.c that reports file calls which a mount has made fail.
//
// A read-only mount, and the cover over a path with a `*` exception, refuse a call before any LSM
// hook runs. No resolved path exists at that point, so these programs send the call's own
// arguments. The shim resolves them, and decides whether the policy caused the failure.
#pragma once

#define AF_UNIX 1
#define AT_FDCWD -100
#define BPF_MAP_TYPE_PERCPU_ARRAY 6
#define BPF_RB_AVAIL_DATA 0
#define BPF_RB_RING_SIZE 1
#define ENOENT 2

// No file call has more arguments.
#define CALL_ARGUMENTS 5

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct pt_regs___x86 {
    unsigned long di, si, dx, r10, r8, orig_ax;
};

struct pt_regs___arm64 {
    __u64 regs[31];
    __u64 orig_x0;
    __s32 syscallno;
};

#pragma clang attribute pop

// The tasks whose failed calls are reported.
HASH_MAP(call_filters, __u64, struct call_filter, MAX_TASKS);

// How many system calls each CPU has made while the tracepoint was attached.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} call_counts SEC(".maps");

// Copies the arguments of the current system call, and returns its number.
static __always_inline __u64 read_call(__u64 *arguments) {
    __u64 registers = opaque_address((void *)bpf_task_pt_regs(bpf_get_current_task_btf()));
    struct pt_regs___x86 *x86 = (void *)registers;
    struct pt_regs___arm64 *arm64 = (void *)registers;
    if (bpf_core_field_exists(x86->orig_ax)) {
        arguments[0] = BPF_CORE_READ(x86, di);
        arguments[1] = BPF_CORE_READ(x86, si);
        arguments[2] = BPF_CORE_READ(x86, dx);
        arguments[3] = BPF_CORE_READ(x86, r10);
        arguments[4] = BPF_CORE_READ(x86, r8);
        return BPF_CORE_READ(x86, orig_ax);
    }
    bpf_core_read(arguments, CALL_ARGUMENTS * sizeof(__u64), &arm64->regs);
    // The call's result has replaced its first argument.
    arguments[0] = BPF_CORE_READ(arm64, orig_x0);
    return BPF_CORE_READ(arm64, syscallno);
}

// Returns the argument at `position`, which counts from 1, or `fallback` for position 0.
static __always_inline __u64 argument_at(struct draft *draft, __u8 position, __u64 fallback) {
    return position ? ((__u64 *)draft->names)[(position - 1) & 7] : fallback;
}

struct name_hash {
    struct draft *draft;
    __u64 start;
};

// The bpf_loop() callback that adds one byte of a name to the event's hash.
static long hash_byte(__u64 index, struct name_hash *name) {
    __u64 offset = name->start + (__u32)index;
    barrier_var(offset);
    if (offset >= NAMES_SIZE)
        return 1;
    hash_value(&name->draft->event, name->draft->names[offset]);
    return 0;
}

// Appends one path of the call: the directory at which it starts, and the name as the task wrote
// it.
static __always_inline bool add_call_path(struct draft *draft, struct path_arguments *arguments,
                                          __u8 kind) {
    struct task_struct *self = (void *)bpf_get_current_task();
    const struct path *start =
        (void *)BPF_CORE_READ(self, fs) + bpf_core_field_offset(struct fs_struct, pwd);
    int descriptor = argument_at(draft, arguments->directory, AT_FDCWD);
    if (descriptor >= 0) {
        if (descriptor >= BPF_CORE_READ(self, files, fdt, max_fds))
            return false;
        struct file *file = NULL;
        bpf_probe_read_kernel(&file, sizeof(file),
                              BPF_CORE_READ(self, files, fdt, fd) + descriptor);
        start = path_of(file);
    }
    const char *name = (void *)argument_at(draft, arguments->name, 0);
    if (kind == CALL_SOCKET_ADDRESS) {
        __u16 family = 0;
        bpf_probe_read_user(&family, sizeof(family), name);
        if (family != AF_UNIX)
            return false;
        name += sizeof(family);
    }
    if (!add_path(draft, start, NULL))
        return false;
    __u64 offset = draft->length;
    barrier_var(offset);
    if (offset > sizeof(draft->names) - PATH_SIZE) {
        count_dropped();
        return false;
    }
    // A null name is stored as an empty one.
    draft->names[offset] = 0;
    long size = bpf_probe_read_user_str(&draft->names[offset], PATH_SIZE, name);
    size = size > 0 ? size : 1;
    draft->length += size;
    struct name_hash hash = {draft, offset};
    bpf_loop(size, hash_byte, &hash, 0);
    return true;
}

// Most calls that fail with ENOENT or EACCES have not met a cover. They get only half of the ring
// buffer, so that they cannot crowd denials out.
static __always_inline bool may_have_met_cover(struct call_filter *filter) {
    void *ring = filter->has_covers ? lookup_current(&rings) : NULL;
    return ring && bpf_ringbuf_query(ring, BPF_RB_AVAIL_DATA) <
                       bpf_ringbuf_query(ring, BPF_RB_RING_SIZE) / 2;
}

static __always_inline int report_failed_call(int result, bool reports_opens) {
    bool needs_cover = result == -ENOENT || result == -EACCES;
    if (!needs_cover && result != -EROFS && result != -EXDEV)
        return 0;
    struct call_filter *filter = lookup_current(&call_filters);
    if (!filter || (needs_cover && !may_have_met_cover(filter)))
        return 0;
    struct draft *draft = begin_event(EVENT_FAILED_CALL, result);
    if (!draft)
        return 0;
    __u64 *arguments = (void *)draft->names;
    __u64 number = read_call(arguments);
    barrier_var(number);
    if (number >= MAX_CALLS)
        return 0;
    struct call_layout layout = filter->calls[number];
    bool is_open = layout.kind == CALL_OPEN || layout.kind == CALL_OPEN_HOW;
    if (layout.kind == CALL_IGNORED || (is_open && !reports_opens))
        return 0;
    if (layout.kind == CALL_OPEN_HOW)
        bpf_probe_read_user(&arguments[2], sizeof(__u64), (void *)arguments[2]);
    draft->event.detail = number;
    draft->length = CALL_ARGUMENTS * sizeof(__u64);
    // Pointers differ between repeats of one call, so only the small arguments are hashed.
    for (int index = 0; index < CALL_ARGUMENTS; index++)
        hash_value(&draft->event, arguments[index] >> 24 ? 0 : arguments[index]);

    struct task_struct *self = (void *)bpf_get_current_task();
    const struct path *root =
        (void *)BPF_CORE_READ(self, fs) + bpf_core_field_offset(struct fs_struct, root);
    if (!add_path(draft, root, NULL) || !add_call_path(draft, &layout.paths[0], layout.kind))
        return 0;
    if (layout.paths[1].name && !add_call_path(draft, &layout.paths[1], layout.kind))
        return 0;
    return send_event(draft);
}

SEC("fexit/do_filp_open")
int file_filp_open(__u64 *ctx) {
    return report_failed_call(return_value(ctx), true);
}

// Linux 7.0 renamed do_filp_open to do_file_open.
SEC("fexit/do_file_open")
int file_file_open(__u64 *ctx) {
    return report_failed_call(return_value(ctx), true);
}

SEC("fexit/filename_lookup")
int file_lookup(__u64 *ctx) {
    return report_failed_call(return_value(ctx), true);
}

// An open may succeed although this function has failed, for example on a device.
SEC("fexit/mnt_want_write")
int file_want_write(__u64 *ctx) {
    return report_failed_call(return_value(ctx), false);
}

SEC("fexit/mnt_want_write_file")
int file_want_write_file(__u64 *ctx) {
    return report_failed_call(return_value(ctx), false);
}

// This replaces the programs above on a kernel that refuses them. It slows every system call of the
// node, so the shim detaches it while `call_counts` grows fast.
SEC("tp_btf/sys_exit")
int exit_call(__u64 *ctx) {
    __u32 zero = 0;
    __u64 *count = bpf_map_lookup_elem(&call_counts, &zero);
    if (count)
        ++*count;
    return report_failed_call(ctx[1], true);
}

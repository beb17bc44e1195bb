// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The arguments of the cgroup programs, as far as they are used. Their layout is part of the
// kernel's stable interface in linux/bpf.h, so they need no CO-RE.
#pragma once

#include "kernel.h"

#define BPF_TCP_LISTEN 10
#define BPF_DEVCG_DEV_BLOCK 0x1
#define BPF_DEVCG_ACC_READ 0x2
#define BPF_DEVCG_ACC_WRITE 0x4

struct bpf_sock_addr {
    __u32 user_family;
    __be32 user_ip4;
    __be32 user_ip6[4];
    // In network byte order.
    __u32 user_port;
    __u32 family;
    __u32 type;
    __u32 protocol;
};

struct bpf_sock {
    __u32 bound_dev_if;
    __u32 family;
    __u32 type;
    __u32 protocol;
    __u32 mark;
    __u32 priority;
    __be32 src_ip4;
    __be32 src_ip6[4];
    // In host byte order.
    __u32 src_port;
    __be16 dst_port;
    __be32 dst_ip4;
    __be32 dst_ip6[4];
    __u32 state;
};

struct __sk_buff {
    __u8 unused[168];
    struct bpf_sock *sk;
};

struct bpf_cgroup_dev_ctx {
    // The BPF_DEVCG_ACC_* bits, shifted left by 16, and the type of the device.
    __u32 access_type;
    __u32 major;
    __u32 minor;
};

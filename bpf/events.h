// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Sends events to the shim, for the reporting programs and for the cgroup programs.
#pragma once

#include "maps.h"

// Declares a map from cgroup ids to ring buffers. Each task has its own ring buffer, so that a
// flood from one task loses no events of another.
#define DECLARE_RINGS_MAP(name)                                                                    \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);                                                   \
        __uint(max_entries, MAX_TASKS);                                                            \
        __type(key, __u64);                                                                        \
        __array(                                                                                   \
            values, struct {                                                                       \
                __uint(type, BPF_MAP_TYPE_RINGBUF);                                                \
                __uint(max_entries, 1 << 16);                                                      \
            });                                                                                    \
    } name SEC(".maps")

// How often each event has been repeated since it was sent. The shim removes a count when it reads
// it, and the next occurrence is then sent again.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __uint(max_entries, 1 << 15);
    __type(key, struct repeat_key);
    __type(value, __u64);
} repeats SEC(".maps");

static __always_inline void hash_value(struct event *event, __u64 value) {
    __u64 key = (event->key ^ value) * 0x9e3779b97f4a7c15ULL;
    event->key = key ^ (key >> 29);
}

// Sends the event with the `length` bytes that follow it, which must be part of its hash already.
// If an identical event was sent recently, this one is only counted. Returns false if it is lost.
static __always_inline bool send_or_count(void *rings, __u64 cgroup, struct event *event,
                                          __u64 length) {
    hash_value(event, (__u64)event->kind << 32 | event->error);
    hash_value(event, (__u64)event->detail << 32 | event->extra);
    struct repeat_key key = {cgroup, event->key};
    __u64 zero = 0, *count = bpf_map_lookup_elem(&repeats, &key);
    if (count) {
        __sync_fetch_and_add(count, 1);
        return true;
    }
    void *ring = bpf_map_lookup_elem(rings, &cgroup);
    if (!ring || bpf_ringbuf_output(ring, event, sizeof(*event) + length, 0))
        return false;
    bpf_map_update_elem(&repeats, &key, &zero, 0);
    return true;
}

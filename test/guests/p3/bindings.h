// The bindings that wit-bindgen generates for WASI 0.3, and blocking helpers on top of them.
#pragma once

#include "p3.h"

#include <string.h>

static inline p3_string_t string_of(const char *text) {
    return (p3_string_t){(uint8_t *)text, strlen(text)};
}

// Blocks until `waitable` has an event, and returns the event's code.
static inline uint32_t wait_for_event(uint32_t waitable) {
    p3_waitable_set_t set = p3_waitable_set_new();
    p3_event_t event;
    p3_waitable_join(waitable, set);
    p3_waitable_set_wait(set, &event);
    p3_waitable_join(waitable, 0);
    p3_waitable_set_drop(set);
    return event.code;
}

// Blocks until the read or write on `handle` that began with `status` has ended.
static inline p3_waitable_status_t finish_copy(uint32_t handle, p3_waitable_status_t status) {
    return status == P3_WAITABLE_STATUS_BLOCKED ? wait_for_event(handle) : status;
}

// Blocks until the asynchronous call that began with `status` has returned.
static inline void finish_call(p3_subtask_status_t status) {
    p3_subtask_t subtask = P3_SUBTASK_HANDLE(status);
    if (!subtask)
        return;
    while (wait_for_event(subtask) != P3_SUBTASK_RETURNED)
        continue;
    p3_subtask_drop(subtask);
}

// One end of a `stream<u8>`. Every interface's byte streams have the same type.
typedef struct {
    uint32_t handle;
    // The other end was dropped. A further read or write would trap.
    bool is_closed;
} byte_stream_t;

// Reads at least one byte, unless the stream has ended, and returns the count.
static inline size_t read_some(byte_stream_t *stream, void *buffer, size_t length) {
    size_t count = 0;
    while (length && !count && !stream->is_closed) {
        p3_waitable_status_t status =
            finish_copy(stream->handle, http_stream_u8_read(stream->handle, buffer, length));
        count = P3_WAITABLE_COUNT(status);
        stream->is_closed = P3_WAITABLE_STATE(status) == P3_WAITABLE_DROPPED;
    }
    return count;
}

// Writes until all is written or the reader has gone, and returns the count.
static inline size_t write_all(byte_stream_t *stream, const void *bytes, size_t length) {
    size_t count = 0;
    while (count < length && !stream->is_closed) {
        p3_waitable_status_t status = finish_copy(
            stream->handle,
            http_stream_u8_write(stream->handle, (const uint8_t *)bytes + count, length - count));
        count += P3_WAITABLE_COUNT(status);
        stream->is_closed = P3_WAITABLE_STATE(status) == P3_WAITABLE_DROPPED;
    }
    return count;
}

// The probe's operations on configuration values, stores and the log. They use the second draft of
// wasi:keyvalue unless their name says otherwise. A guest's error is output as `error: …`.
#include "probe.h"

#include "bindings.h"

#define TEXT(string) (&(text_t){(uint8_t *)(string), strlen(string)})
#define BYTES(string) (&(bytes_t){(uint8_t *)(string), strlen(string)})
#define APPEND(...) snprintf(output + strlen(output), sizeof(output) - strlen(output), __VA_ARGS__)
#define SPAN(list) (int)(list).len, (list).ptr

#ifdef SERVER
#define WORLD(type) server_##type
#else
#define WORLD(type) client_##type
#endif
typedef WORLD(list_string_t) texts_t;

static store_borrow_bucket_t bucket;
static store_error_t error;
static atomics_own_cas_t cas;

// Outputs `error` unless the call has succeeded.
static bool succeeds(bool result) {
    const char *names[] = {"no-such-store", "access-denied"};
    if (!result && error.tag == STORE_ERROR_OTHER)
        APPEND("error: %.*s", SPAN(error.val.other));
    else if (!result)
        APPEND("error: %s", names[error.tag]);
    return result;
}

static void append_value(WORLD(option_list_u8_t) value) {
    value.is_some ? APPEND("[%.*s]", SPAN(value.val)) : APPEND("none");
}

// open_store LABEL: chooses the store for the following operations.
OPERATION(open_store) {
    store_own_bucket_t owned;
    if (succeeds(store_open(TEXT(first), &owned, &error)))
        bucket = store_borrow_bucket(owned);
    return 0;
}

// in LABEL OPERATION KEY: does both in one request to a server.
OPERATION(in) {
    char line[256];
    snprintf(line, sizeof(line), "%s %s", second, third);
    do_open_store(first, "", "");
    return output[0] || !strncmp(run_operation(line), "ok", 2) ? 0 : -1;
}

OPERATION(load) {
    WORLD(option_list_u8_t) value;
    if (succeeds(store_method_bucket_get(bucket, TEXT(first), &value, &error)))
        append_value(value);
    return 0;
}

OPERATION(store) {
    return succeeds(store_method_bucket_set(bucket, TEXT(first), BYTES(second), &error));
}

// store_zeros KEY SIZE
OPERATION(store_zeros) {
    bytes_t zeros = {calloc(atoi(second), 1), atoi(second)};
    succeeds(store_method_bucket_set(bucket, TEXT(first), &zeros, &error));
    free(zeros.ptr);
    return 0;
}

OPERATION(forget) {
    return succeeds(store_method_bucket_delete(bucket, TEXT(first), &error));
}

OPERATION(has) {
    bool exists;
    if (succeeds(store_method_bucket_exists(bucket, TEXT(first), &exists, &error)))
        APPEND("%d", exists);
    return 0;
}

// Follows the cursors to the end, and outputs the number of keys.
OPERATION(count_keys) {
    store_page_t page = {0};
    size_t count = 0;
    do {
        text_t cursor = page.cursor.val;
        if (!succeeds(store_method_bucket_list_keys(bucket, page.cursor.is_some ? &cursor : NULL,
                                                    &page, &error)))
            return 0;
        count += page.keys.len;
    } while (page.cursor.is_some);
    return OUTPUT("%zu", count);
}

// add KEY [NUMBER]
OPERATION(add) {
    int64_t sum;
    if (succeeds(atomics_increment(bucket, TEXT(first), *second ? atoll(second) : 1, &sum, &error)))
        APPEND("%lld", sum);
    return 0;
}

// watch KEY: starts a compare-and-swap, and outputs the value that it expects.
OPERATION(watch) {
    WORLD(option_list_u8_t) value;
    if (succeeds(atomics_static_cas_new(bucket, TEXT(first), &cas, &error)) &&
        succeeds(atomics_method_cas_current(atomics_borrow_cas(cas), &value, &error)))
        append_value(value);
    return 0;
}

// swap VALUE: after a conflict, the next `swap` uses the handle that came with the error.
OPERATION(swap) {
    atomics_swap_error_t failure;
    if (atomics_swap(cas, BYTES(first), &failure))
        return 0;
    if (failure.tag == ATOMICS_SWAP_ERROR_CAS_FAILED) {
        cas = failure.val.cas_failed;
        return OUTPUT("conflict");
    }
    error = failure.val.store_error;
    return succeeds(false);
}

// load_both KEY KEY
OPERATION(load_both) {
    text_t keys[] = {*TEXT(first), *TEXT(second)};
    batch_list_found_t found;
    if (!succeeds(batch_get_many(bucket, &(texts_t){keys, 2}, &found, &error)))
        return 0;
    for (size_t index = 0; index < found.len; index++) {
        APPEND("%s%.*s=", index ? " " : "", SPAN(found.ptr[index].f0));
        append_value(found.ptr[index].f1);
    }
    return 0;
}

// store_both KEY KEY VALUE
OPERATION(store_both) {
    batch_entry_t entries[] = {{*TEXT(first), *BYTES(third)}, {*TEXT(second), *BYTES(third)}};
    return succeeds(batch_set_many(bucket, &(batch_list_entry_t){entries, 2}, &error));
}

// forget_both KEY KEY
OPERATION(forget_both) {
    text_t keys[] = {*TEXT(first), *TEXT(second)};
    return succeeds(batch_delete_many(bucket, &(texts_t){keys, 2}, &error));
}

// first_draft KEY OTHER: adds 2 to KEY in the store "", reads both keys, and lists all keys.
OPERATION(first_draft) {
    text_t keys[] = {*TEXT(first), *TEXT(second)};
    old_store_own_bucket_t owned;
    old_store_error_t failure;
    old_store_page_t page;
    old_batch_list_option_entry_t found;
    uint64_t sum;
    errno = EIO;
    if (!old_store_open(TEXT(""), &owned, &failure))
        return -1;
    old_store_borrow_bucket_t store = old_store_borrow_bucket(owned);
    if (!old_atomics_increment(store, keys, 2, &sum, &failure) ||
        !old_batch_get_many(store, &(texts_t){keys, 2}, &found, &failure) ||
        !old_store_method_bucket_list_keys(store, NULL, &page, &failure))
        return -1;
    return OUTPUT("sum=%llu value=%.*s other=%d keys=%zu", sum, SPAN(found.ptr[0].val.f1),
                  found.ptr[1].is_some, page.keys.len);
}

// spin1_load HANDLE KEY: reads through a handle that the guest has made up. An error is a number.
OPERATION(spin1_load) {
    bytes_t value;
    spin_store_error_t failure;
    return spin_store_get(atoi(first), TEXT(second), &value, &failure)
               ? OUTPUT("[%.*s]", SPAN(value))
               : OUTPUT("error: %d", failure.tag);
}

// spin1_cycle LABEL KEY: stores the key and deletes it again.
OPERATION(spin1_cycle) {
    uint32_t store;
    bool before, after;
    texts_t keys;
    spin_store_error_t failure;
    if (!spin_store_open(TEXT(first), &store, &failure) ||
        !spin_store_set(store, TEXT(second), BYTES("value"), &failure) ||
        !spin_store_exists(store, TEXT(second), &before, &failure) ||
        !spin_store_get_keys(store, &keys, &failure) ||
        !spin_store_delete(store, TEXT(second), &failure) ||
        !spin_store_exists(store, TEXT(second), &after, &failure))
        return OUTPUT("error: %d", failure.tag);
    spin_store_close(store);
    return OUTPUT("before=%d keys=%zu after=%d", before, keys.len, after);
}

OPERATION(config) {
    WORLD(option_string_t) value;
    config_error_t failure;
    if (!config_get(TEXT(first), &value, &failure))
        return OUTPUT("error");
    return value.is_some ? OUTPUT("[%.*s]", SPAN(value.val)) : OUTPUT("none");
}

OPERATION(all_config) {
    WORLD(list_tuple2_string_string_t) all;
    config_error_t failure;
    if (!config_get_all(&all, &failure))
        return OUTPUT("error");
    for (size_t index = 0; index < all.len; index++)
        APPEND("%.*s=%.*s;", SPAN(all.ptr[index].f0), SPAN(all.ptr[index].f1));
    return 0;
}

OPERATION(spin1_variable) {
    text_t value;
    spin_config_error_t failure;
    return spin_config_get_config(TEXT(first), &value, &failure) ? OUTPUT("[%.*s]", SPAN(value))
                                                                 : OUTPUT("error: %d", failure.tag);
}

// log CONTEXT MESSAGE
OPERATION(log) {
    logging_log(LOGGING_LEVEL_WARN, TEXT(first), TEXT(second));
    return 0;
}

// Calls two interfaces that the host lacks, and outputs their errors.
OPERATION(call_missing) {
    int64_t number;
    spin_redis_error_t code;
    queue_own_connection_t connection;
    queue_error_t failure;
    if (spin_redis_incr(TEXT(""), TEXT(""), &number, &code) ||
        queue_static_connection_open(&connection, &failure) || failure.tag != QUEUE_ERROR_OTHER)
        abort();
    return OUTPUT("%d %.*s", code, SPAN(failure.val.other));
}

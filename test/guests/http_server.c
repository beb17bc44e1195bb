// The probe as an HTTP component: the path `/read+/a` is the operation `read /a`.
#include "probe.h"

#include <unistd.h>

#include "http_body.h"

static wasi_http_types_borrow_incoming_request_t incoming;
// The response outparam of the current request, or NULL once the response has been set.
static wasi_http_types_own_response_outparam_t *outparam;

// Sets the response, with `length` as its content-length unless that is "-". The body is opened
// only if `body` is not NULL.
static void respond(const char *length, wasi_http_types_own_outgoing_body_t *body) {
    wasi_http_types_own_fields_t headers = wasi_http_types_constructor_fields();
    if (strcmp(length, "-")) {
        text_t name = {(uint8_t *)"content-length", strlen("content-length")};
        wasi_http_types_field_value_t value = {(uint8_t *)length, strlen(length)};
        wasi_http_types_header_error_t error;
        wasi_http_types_method_fields_append(wasi_http_types_borrow_fields(headers), &name, &value,
                                             &error);
    }
    wasi_http_types_result_own_outgoing_response_error_code_t response = {
        .val.ok = wasi_http_types_constructor_outgoing_response(headers)};
    if (body)
        wasi_http_types_method_outgoing_response_body(
            wasi_http_types_borrow_outgoing_response(response.val.ok), body);
    wasi_http_types_static_response_outparam_set(*outparam, &response);
    outparam = NULL;
}

// stream LENGTH SIGNAL ENDING: the last two arguments go to write_and_end().
OPERATION(stream) {
    wasi_http_types_own_outgoing_body_t body;
    respond(first, &body);
    return write_and_end(body, second, third);
}

// announce LENGTH: responds with that content-length and no body.
OPERATION(announce) {
    respond(first, NULL);
    return 0;
}

// Outputs how many `count` requests this instance has served.
OPERATION(count) {
    static int requests;
    return OUTPUT("%d", ++requests);
}

// Traps if this instance has served a `once` request before, like a runtime that cannot be reused.
OPERATION(once) {
    static int requests;
    if (requests++)
        abort();
    return 0;
}

// hog MIB: allocates and touches that much memory, and keeps it for two seconds.
OPERATION(hog) {
    size_t size = (size_t)atoi(first) << 20;
    volatile char *memory = malloc(size);
    for (size_t at = 0; memory && at < size; at += 4096)
        memory[at] = 1;
    return memory ? (int)sleep(2) : -1;
}

// scribble MIB: outputs how many bytes are not zero in that much new memory and in a static buffer,
// and then writes to some of their pages.
OPERATION(scribble) {
    static volatile char initial[3 * 4096] = {0};
    size_t size = (size_t)atoi(first) << 20, stale = 0;
    volatile char *memory = sbrk((intptr_t)size);
    for (size_t at = 0; at < size; at += 3 * 4096) {
        stale += (memory[at] != 0) + (initial[4096] != 0 && !at);
        memory[at] = initial[4096] = 1;
    }
    return OUTPUT("%zu", stale);
}

// download MIB: responds with that many mebibytes, in chunks as large as the host takes.
OPERATION(download) {
    static const uint64_t MAX_CHUNK = 1 << 20;
    uint8_t *chunk = memset(malloc(MAX_CHUNK), 'x', MAX_CHUNK);
    wasi_http_types_own_outgoing_body_t body;
    wasi_io_streams_own_output_stream_t owned;
    wasi_io_streams_stream_error_t closed;
    wasi_http_types_error_code_t error;
    respond("-", &body);
    wasi_http_types_method_outgoing_body_write(wasi_http_types_borrow_outgoing_body(body), &owned);
    wasi_io_streams_borrow_output_stream_t stream = wasi_io_streams_borrow_output_stream(owned);
    for (uint64_t left = atoi(first) * MAX_CHUNK, room; left > 0; left -= room) {
        if (!wasi_io_streams_method_output_stream_blocking_flush(stream, &closed) ||
            !wasi_io_streams_method_output_stream_check_write(stream, &room, &closed))
            return -1;
        room = room < MAX_CHUNK ? room : MAX_CHUNK;
        room = room < left ? room : left;
        wasi_io_streams_method_output_stream_write(stream, &(bytes_t){chunk, room}, &closed);
    }
    wasi_io_streams_output_stream_drop_own(owned);
    return wasi_http_types_static_outgoing_body_finish(body, NULL, &error) ? 0 : -1;
}

// holding PATH OPERATION ARGUMENT: runs another operation with PATH open, so that a test can count
// the instances by their descriptors.
OPERATION(holding) {
    char line[256];
    snprintf(line, sizeof(line), "%s %s", second, third);
    return fopen(first, "r") ? OUTPUT("%s", run_operation(line)) : -1;
}

// request_header NAME: outputs each value of that header, followed by a semicolon.
OPERATION(request_header) {
    wasi_http_types_list_field_value_t values;
    wasi_http_types_method_fields_get(
        wasi_http_types_borrow_fields(wasi_http_types_method_incoming_request_headers(incoming)),
        &(text_t){(uint8_t *)first, strlen(first)}, &values);
    for (wasi_http_types_field_value_t *value = values.ptr; values.len--; value++)
        strcat(strncat(output, (char *)value->ptr, value->len), ";");
    return 0;
}

// Outputs the start of the request's body.
OPERATION(request_body) {
    wasi_http_types_own_incoming_body_t body;
    wasi_http_types_method_incoming_request_consume(incoming, &body);
    wasi_io_streams_own_input_stream_t stream;
    wasi_io_streams_stream_error_t ended;
    bytes_t start = {NULL, 0};
    wasi_http_types_method_incoming_body_stream(wasi_http_types_borrow_incoming_body(body),
                                                &stream);
    wasi_io_streams_method_input_stream_blocking_read(wasi_io_streams_borrow_input_stream(stream),
                                                      100, &start, &ended);
    return OUTPUT("%.*s", (int)start.len, start.ptr);
}

void exports_wasi_http_incoming_handler_handle(wasi_http_types_own_incoming_request_t request,
                                               wasi_http_types_own_response_outparam_t out) {
    text_t path;
    incoming = wasi_http_types_borrow_incoming_request(request);
    wasi_http_types_method_incoming_request_path_with_query(incoming, &path);
    outparam = &out;
    const char *answer = run_operation(line_of_request(path.ptr, path.len));
    if (!outparam)
        return;
    wasi_http_types_own_outgoing_body_t body;
    wasi_http_types_error_code_t error;
    respond("-", &body);
    write_body(body, answer);
    wasi_http_types_static_outgoing_body_finish(body, NULL, &error);
}

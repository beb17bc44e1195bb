// The probe as an HTTP component: the path `/read+/a` is the operation `read /a`.
#include "probe.h"

#include "bindings.h"

// Shows how many requests this instance has had.
OPERATION(count) {
    static int requests;
    return SHOW("%d", ++requests);
}

// Performs another operation with a file open, by which instances can be counted from outside.
OPERATION(holding) {
    char line[256];
    snprintf(line, sizeof(line), "%s %s", second, third);
    return fopen(first, "r") ? SHOW("%s", perform(line)) : -1;
}

void exports_wasi_http_incoming_handler_handle(wasi_http_types_own_incoming_request_t request,
                                               wasi_http_types_own_response_outparam_t out) {
    static char line[4096];
    text_t path;
    wasi_http_types_method_incoming_request_path_with_query(
        wasi_http_types_borrow_incoming_request(request), &path);
    snprintf(line, sizeof(line), "%.*s", (int)path.len - 1, path.ptr + 1);
    for (char *plus; (plus = strchr(line, '+'));)
        *plus = ' ';
    const char *answer = perform(line);

    wasi_http_types_result_own_outgoing_response_error_code_t response = {
        .val.ok =
            wasi_http_types_constructor_outgoing_response(wasi_http_types_constructor_fields())};
    wasi_http_types_own_outgoing_body_t body;
    wasi_http_types_method_outgoing_response_body(
        wasi_http_types_borrow_outgoing_response(response.val.ok), &body);
    wasi_http_types_static_response_outparam_set(out, &response);

    wasi_io_streams_own_output_stream_t stream;
    wasi_io_streams_stream_error_t closed;
    wasi_http_types_error_code_t error;
    bytes_t bytes = {(uint8_t *)answer, strlen(answer)};
    wasi_http_types_method_outgoing_body_write(wasi_http_types_borrow_outgoing_body(body), &stream);
    wasi_io_streams_method_output_stream_blocking_write_and_flush(
        wasi_io_streams_borrow_output_stream(stream), &bytes, &closed);
    wasi_io_streams_output_stream_drop_own(stream);
    wasi_http_types_static_outgoing_body_finish(body, NULL, &error);
}

// The probe as a WASI 0.3 HTTP handler: the path `/read+/a` is the operation `read /a`.
//
// The handler blocks and never returns to the event loop, so an instance takes one request at a
// time.
#include "../probe.h"

#include "http_body.h"

static bool has_responded;
// The request, for the operations whose names start with `request_`. They must consume it.
static http_own_request_t incoming;

// Returns the response to the host, with `length` as its content-length unless that is "-".
static body_t respond(const char *length, bool has_contents) {
    http_own_fields_t headers = http_constructor_fields();
    if (strcmp(length, "-")) {
        p3_string_t name = string_of("content-length");
        http_field_value_t value = {(uint8_t *)length, strlen(length)};
        http_header_error_t error;
        http_method_fields_append(http_borrow_fields(headers), &name, &value, &error);
    }
    http_stream_u8_t stream, *contents = has_contents ? &stream : NULL;
    trailers_t trailers;
    body_t body = new_body(contents, &trailers);
    http_tuple2_own_response_future_result_void_error_code_t made;
    http_static_response_new(headers, contents, trailers, &made);
    http_future_result_void_error_code_drop_readable(made.f1);
    exports_wasi_http_handler_handle_return(
        (exports_wasi_http_handler_result_own_response_error_code_t){.val.ok = made.f0});
    has_responded = true;
    return body;
}

// LENGTH SIGNAL ENDING. The last two are those of write_and_end().
OPERATION(stream) {
    body_t body = respond(first, true);
    return write_and_end(&body, second, third);
}

// LENGTH. Responds with that content-length and no body.
OPERATION(announce) {
    body_t body = respond(first, false);
    end_body(&body, true);
    return 0;
}

// Outputs how many requests this instance has had.
OPERATION(count) {
    static int requests;
    return OUTPUT("%d", ++requests);
}

// Performs another operation with a file open, by which instances can be counted from outside.
OPERATION(holding) {
    char line[256];
    snprintf(line, sizeof(line), "%s %s", second, third);
    return fopen(first, "r") ? OUTPUT("%s", run_operation(line)) : -1;
}

// NAME. Outputs each value of that header, followed by a semicolon.
OPERATION(request_header) {
    http_list_field_value_t values;
    p3_string_t name = string_of(first);
    http_own_fields_t headers = http_method_request_get_headers(http_borrow_request(incoming));
    http_method_fields_get(http_borrow_fields(headers), &name, &values);
    for (http_field_value_t *value = values.ptr; values.len--; value++)
        strcat(strncat(output, (char *)value->ptr, value->len), ";");
    http_fields_drop_own(headers);
    http_request_drop_own(incoming);
    return 0;
}

// Outputs the start of the request's body.
OPERATION(request_body) {
    http_future_result_void_error_code_writer_t never_written;
    http_tuple2_stream_u8_future_result_option_own_trailers_error_code_t body;
    http_static_request_consume_body(incoming,
                                     http_future_result_void_error_code_new(&never_written), &body);
    output[read_some(&(byte_stream_t){body.f0}, output, 100)] = 0;
    return 0;
}

p3_callback_code_t exports_wasi_http_handler_handle(http_own_request_t request) {
    p3_string_t path;
    http_method_request_get_path_with_query(http_borrow_request(request), &path);
    char *line = line_of_request(path.ptr, path.len);
    p3_string_free(&path);
    if (strncmp(line, "request_", strlen("request_")))
        http_request_drop_own(request);
    else
        incoming = request;
    has_responded = false;
    const char *answer = run_operation(line);
    if (!has_responded) {
        body_t body = respond("-", true);
        write_all(&body.contents, answer, strlen(answer));
        end_body(&body, true);
    }
    return P3_CALLBACK_CODE_EXIT;
}

p3_callback_code_t exports_wasi_http_handler_handle_callback(p3_event_t *event) {
    abort();
}

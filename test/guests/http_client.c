// Outgoing HTTP operations of the component probe.
#include "probe.h"

#include <unistd.h>

#include "http_body.h"

static int fail(wasi_http_types_error_code_t *error) {
    errno = error->tag == WASI_HTTP_TYPES_ERROR_CODE_HTTP_REQUEST_DENIED     ? EACCES
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_DESTINATION_NOT_FOUND ? ENOENT
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_TLS_CERTIFICATE_ERROR ? EPERM
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_CONNECTION_REFUSED    ? ECONNREFUSED
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_LOOP_DETECTED         ? ELOOP
                                                                             : EIO;
    return -1;
}

void write_body(wasi_http_types_own_outgoing_body_t body, const char *text) {
    wasi_io_streams_own_output_stream_t stream;
    wasi_io_streams_stream_error_t closed;
    bytes_t bytes = {(uint8_t *)text, strlen(text)};
    wasi_http_types_method_outgoing_body_write(wasi_http_types_borrow_outgoing_body(body), &stream);
    wasi_io_streams_method_output_stream_blocking_write_and_flush(
        wasi_io_streams_borrow_output_stream(stream), &bytes, &closed);
    wasi_io_streams_output_stream_drop_own(stream);
}

int write_and_end(wasi_http_types_own_outgoing_body_t body, const char *signal, char *ending) {
    wasi_http_types_error_code_t error;
    write_body(body, "first");
    while (access(signal, F_OK))
        usleep(10000);
    if (!strcmp(ending, "finish"))
        return wasi_http_types_static_outgoing_body_finish(body, NULL, &error) ? 0 : fail(&error);
    if (!strcmp(ending, "drop"))
        wasi_http_types_outgoing_body_drop_own(body);
    else if (strcmp(ending, "return"))
        run_operation(ending);
    return 0;
}

// Starts a GET request, or a POST request if `body` is not NULL.
static int send_request(const char *scheme_name, const char *authority, const char *target,
                        wasi_http_types_own_outgoing_body_t *body,
                        wasi_http_types_own_future_incoming_response_t *pending) {
    wasi_http_types_own_outgoing_request_t owned =
        wasi_http_types_constructor_outgoing_request(wasi_http_types_constructor_fields());
    wasi_http_types_borrow_outgoing_request_t request =
        wasi_http_types_borrow_outgoing_request(owned);
    wasi_http_types_scheme_t scheme = {!strcmp(scheme_name, "https")};
    text_t host = {(uint8_t *)authority, strlen(authority)},
           path = {(uint8_t *)target, strlen(target)};
    wasi_http_types_method_outgoing_request_set_scheme(request, &scheme);
    wasi_http_types_method_outgoing_request_set_authority(request, &host);
    wasi_http_types_method_outgoing_request_set_path_with_query(request, &path);
    if (body) {
        wasi_http_types_method_t method = {WASI_HTTP_TYPES_METHOD_POST};
        wasi_http_types_method_outgoing_request_set_method(request, &method);
        wasi_http_types_method_outgoing_request_body(request, body);
    }
    wasi_http_types_error_code_t error;
    return wasi_http_outgoing_handler_handle(owned, NULL, pending, &error) ? 0 : fail(&error);
}

// Outputs the status and up to `shown` bytes of the body. With `to_end`, fails unless the body is
// complete.
static int show_response(wasi_http_types_own_future_incoming_response_t pending, size_t shown,
                         bool to_end) {
    wasi_http_types_borrow_future_incoming_response_t future =
        wasi_http_types_borrow_future_incoming_response(pending);
    wasi_io_poll_method_pollable_block(wasi_io_poll_borrow_pollable(
        wasi_http_types_method_future_incoming_response_subscribe(future)));
    wasi_http_types_result_result_own_incoming_response_error_code_void_t result;
    wasi_http_types_method_future_incoming_response_get(future, &result);
    if (result.val.ok.is_err)
        return fail(&result.val.ok.val.err);

    wasi_http_types_borrow_incoming_response_t response =
        wasi_http_types_borrow_incoming_response(result.val.ok.val.ok);
    wasi_http_types_own_incoming_body_t body;
    wasi_io_streams_own_input_stream_t stream;
    wasi_io_streams_stream_error_t ended;
    bytes_t start = {NULL, 0};
    wasi_http_types_method_incoming_response_consume(response, &body);
    wasi_http_types_method_incoming_body_stream(wasi_http_types_borrow_incoming_body(body),
                                                &stream);
    wasi_io_streams_method_input_stream_blocking_read(wasi_io_streams_borrow_input_stream(stream),
                                                      shown, &start, &ended);
    for (bytes_t rest; to_end;) {
        if (wasi_io_streams_method_input_stream_blocking_read(
                wasi_io_streams_borrow_input_stream(stream), 4096, &rest, &ended))
            continue;
        if (ended.tag == WASI_IO_STREAMS_STREAM_ERROR_CLOSED)
            break;
        errno = EINVAL;
        return -1;
    }
    return OUTPUT("%d %.*s", wasi_http_types_method_incoming_response_status(response),
                  (int)start.len, start.ptr);
}

// get http|https HOST:PORT [all]: with `all`, the whole body is read.
OPERATION(get) {
    wasi_http_types_own_future_incoming_response_t pending;
    return send_request(first, second, "/", NULL, &pending) ?: show_response(pending, 5, *third);
}

// post HOST:PORT SIGNAL ENDING: the last two arguments go to write_and_end().
OPERATION(post) {
    wasi_http_types_own_future_incoming_response_t pending;
    wasi_http_types_own_outgoing_body_t body;
    if (send_request("http", first, "/", &body, &pending) || write_and_end(body, second, third))
        return -1;
    return strcmp(third, "return") ? show_response(pending, 5, true) : 0;
}

// call HOST PATH OPERATION...: asks the probe at that URL for the operation, and outputs its
// answer.
OPERATION(call) {
    wasi_http_types_own_future_incoming_response_t pending;
    return send_request("http", first, path_for_rest_of_line(second, third), NULL, &pending)
               ?: show_response(pending, 1000, true);
}

// Does the same as `call`, but reads only the first chunk of the answer.
OPERATION(glance) {
    wasi_http_types_own_future_incoming_response_t pending;
    return send_request("http", first, path_for_rest_of_line(second, third), NULL, &pending)
               ?: show_response(pending, 1000, false);
}

// upload HOST TEXT: has the probe at that host output a request body, which is the text.
OPERATION(upload) {
    wasi_http_types_own_future_incoming_response_t pending;
    wasi_http_types_own_outgoing_body_t body;
    wasi_http_types_error_code_t error;
    if (send_request("http", first, "/request_body", &body, &pending))
        return -1;
    write_body(body, second);
    wasi_http_types_static_outgoing_body_finish(body, NULL, &error);
    return show_response(pending, 1000, true);
}

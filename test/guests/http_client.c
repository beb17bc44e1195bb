// Outgoing HTTP, for the component probe.
#include "probe.h"

#include "bindings.h"

static int fail(wasi_http_types_error_code_t *error) {
    errno = error->tag == WASI_HTTP_TYPES_ERROR_CODE_HTTP_REQUEST_DENIED     ? EACCES
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_DESTINATION_NOT_FOUND ? ENOENT
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_TLS_CERTIFICATE_ERROR ? EPERM
            : error->tag == WASI_HTTP_TYPES_ERROR_CODE_CONNECTION_REFUSED    ? ECONNREFUSED
                                                                             : EIO;
    return -1;
}

// http|https HOST:PORT. Shows the status and the start of the body.
OPERATION(get) {
    wasi_http_types_own_outgoing_request_t owned =
        wasi_http_types_constructor_outgoing_request(wasi_http_types_constructor_fields());
    wasi_http_types_borrow_outgoing_request_t request =
        wasi_http_types_borrow_outgoing_request(owned);
    wasi_http_types_scheme_t scheme = {!strcmp(first, "https")};
    text_t host = {(uint8_t *)second, strlen(second)}, path = {(uint8_t *)"/", 1};
    wasi_http_types_method_outgoing_request_set_scheme(request, &scheme);
    wasi_http_types_method_outgoing_request_set_authority(request, &host);
    wasi_http_types_method_outgoing_request_set_path_with_query(request, &path);

    wasi_http_types_own_future_incoming_response_t pending;
    wasi_http_types_error_code_t error;
    if (!wasi_http_outgoing_handler_handle(owned, NULL, &pending, &error))
        return fail(&error);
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
                                                      5, &start, &ended);
    return SHOW("%d %.*s", wasi_http_types_method_incoming_response_status(response),
                (int)start.len, start.ptr);
}

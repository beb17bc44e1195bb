// The probe's outgoing HTTP on WASI 0.3.
#include "../probe.h"

#include <unistd.h>

#include "http_body.h"

static int fail(http_error_code_t *error) {
    errno = error->tag == HTTP_ERROR_CODE_HTTP_REQUEST_DENIED     ? EACCES
            : error->tag == HTTP_ERROR_CODE_DESTINATION_NOT_FOUND ? ENOENT
            : error->tag == HTTP_ERROR_CODE_TLS_CERTIFICATE_ERROR ? EPERM
            : error->tag == HTTP_ERROR_CODE_CONNECTION_REFUSED    ? ECONNREFUSED
            : error->tag == HTTP_ERROR_CODE_LOOP_DETECTED         ? ELOOP
                                                                  : EIO;
    return -1;
}

body_t new_body(http_stream_u8_t *contents, trailers_t *trailers) {
    body_t body = {0};
    if (contents)
        *contents = http_stream_u8_new(&body.contents.handle);
    *trailers = http_future_result_option_own_trailers_error_code_new(&body.trailers);
    return body;
}

void end_body(body_t *body, bool is_complete) {
    http_result_option_own_trailers_error_code_t result = {.is_err = !is_complete};
    if (body->contents.handle)
        http_stream_u8_drop_writable(body->contents.handle);
    finish_copy(body->trailers,
                http_future_result_option_own_trailers_error_code_write(body->trailers, &result));
    http_future_result_option_own_trailers_error_code_drop_writable(body->trailers);
}

int write_and_end(body_t *body, const char *signal, char *ending) {
    write_all(&body->contents, "first", strlen("first"));
    while (access(signal, F_OK))
        usleep(10000);
    if (!strcmp(ending, "finish") || !strcmp(ending, "drop"))
        end_body(body, !strcmp(ending, "finish"));
    else if (strcmp(ending, "return"))
        run_operation(ending);
    return 0;
}

// Where the host puts the response to the request in flight.
static wasi_http_client_result_own_response_error_code_t response;

// Starts a GET, or a POST with a body, and returns the status of the call.
static p3_subtask_status_t send_request(const char *scheme_name, const char *authority,
                                        const char *target, bool is_post, body_t *body) {
    http_stream_u8_t stream, *contents = is_post ? &stream : NULL;
    trailers_t trailers;
    http_tuple2_own_request_future_result_void_error_code_t made;
    *body = new_body(contents, &trailers);
    http_static_request_new(http_constructor_fields(), contents, trailers, NULL, &made);
    http_future_result_void_error_code_drop_readable(made.f1);

    http_borrow_request_t request = http_borrow_request(made.f0);
    p3_string_t host = string_of(authority), path = string_of(target);
    http_method_request_set_scheme(request, &(http_scheme_t){!strcmp(scheme_name, "https")});
    http_method_request_set_authority(request, &host);
    http_method_request_set_path_with_query(request, &path);
    if (is_post)
        http_method_request_set_method(request, &(http_method_t){HTTP_METHOD_POST});
    return wasi_http_client_send(made.f0, &response);
}

// Outputs the status and up to `shown` bytes of the body. If `to_end`, it fails unless the body is
// complete.
static int show_response(p3_subtask_status_t call, size_t shown, bool to_end) {
    finish_call(call);
    if (response.is_err)
        return fail(&response.val.err);
    int status = http_method_response_get_status_code(http_borrow_response(response.val.ok));
    http_future_result_void_error_code_writer_t never_written;
    http_tuple2_stream_u8_future_result_option_own_trailers_error_code_t body;
    http_static_response_consume_body(
        response.val.ok, http_future_result_void_error_code_new(&never_written), &body);

    char start[1001] = {0}, rest[4096];
    byte_stream_t contents = {body.f0};
    read_some(&contents, start, shown);
    http_result_option_own_trailers_error_code_t trailers = {0};
    if (to_end) {
        while (read_some(&contents, rest, sizeof(rest)))
            continue;
        finish_copy(body.f1,
                    http_future_result_option_own_trailers_error_code_read(body.f1, &trailers));
    }
    http_stream_u8_drop_readable(body.f0);
    http_future_result_option_own_trailers_error_code_drop_readable(body.f1);
    errno = EINVAL;
    return trailers.is_err ? -1 : OUTPUT("%d %s", status, start);
}

// http|https HOST:PORT [all]
OPERATION(get) {
    body_t body;
    p3_subtask_status_t call = send_request(first, second, "/", false, &body);
    end_body(&body, true);
    return show_response(call, 5, *third);
}

// HOST:PORT SIGNAL ENDING. The last two are those of write_and_end().
OPERATION(post) {
    body_t body;
    p3_subtask_status_t call = send_request("http", first, "/", true, &body);
    write_and_end(&body, second, third);
    return strcmp(third, "return") ? show_response(call, 5, true) : 0;
}

// HOST PATH OPERATION... Asks the probe at that URL for the operation, and outputs its answer.
OPERATION(call) {
    body_t body;
    const char *target = path_for_rest_of_line(second, third);
    p3_subtask_status_t call = send_request("http", first, target, false, &body);
    end_body(&body, true);
    return show_response(call, 1000, true);
}

// HOST TEXT. Has the probe at that host output a request body, which is the text.
OPERATION(upload) {
    body_t body;
    p3_subtask_status_t call = send_request("http", first, "/request_body", true, &body);
    write_all(&body.contents, second, strlen(second));
    end_body(&body, true);
    return show_response(call, 1000, true);
}

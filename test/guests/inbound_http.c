// The probe as a handler of Spin's own HTTP interfaces, which pass each body whole.
#include "probe.h"

#include "inbound.h"

static fermyon_spin_http_types_request_t *incoming;

// request_header NAME: outputs each value of that header, followed by a semicolon.
OPERATION(request_header) {
    for (size_t index = 0; index < incoming->headers.len; index++) {
        inbound_tuple2_string_string_t header = incoming->headers.ptr[index];
        if (header.f0.len == strlen(first) && !memcmp(header.f0.ptr, first, header.f0.len))
            strcat(strncat(output, (char *)header.f1.ptr, header.f1.len), ";");
    }
    return 0;
}

// Outputs the request's body.
OPERATION(request_body) {
    return OUTPUT("%.*s", (int)incoming->body.val.len, incoming->body.val.ptr);
}

// post URL TEXT: sends the text with a forged `host` header, and outputs the status and the body.
OPERATION(post) {
    inbound_tuple2_string_string_t header;
    inbound_string_set(&header.f0, "host");
    inbound_string_set(&header.f1, "forged.test");
    fermyon_spin_http_request_t request = {.method = FERMYON_SPIN_HTTP_TYPES_METHOD_POST,
                                           .headers = {&header, 1},
                                           .body = {true, {(uint8_t *)second, strlen(second)}}};
    inbound_string_set(&request.uri, first);
    fermyon_spin_http_response_t response;
    fermyon_spin_http_http_error_t error;
    if (fermyon_spin_http_send_request(&request, &response, &error))
        return OUTPUT("%d %.*s", response.status, (int)response.body.val.len,
                      response.body.val.ptr);
    errno = error == FERMYON_SPIN_HTTP_TYPES_HTTP_ERROR_DESTINATION_NOT_ALLOWED ? EACCES
            : error == FERMYON_SPIN_HTTP_TYPES_HTTP_ERROR_INVALID_URL           ? EINVAL
                                                                                : EIO;
    return -1;
}

void exports_fermyon_spin_inbound_http_handle_request(
    exports_fermyon_spin_inbound_http_request_t *request,
    exports_fermyon_spin_inbound_http_response_t *response) {
    incoming = request;
    char *answer = strdup(run_operation(line_of_request(request->uri.ptr, request->uri.len)));
    *response = (fermyon_spin_http_types_response_t){
        .status = 200, .body = {true, {(uint8_t *)answer, strlen(answer)}}};
}

// Outgoing HTTP bodies on WASI 0.3, for both the client and the server.
#pragma once

#include "bindings.h"

typedef http_future_result_option_own_trailers_error_code_t trailers_t;

// The writing ends of a body. The body is complete only once its trailers have been written.
typedef struct {
    byte_stream_t contents;
    trailers_t trailers;
} body_t;

// Makes a body, and sets the reading ends that a request or a response takes.
body_t new_body(http_stream_u8_t *contents, trailers_t *trailers);

// Ends `body`, either as complete or with an error.
void end_body(body_t *body, bool is_complete);

// Writes "first" to `body`, waits until the file `signal` exists, and then does what `ending` says:
// `finish` the body, `drop` it with an error, `return` with it left open, or perform any operation,
// such as `abort`.
int write_and_end(body_t *body, const char *signal, char *ending);

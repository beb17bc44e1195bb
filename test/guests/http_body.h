// What the HTTP server and client share.
#pragma once

#include "bindings.h"

// Writes `text` to `body`.
void write_body(wasi_http_types_own_outgoing_body_t body, const char *text);

// Writes "first" to `body`, waits until the file `signal` exists, and then does what `ending` says:
// `finish` or `drop` the body, `return` with it left open, or any operation, such as `abort`.
int write_and_end(wasi_http_types_own_outgoing_body_t body, const char *signal, char *ending);

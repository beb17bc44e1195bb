// Functions for writing HTTP bodies, shared by the server and the client.
#pragma once

#include "bindings.h"

// Writes `text` to `body`.
void write_body(wasi_http_types_own_outgoing_body_t body, const char *text);

// Writes "first" to `body` and waits until the file `signal` exists. Then acts on `ending`:
// `finish` finishes the body, `drop` drops it, `return` leaves it open, and any other word is run
// as an operation, such as `abort`.
int write_and_end(wasi_http_types_own_outgoing_body_t body, const char *signal, char *ending);

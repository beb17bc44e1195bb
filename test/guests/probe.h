// The probe is the test guest: it runs the operations that a test sends and reports each result.
// The same source is built as a Wasm module, as a component, and as a native program, which stands
// in for a guest that has escaped the Wasm sandbox.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// An operation returns a negative number and sets errno if it fails. Missing arguments are empty
// strings.
typedef int operation(char *first, char *second, char *third);

// Defines an operation, and registers it under its name before main() runs.
#define OPERATION(name)                                                                            \
    static operation do_##name;                                                                    \
    __attribute__((constructor)) static void list_##name(void) {                                   \
        register_operation(#name, do_##name);                                                      \
    }                                                                                              \
    static int do_##name(char *first, char *second, char *third)

void register_operation(const char *name, operation *run);

// Runs one line. Returns "ok" followed by the operation's output, or the name of its errno.
const char *run_operation(char *line);

// Returns the line that an HTTP request asks for: what follows `?do=` in its `path`, or else the
// whole path, with a space for each plus sign.
char *line_of_request(const void *path, size_t length);

// Returns `path` with a query that asks for `operation` and the rest of the current line.
const char *path_for_rest_of_line(const char *path, const char *operation);

// Sets the text that follows "ok" in the answer, and evaluates to 0.
#define OUTPUT(...) (snprintf(output, sizeof(output), __VA_ARGS__), 0)
extern char output[4096];

// Closes `descriptor`. A negative value is a failed call's result and is returned unchanged.
int close_if_open(int descriptor);

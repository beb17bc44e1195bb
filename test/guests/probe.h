// The probe does what it is told, and says how each call went. One source is built as a module, as
// a component and as a native program, which stands for a guest that has escaped Wasm.
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Returns a negative number and sets errno if it fails. Missing arguments are empty.
typedef int operation(char *first, char *second, char *third);

// Defines an operation, and lists it under its name before main() runs.
#define OPERATION(name)                                                                            \
    static operation do_##name;                                                                    \
    __attribute__((constructor)) static void list_##name(void) {                                   \
        enlist(#name, do_##name);                                                                  \
    }                                                                                              \
    static int do_##name(char *first, char *second, char *third)

void enlist(const char *name, operation *run);

// Returns "ok" and what the operation shows, or the name of its error.
const char *perform(char *line);

// Sets what is shown after "ok".
#define SHOW(...) (snprintf(shown, sizeof(shown), __VA_ARGS__), 0)
extern char shown[4096];

// Closes a descriptor, unless it is an error, which it passes on.
int closing(int descriptor);

// Raw system calls from inside a Wasm process, through an import that only the tests' build has.
#include "probe.h"

__attribute__((import_module("$root"), import_name("syscall"))) long long raw_call(const char *line,
                                                                                   size_t length);

// THREAD,NUMBER,ARGUMENT… Shows the result, which for an error is negative.
OPERATION(raw) {
    return SHOW("%lld", raw_call(first, strlen(first)));
}

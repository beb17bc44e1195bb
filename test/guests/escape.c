// Simulates a sandbox escape: makes raw system calls from inside the Wasm process, through an
// import that only test builds of the engine provide.
#include "probe.h"

__attribute__((import_module("$root"), import_name("syscall"))) long long raw_call(const char *line,
                                                                                   size_t length);

// raw THREAD,NUMBER,ARGUMENT…: outputs the call's result, which is a negated errno on failure.
OPERATION(raw) {
    return OUTPUT("%lld", raw_call(first, strlen(first)));
}

// The probe's entry point. It runs one operation for each argument or, without arguments, for each
// line of stdin.
#include "probe.h"

#include <unistd.h>

static void answer(char *line) {
    puts(run_operation(line));
    fflush(stdout);
}

int main(int argc, char **argv) {
#ifdef __wasi__
    // Unless main() calls the constructors, the linker makes every export call them, including
    // `cabi_realloc`.
    extern void __wasm_call_ctors(void);
    __wasm_call_ctors();
    // With NO_CHDIR the probe behaves like most programs, which never tell libc where they start.
    if (getenv("PWD") && strcmp(getenv("PWD"), "/") && !getenv("NO_CHDIR"))
        chdir(getenv("PWD"));
#endif
    static char line[1 << 16];
    for (int index = 1; index < argc; index++)
        answer(argv[index]);
    while (argc == 1 && fgets(line, sizeof(line), stdin))
        answer(line);
    return 0;
}

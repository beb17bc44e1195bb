// Takes one operation from each argument or, with no argument, from each line of stdin.
#include "probe.h"

#include <unistd.h>

static void answer(char *line) {
    puts(perform(line));
    fflush(stdout);
}

int main(int argc, char **argv) {
#ifdef __wasi__
    // Unless the program calls this, the linker has every export do so, `cabi_realloc` too.
    extern void __wasm_call_ctors(void);
    __wasm_call_ctors();
    if (getenv("PWD") && strcmp(getenv("PWD"), "/"))
        chdir(getenv("PWD"));
#endif
    static char line[1 << 16];
    for (int index = 1; index < argc; index++)
        answer(argv[index]);
    while (argc == 1 && fgets(line, sizeof(line), stdin))
        answer(line);
    return 0;
}

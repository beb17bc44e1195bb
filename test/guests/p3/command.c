// The entrypoint of the probe as a WASI 0.3 command.
#include "bindings.h"

// wasi-libc's caller of main(), which fetches the arguments first.
extern int __main_void(void);

bool exports_wasi_cli_run_run(void) {
    return __main_void() == 0;
}

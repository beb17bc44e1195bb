// Makes the HTTP component read a key during start-up, before any request.
#include "probe.h"

#include <fcntl.h>
#include <unistd.h>

static char key[16];

__attribute__((constructor)) static void read_key(void) {
    int file = open("/data/key", O_RDONLY);
    if (file >= 0 && read(file, key, sizeof(key) - 1) >= 0)
        close(file);
}

// Outputs the key that was read during start-up.
OPERATION(early) {
    return OUTPUT("%s", key);
}

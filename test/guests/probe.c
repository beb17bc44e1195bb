// The list of operations, and those that touch nothing but the probe itself.
#include "probe.h"

#include <unistd.h>

char shown[4096];

static struct {
    const char *name;
    operation *run;
} operations[128];
static int count;

void enlist(const char *name, operation *run) {
    operations[count].name = name;
    operations[count++].run = run;
}

int closing(int descriptor) {
    return descriptor < 0 ? descriptor : close(descriptor);
}

// WASI numbers errors otherwise than Linux.
static const char *error_name(void) {
#define NAME(error)                                                                                \
    if (errno == error)                                                                            \
        return #error;
    NAME(EACCES) NAME(EPERM) NAME(EROFS) NAME(EXDEV) NAME(ENOENT) NAME(EEXIST) NAME(ENOTDIR);
    NAME(EISDIR) NAME(EBUSY) NAME(ENOTEMPTY) NAME(EINVAL) NAME(ENOSYS) NAME(ENOTSUP) NAME(EBADF);
    NAME(ECONNREFUSED) NAME(ENETUNREACH) NAME(EADDRNOTAVAIL) NAME(ENOTTY) NAME(ESRCH) NAME(ELOOP);
    NAME(ENAMETOOLONG);
    return strerror(errno);
}

const char *perform(char *line) {
    static char answer[sizeof(shown) + 3];
    char *words[4];
    for (int index = 0; index < 4; index++) {
        char *word = strtok(index ? NULL : line, " \r\n");
        words[index] = word ? word : "";
    }
    for (int index = 0; index < count; index++) {
        if (strcmp(operations[index].name, words[0]))
            continue;
        shown[0] = 0;
        if (operations[index].run(words[1], words[2], words[3]) < 0)
            return error_name();
        snprintf(answer, sizeof(answer), "ok%s%s", shown[0] ? " " : "", shown);
        return answer;
    }
    fprintf(stderr, "probe: no operation is called '%s'\n", words[0]);
    exit(2);
}

OPERATION(say) {
    return SHOW("%s", first);
}

OPERATION(warn) {
    return fprintf(stderr, "%s\n", first);
}

OPERATION(env) {
    errno = ENOENT;
    return getenv(first) ? SHOW("%s", getenv(first)) : -1;
}

OPERATION(isatty) {
    return SHOW("%d", isatty(0) && isatty(1));
}

OPERATION(exit) {
    exit(atoi(first));
}

OPERATION(abort) {
    abort();
}

OPERATION(spin) {
    for (volatile int forever = 1; forever;)
        continue;
    return 0;
}

OPERATION(sleep) {
    return sleep(atoi(first));
}

// Uses that many MiB of memory.
OPERATION(eat) {
    size_t size = (size_t)atoi(first) << 20;
    volatile char *memory = malloc(size);
    for (size_t at = 0; memory && at < size; at += 4096)
        memory[at] = 1;
    return memory ? 0 : -1;
}

// For function rules. It is further up the stack than a backtrace usually reaches.
__attribute__((noinline)) static int descend(char *line, volatile int depth) {
    int result = depth ? descend(line, depth - 1) : strncmp(perform(line), "ok", 2) ? -1 : 0;
    return result + depth - depth;
}

__attribute__((noinline)) int check_login(char *line) {
    volatile int result = descend(line, 50);
    return result;
}

// OPERATION FIRST SECOND. Performs it with check_login() on the stack.
OPERATION(login) {
    static char line[4096];
    snprintf(line, sizeof(line), "%s %s %s", first, second, third);
    return check_login(line);
}

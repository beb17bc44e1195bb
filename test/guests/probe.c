// The table of operations, and the operations that affect only the probe itself.
#include "probe.h"

#include <unistd.h>

char output[4096];

static struct {
    const char *name;
    operation *run;
} operations[128];
static int count;

void register_operation(const char *name, operation *run) {
    operations[count].name = name;
    operations[count++].run = run;
}

int close_if_open(int descriptor) {
    return descriptor < 0 ? descriptor : close(descriptor);
}

// Errors are reported by name, because WASI and Linux number them differently.
static const char *error_name(void) {
#define NAME(error)                                                                                \
    if (errno == error)                                                                            \
        return #error;
    NAME(EACCES) NAME(EPERM) NAME(EROFS) NAME(EXDEV) NAME(ENOENT) NAME(EEXIST) NAME(ENOTDIR);
    NAME(EISDIR) NAME(EBUSY) NAME(ENOTEMPTY) NAME(EINVAL) NAME(ENOSYS) NAME(ENOTSUP) NAME(EBADF);
    NAME(ECONNREFUSED) NAME(ENETUNREACH) NAME(EADDRNOTAVAIL) NAME(ENOTTY) NAME(ESRCH) NAME(ELOOP);
    NAME(ENAMETOOLONG) NAME(ESPIPE) NAME(EIO);
    return strerror(errno);
}

const char *run_operation(char *line) {
    static char answer[sizeof(output) + 3];
    char *words[4];
    for (int index = 0; index < 4; index++) {
        char *word = strtok(index ? NULL : line, " \r\n");
        words[index] = word ? word : "";
    }
    for (int index = 0; index < count; index++) {
        if (strcmp(operations[index].name, words[0]))
            continue;
        output[0] = 0;
        if (operations[index].run(words[1], words[2], words[3]) < 0)
            return error_name();
        snprintf(answer, sizeof(answer), "ok%s%s", output[0] ? " " : "", output);
        return answer;
    }
    fprintf(stderr, "probe: no operation is called '%s'\n", words[0]);
    exit(2);
}

static char *replace_all(char *text, char old, char new) {
    for (char *found; (found = strchr(text, old));)
        *found = new;
    return text;
}

char *line_of_request(const void *path, size_t length) {
    static char line[4096];
    snprintf(line, sizeof(line), "%.*s", (int)length - 1, (const char *)path + 1);
    char *query = strstr(line, "?do=");
    return replace_all(query ? query + strlen("?do=") : line, '+', ' ');
}

const char *path_for_rest_of_line(const char *path, const char *operation) {
    static char text[4096];
    char *rest = strtok(NULL, "");
    snprintf(text, sizeof(text), "%s?do=%s%s%s", path, operation, rest ? " " : "", rest ?: "");
    return replace_all(text, ' ', '+');
}

OPERATION(say) {
    return OUTPUT("%s", first);
}

OPERATION(warn) {
    return fprintf(stderr, "%s\n", first);
}

OPERATION(env) {
    errno = ENOENT;
    return getenv(first) ? OUTPUT("%s", getenv(first)) : -1;
}

OPERATION(isatty) {
    return OUTPUT("%d", isatty(0) && isatty(1));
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

// eat MIB: allocates and touches MIB mebibytes of memory.
OPERATION(eat) {
    size_t size = (size_t)atoi(first) << 20;
    volatile char *memory = malloc(size);
    for (size_t at = 0; memory && at < size; at += 4096)
        memory[at] = 1;
    return memory ? 0 : -1;
}

// Recurses so that check_login(), which function rules name, is further up the stack than a
// backtrace usually reaches.
__attribute__((noinline)) static int descend(char *line, volatile int depth) {
    int result = depth ? descend(line, depth - 1) : strncmp(run_operation(line), "ok", 2) ? -1 : 0;
    return result + depth - depth;
}

__attribute__((noinline)) int check_login(char *line) {
    volatile int result = descend(line, 50);
    return result;
}

// login OPERATION FIRST SECOND: runs the operation with check_login() on the stack.
OPERATION(login) {
    static char line[4096];
    snprintf(line, sizeof(line), "%s %s %s", first, second, third);
    return check_login(line);
}

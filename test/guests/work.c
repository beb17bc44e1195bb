// Bulk operations, which the benchmarks time and the fault tests use to flood the runtime.
#include "probe.h"

#include <fcntl.h>
#include <time.h>
#include <unistd.h>

static char block[1 << 16];

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// reads PATH COUNT: opens, reads and closes the file COUNT times, and outputs the nanoseconds.
OPERATION(reads) {
    long long start = now();
    for (int left = atoi(second); left > 0; left--) {
        int file = open(first, O_RDONLY);
        if (file < 0 || read(file, block, 4096) < 0 || close(file))
            return -1;
    }
    return OUTPUT("%lld", now() - start);
}

// Reads a whole file, and outputs its size.
OPERATION(slurp) {
    long long size = 0;
    int file = open(first, O_RDONLY), length = -1;
    while (file >= 0 && (length = read(file, block, sizeof(block))) > 0)
        size += length;
    return length < 0 ? -1 : OUTPUT("%lld", size);
}

static unsigned next_random(unsigned *state) {
    *state ^= *state << 13;
    *state ^= *state >> 17;
    return *state ^= *state << 5;
}

static int compare(const void *one, const void *other) {
    unsigned left = *(const unsigned *)one, right = *(const unsigned *)other;
    return (left > right) - (left < right);
}

// sort COUNT: sorts COUNT random numbers, and outputs the nanoseconds.
OPERATION(sort) {
    long long start = now();
    unsigned count = atoi(first), state = 1, *numbers = calloc(count, sizeof(*numbers));
    for (unsigned index = 0; index < count; index++)
        numbers[index] = next_random(&state);
    qsort(numbers, count, sizeof(*numbers), compare);
    free(numbers);
    return OUTPUT("%lld", now() - start);
}

// creates PREFIX COUNT [same]: tries to create COUNT files or, with `same`, one file COUNT times.
// Outputs the number of successes.
OPERATION(creates) {
    int made = 0;
    for (int index = 0; index < atoi(second); index++) {
        snprintf(block, sizeof(block), "%s%d", first, *third ? 0 : index);
        made += close_if_open(open(block, O_WRONLY | O_CREAT, 0666)) == 0;
    }
    return OUTPUT("%d", made);
}

// fill PATH MIB: writes MIB mebibytes to a file.
OPERATION(fill) {
    int file = open(first, O_WRONLY | O_CREAT, 0666);
    for (int left = atoi(second) * 16; file >= 0 && left > 0; left--)
        if (write(file, block, sizeof(block)) < 0)
            return -1;
    return close_if_open(file);
}

// Opens a file repeatedly until that fails, closes every descriptor, and outputs their number.
OPERATION(hoard) {
    int count = 0, *files = calloc(1 << 20, sizeof(*files));
    while (count < 1 << 20 && (files[count] = open(first, O_RDONLY)) >= 0)
        count++;
    for (int index = 0; index < count; index++)
        close(files[index]);
    free(files);
    return OUTPUT("%d", count);
}

// Writes to stdout until a write fails.
OPERATION(flood) {
    while (write(1, block, sizeof(block)) > 0)
        continue;
    return -1;
}

#ifndef __wasi__
#include <linux/keyctl.h>
#include <linux/sched.h>
#include <signal.h>
#include <sys/syscall.h>

OPERATION(clone_user_namespace) {
    long child = syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        _exit(0);
    return child < 0 ? -1 : 0;
}

OPERATION(session_keyring) {
    long id = syscall(SYS_keyctl, KEYCTL_GET_KEYRING_ID, KEY_SPEC_SESSION_KEYRING, 0);
    return id < 0 ? -1 : OUTPUT("%ld", id);
}

// call NUMBER: makes that system call with all arguments zero.
OPERATION(call) {
    return syscall(atol(first), 0, 0, 0, 0, 0, 0) < 0 ? -1 : 0;
}
#endif

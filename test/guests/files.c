// File operations that work both under WASI and natively.
#include "probe.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static int write_file(const char *path, int flags, const char *text) {
    int file = open(path, O_WRONLY | flags, 0666);
    if (file < 0 || write(file, text, strlen(text)) < 0)
        return -1;
    return close(file);
}

static int kept_file = -1;

// Opens a file, and keeps it open.
OPERATION(hold) {
    return kept_file = open(first, O_RDONLY);
}

// Outputs the start of the file that `hold` opened.
OPERATION(read_held) {
    char start[16] = {0};
    return pread(kept_file, start, sizeof(start) - 1, 0) < 0 ? -1 : OUTPUT("%s", start);
}

// Outputs the first line of a file.
OPERATION(read) {
    int file = open(first, O_RDONLY);
    int length = file < 0 ? -1 : read(file, output, sizeof(output) - 1);
    if (length < 0)
        return -1;
    output[length] = 0;
    output[strcspn(output, "\n")] = 0;
    return close(file);
}

OPERATION(open) {
    return close_if_open(open(first, strcmp(second, "rw") ? O_RDONLY : O_RDWR));
}

OPERATION(write) {
    return write_file(first, 0, second);
}

OPERATION(create) {
    return write_file(first, O_CREAT | O_EXCL, second);
}

OPERATION(append) {
    return write_file(first, O_APPEND, second);
}

OPERATION(replace) {
    return write_file(first, O_TRUNC, second);
}

// Linux honours O_TRUNC even for a read-only open.
OPERATION(read_truncating) {
    return close_if_open(open(first, O_RDONLY | O_TRUNC));
}

OPERATION(truncate) {
    return truncate(first, 0);
}

OPERATION(touch) {
    struct timespec times[2] = {{1000, 0}, {1000, 0}};
    return utimensat(AT_FDCWD, first, times, 0);
}

// Outputs the number of directory entries whose names do not start with a dot.
OPERATION(list) {
    DIR *directory = opendir(first);
    if (!directory)
        return -1;
    int names = 0;
    for (struct dirent *entry; (entry = readdir(directory));)
        names += entry->d_name[0] != '.';
    closedir(directory);
    return OUTPUT("%d", names);
}

OPERATION(stat) {
    struct stat status;
    return stat(first, &status);
}

// Outputs the size of a file and the second of its last modification.
OPERATION(status) {
    struct stat status;
    if (stat(first, &status))
        return -1;
    return OUTPUT("%lld %lld", (long long)status.st_size, (long long)status.st_mtime);
}

// read_at PATH OFFSET: outputs a few bytes from that offset.
OPERATION(read_at) {
    int file = open(first, O_RDONLY);
    int length = file < 0 ? -1 : pread(file, output, 15, atoll(second));
    if (length < 0)
        return -1;
    output[length] = 0;
    return close(file);
}

OPERATION(readlink) {
    int length = readlink(first, output, sizeof(output) - 1);
    return length < 0 ? -1 : (output[length] = 0);
}

// Removes the files of a directory while it lists them, and outputs their number.
OPERATION(empty) {
    DIR *directory = opendir(first);
    if (!directory)
        return -1;
    int removed = 0;
    for (struct dirent *entry; (entry = readdir(directory));)
        removed += entry->d_type == DT_REG && !unlinkat(dirfd(directory), entry->d_name, 0);
    closedir(directory);
    return OUTPUT("%d", removed);
}

OPERATION(mkdir) {
    return mkdir(first, 0777);
}

OPERATION(rmdir) {
    return rmdir(first);
}

OPERATION(unlink) {
    return unlink(first);
}

OPERATION(symlink) {
    return symlink(first, second);
}

OPERATION(link) {
    return link(first, second);
}

OPERATION(rename) {
    return rename(first, second);
}

// Opens the file `leaf` beneath `levels` nested directories whose names have `length` bytes. With
// O_CREAT it creates the directories too.
static int open_deep(const char *top, int levels, unsigned char length, int flags) {
    char name[256] = {0};
    memset(name, 'x', length);
    int directory = flags & O_CREAT && mkdir(top, 0777) ? -1 : open(top, O_RDONLY | O_DIRECTORY);
    for (; directory >= 0 && levels > 0; levels--) {
        int outer = directory;
        if (flags & O_CREAT && mkdirat(outer, name, 0777))
            return -1;
        directory = openat(outer, name, O_RDONLY | O_DIRECTORY);
        close(outer);
    }
    return directory < 0 ? -1 : openat(directory, "leaf", flags, 0666);
}

// deep PATH LEVELS LENGTH: creates a deeply nested file with open_deep().
OPERATION(deep) {
    int file = open_deep(first, atoi(second), atoi(third), O_WRONLY | O_CREAT);
    return file < 0 || write(file, "deep", 4) < 0 ? -1 : close(file);
}

// read_deep PATH LEVELS LENGTH: opens the file that `deep` created.
OPERATION(read_deep) {
    return close_if_open(open_deep(first, atoi(second), atoi(third), O_RDONLY));
}

// fill_unlinked PATH MIB: creates and unlinks a file, and then writes MIB mebibytes to it.
OPERATION(fill_unlinked) {
    static char block[1 << 16];
    int file = open(first, O_WRONLY | O_CREAT, 0666);
    if (file < 0 || unlink(first))
        return -1;
    for (int left = atoi(second) * 16; left > 0; left--)
        if (write(file, block, sizeof(block)) < 0)
            return -1;
    return close(file);
}

#ifdef __wasi__
#include <wasi/api.h>

// preopen DESCRIPTOR: outputs the name of that preopened directory.
OPERATION(preopen) {
    __wasi_prestat_t status;
    errno = __wasi_fd_prestat_get(atoi(first), &status);
    if (errno)
        return -1;
    output[status.u.dir.pr_name_len] = 0;
    return -__wasi_fd_prestat_dir_name(atoi(first), (uint8_t *)output, status.u.dir.pr_name_len);
}
#endif

// File operations that WASI has too.
#include "probe.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

static int put(const char *path, int flags, const char *text) {
    int file = open(path, O_WRONLY | flags, 0666);
    if (file < 0 || write(file, text, strlen(text)) < 0)
        return -1;
    return close(file);
}

static int held = -1;

// Opens a file, and keeps it open.
OPERATION(hold) {
    return held = open(first, O_RDONLY);
}

// Shows the start of that file.
OPERATION(read_held) {
    char start[16] = {0};
    return pread(held, start, sizeof(start) - 1, 0) < 0 ? -1 : SHOW("%s", start);
}

// Shows the first line.
OPERATION(read) {
    int file = open(first, O_RDONLY);
    int length = file < 0 ? -1 : read(file, shown, sizeof(shown) - 1);
    if (length < 0)
        return -1;
    shown[length] = 0;
    shown[strcspn(shown, "\n")] = 0;
    return close(file);
}

OPERATION(open) {
    return closing(open(first, strcmp(second, "rw") ? O_RDONLY : O_RDWR));
}

OPERATION(write) {
    return put(first, 0, second);
}

OPERATION(create) {
    return put(first, O_CREAT | O_EXCL, second);
}

OPERATION(append) {
    return put(first, O_APPEND, second);
}

OPERATION(replace) {
    return put(first, O_TRUNC, second);
}

// Linux truncates even for an open that asks only to read.
OPERATION(read_truncating) {
    return closing(open(first, O_RDONLY | O_TRUNC));
}

OPERATION(truncate) {
    return truncate(first, 0);
}

OPERATION(touch) {
    struct timespec times[2] = {{1000, 0}, {1000, 0}};
    return utimensat(AT_FDCWD, first, times, 0);
}

// Shows how many names there are.
OPERATION(list) {
    DIR *folder = opendir(first);
    if (!folder)
        return -1;
    int names = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        names += entry->d_name[0] != '.';
    closedir(folder);
    return SHOW("%d", names);
}

OPERATION(stat) {
    struct stat status;
    return stat(first, &status);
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

// PATH LEVELS LENGTH. Makes directories within each other with names of that length, and a file in the last.
OPERATION(deep) {
    char name[256] = {0};
    memset(name, 'x', (unsigned char)atoi(third));
    int directory = mkdir(first, 0777) ? -1 : open(first, O_RDONLY | O_DIRECTORY);
    for (int left = atoi(second); directory >= 0 && left > 0; left--) {
        int outer = directory;
        if (mkdirat(outer, name, 0777))
            return -1;
        directory = openat(outer, name, O_RDONLY | O_DIRECTORY);
        close(outer);
    }
    int file = directory < 0 ? -1 : openat(directory, "leaf", O_WRONLY | O_CREAT, 0666);
    return file < 0 || write(file, "deep", 4) < 0 ? -1 : close(file) + close(directory);
}

// Writes that many MiB to a file that it has already deleted.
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

// Shows the name of the preopen with that descriptor.
OPERATION(preopen) {
    __wasi_prestat_t status;
    errno = __wasi_fd_prestat_get(atoi(first), &status);
    if (errno)
        return -1;
    shown[status.u.dir.pr_name_len] = 0;
    return -__wasi_fd_prestat_dir_name(atoi(first), (uint8_t *)shown, status.u.dir.pr_name_len);
}
#endif

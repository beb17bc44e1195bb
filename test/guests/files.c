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

// Opens the file `leaf` beneath that many directories with names of that length. With O_CREAT it
// makes them all.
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

// PATH LEVELS LENGTH. Makes such a file.
OPERATION(deep) {
    int file = open_deep(first, atoi(second), atoi(third), O_WRONLY | O_CREAT);
    return file < 0 || write(file, "deep", 4) < 0 ? -1 : close(file);
}

// The same arguments. Opens it.
OPERATION(read_deep) {
    return closing(open_deep(first, atoi(second), atoi(third), O_RDONLY));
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

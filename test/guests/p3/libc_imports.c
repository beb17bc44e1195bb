// The WASI 0.1 functions that wasi-libc imports, implemented on WASI 0.3. Linking this file makes
// the probe's ordinary C calls reach the 0.3 interfaces, for which Debian has no C library.
//
// Each file call is made directly from one of these functions. Their names start with two
// underscores, so audit records skip them and name the probe's own function.
#include "bindings.h"

#include <stdlib.h>
#include <wasi/api.h>

#define IMPORT(name) __imported_wasi_snapshot_preview1_##name
#define FIRST_PREOPEN 3

typedef struct {
    bool is_open, appends;
    filesystem_own_descriptor_t descriptor;
    uint64_t position;
    // Set only for a preopen.
    p3_string_t name;
} file_t;

static file_t *files;
static int file_count;
static filesystem_error_code_t error;

// The errno for `error`, in the order of the cases of `error-code`.
static int last_errno(void) {
#define E(name) __WASI_ERRNO_##name
    static const uint16_t numbers[] = {
        E(ACCES),    E(ALREADY),        E(BADF),   E(BUSY),       E(DEADLK),  E(DQUOT),
        E(EXIST),    E(FBIG),           E(ILSEQ),  E(INPROGRESS), E(INTR),    E(INVAL),
        E(IO),       E(ISDIR),          E(LOOP),   E(MLINK),      E(MSGSIZE), E(NAMETOOLONG),
        E(NODEV),    E(NOENT),          E(NOLCK),  E(NOMEM),      E(NOSPC),   E(NOTDIR),
        E(NOTEMPTY), E(NOTRECOVERABLE), E(NOTSUP), E(NOTTY),      E(NXIO),    E(OVERFLOW),
        E(PERM),     E(PIPE),           E(ROFS),   E(SPIPE),      E(TXTBSY),  E(XDEV),
        E(IO)};
    return numbers[error.tag];
}

static int errno_of(bool succeeded) {
    return succeeded ? 0 : last_errno();
}

// Waits for the future that says how a stream ended, and returns its errno.
static int errno_of_future(filesystem_future_result_void_error_code_t future) {
    filesystem_result_void_error_code_t result;
    finish_copy(future, filesystem_future_result_void_error_code_read(future, &result));
    filesystem_future_result_void_error_code_drop_readable(future);
    error = result.val.err;
    return errno_of(!result.is_err);
}

static int add_file(file_t file) {
    int fd = FIRST_PREOPEN;
    while (fd < file_count && files[fd].is_open)
        fd++;
    if (fd >= file_count)
        files = realloc(files, (file_count = fd + 1) * sizeof(*files));
    files[fd] = file;
    files[fd].is_open = true;
    return fd;
}

static bool is_file(int fd) {
    static bool has_preopens;
    if (!has_preopens) {
        wasi_filesystem_preopens_list_tuple2_own_descriptor_string_t list;
        wasi_filesystem_preopens_get_directories(&list);
        for (size_t index = 0; index < list.len; index++)
            add_file((file_t){.descriptor = list.ptr[index].f0, .name = list.ptr[index].f1});
        has_preopens = true;
    }
    return fd >= FIRST_PREOPEN && fd < file_count && files[fd].is_open;
}

// Traps if `fd` is not an open file, which is a mistake in the probe.
static filesystem_borrow_descriptor_t borrow(int fd) {
    if (!is_file(fd))
        abort();
    return filesystem_borrow_descriptor(files[fd].descriptor);
}

#define PATH(start, length) (&(p3_string_t){start, length})

// Copies `string` to `*end`, follows it with `terminator`, and advances `*end`.
static void append(char **end, p3_string_t string, char terminator) {
    memcpy(*end, string.ptr, string.len);
    *end += string.len;
    *(*end)++ = terminator;
}

int IMPORT(args_sizes_get)(size_t *count, size_t *bytes) {
    p3_list_string_t list;
    wasi_cli_environment_get_arguments(&list);
    *count = *bytes = list.len;
    for (size_t index = 0; index < list.len; index++)
        *bytes += list.ptr[index].len;
    return 0;
}

int IMPORT(args_get)(char **starts, char *buffer) {
    p3_list_string_t list;
    wasi_cli_environment_get_arguments(&list);
    for (size_t index = 0; index < list.len; index++) {
        starts[index] = buffer;
        append(&buffer, list.ptr[index], 0);
    }
    return 0;
}

int IMPORT(environ_sizes_get)(size_t *count, size_t *bytes) {
    p3_list_tuple2_string_string_t list;
    wasi_cli_environment_get_environment(&list);
    *count = list.len;
    *bytes = 2 * list.len;
    for (size_t index = 0; index < list.len; index++)
        *bytes += list.ptr[index].f0.len + list.ptr[index].f1.len;
    return 0;
}

int IMPORT(environ_get)(char **starts, char *buffer) {
    p3_list_tuple2_string_string_t list;
    wasi_cli_environment_get_environment(&list);
    for (size_t index = 0; index < list.len; index++) {
        starts[index] = buffer;
        append(&buffer, list.ptr[index].f0, '=');
        append(&buffer, list.ptr[index].f1, 0);
    }
    return 0;
}

void IMPORT(proc_exit)(int status) {
    wasi_cli_exit_exit_with_code(status);
}

int IMPORT(random_get)(uint8_t *buffer, size_t length) {
    while (length--)
        *buffer++ = wasi_random_random_get_random_u64();
    return 0;
}

// The probe only measures intervals, so every clock is the monotonic one.
int IMPORT(clock_time_get)(int clock, uint64_t precision, uint64_t *time) {
    *time = wasi_clocks_monotonic_clock_now();
    return 0;
}

// The probe only sleeps, for a relative time.
int IMPORT(poll_oneoff)(__wasi_subscription_t *wanted, __wasi_event_t *event, size_t count,
                        size_t *ready) {
    if (count != 1 || wanted->u.tag != __WASI_EVENTTYPE_CLOCK)
        return __WASI_ERRNO_NOTSUP;
    wasi_clocks_monotonic_clock_wait_for(wanted->u.u.clock.timeout);
    *event = (__wasi_event_t){.userdata = wanted->userdata, .type = __WASI_EVENTTYPE_CLOCK};
    *ready = 1;
    return 0;
}

int IMPORT(fd_prestat_get)(int fd, __wasi_prestat_t *status) {
    if (!is_file(fd) || !files[fd].name.len)
        return __WASI_ERRNO_BADF;
    *status = (__wasi_prestat_t){.u.dir.pr_name_len = files[fd].name.len};
    return 0;
}

int IMPORT(fd_prestat_dir_name)(int fd, uint8_t *name, size_t length) {
    memcpy(name, files[fd].name.ptr, length);
    return 0;
}

static bool is_terminal(int fd) {
    wasi_cli_terminal_stdin_own_terminal_input_t input;
    wasi_cli_terminal_stdout_own_terminal_output_t output;
    return fd == 0   ? wasi_cli_terminal_stdin_get_terminal_stdin(&input)
           : fd == 1 ? wasi_cli_terminal_stdout_get_terminal_stdout(&output)
                     : fd == 2 && wasi_cli_terminal_stderr_get_terminal_stderr(&output);
}

// wasi-libc uses this only to mask the rights of an open, and for isatty().
int IMPORT(fd_fdstat_get)(int fd, __wasi_fdstat_t *status) {
    *status = (__wasi_fdstat_t){.fs_rights_base = -1, .fs_rights_inheriting = -1};
    if (is_terminal(fd))
        *status = (__wasi_fdstat_t){.fs_filetype = __WASI_FILETYPE_CHARACTER_DEVICE};
    return 0;
}

int IMPORT(fd_fdstat_set_flags)(int fd, int flags) {
    if (is_file(fd))
        files[fd].appends = flags & __WASI_FDFLAGS_APPEND;
    return 0;
}

int IMPORT(fd_close)(int fd) {
    if (!is_file(fd))
        return __WASI_ERRNO_BADF;
    filesystem_descriptor_drop_own(files[fd].descriptor);
    files[fd].is_open = false;
    return 0;
}

int IMPORT(fd_seek)(int fd, int64_t offset, int whence, uint64_t *position) {
    if (!is_file(fd) || whence == __WASI_WHENCE_END)
        return __WASI_ERRNO_SPIPE;
    *position = files[fd].position = offset + (whence ? files[fd].position : 0);
    return 0;
}

// Like the other reads and writes, it uses only the first buffer that is not empty.
int IMPORT(fd_pread)(int fd, __wasi_iovec_t *buffers, size_t count, uint64_t offset,
                     size_t *length) {
    if (!is_file(fd))
        return __WASI_ERRNO_BADF;
    buffers += count > 1 && !buffers->buf_len;
    filesystem_tuple2_stream_u8_future_result_void_error_code_t opened;
    filesystem_method_descriptor_read_via_stream(borrow(fd), offset, &opened);
    *length = read_some(&(byte_stream_t){opened.f0}, buffers->buf, buffers->buf_len);
    http_stream_u8_drop_readable(opened.f0);
    return errno_of_future(opened.f1);
}

int IMPORT(fd_read)(int fd, __wasi_iovec_t *buffers, size_t count, size_t *length) {
    static byte_stream_t input;
    if (is_file(fd)) {
        int failure = IMPORT(fd_pread)(fd, buffers, count, files[fd].position, length);
        files[fd].position += *length;
        return failure;
    }
    if (fd != 0)
        return __WASI_ERRNO_BADF;
    if (!input.handle) {
        wasi_cli_stdin_tuple2_stream_u8_future_result_void_error_code_t opened;
        wasi_cli_stdin_read_via_stream(&opened);
        input.handle = opened.f0;
    }
    buffers += count > 1 && !buffers->buf_len;
    *length = read_some(&input, buffers->buf, buffers->buf_len);
    return 0;
}

int IMPORT(fd_pwrite)(int fd, __wasi_ciovec_t *buffers, size_t count, uint64_t offset,
                      size_t *length) {
    if (!is_file(fd))
        return __WASI_ERRNO_BADF;
    buffers += count > 1 && !buffers->buf_len;
    byte_stream_t writer = {0};
    http_stream_u8_t reader = http_stream_u8_new(&writer.handle);
    filesystem_future_result_void_error_code_t result =
        files[fd].appends
            ? filesystem_method_descriptor_append_via_stream(borrow(fd), reader)
            : filesystem_method_descriptor_write_via_stream(borrow(fd), reader, offset);
    *length = write_all(&writer, buffers->buf, buffers->buf_len);
    http_stream_u8_drop_writable(writer.handle);
    return errno_of_future(result);
}

int IMPORT(fd_write)(int fd, __wasi_ciovec_t *buffers, size_t count, size_t *length) {
    static byte_stream_t outputs[FIRST_PREOPEN];
    if (is_file(fd)) {
        int failure = IMPORT(fd_pwrite)(fd, buffers, count, files[fd].position, length);
        files[fd].position += *length;
        return failure;
    }
    if (fd != 1 && fd != 2)
        return __WASI_ERRNO_BADF;
    if (!outputs[fd].handle) {
        http_stream_u8_t reader = http_stream_u8_new(&outputs[fd].handle);
        (fd == 1 ? wasi_cli_stdout_write_via_stream : wasi_cli_stderr_write_via_stream)(reader);
    }
    buffers += count > 1 && !buffers->buf_len;
    *length = write_all(&outputs[fd], buffers->buf, buffers->buf_len);
    return outputs[fd].is_closed ? __WASI_ERRNO_PIPE : 0;
}

static __wasi_filetype_t file_type(filesystem_descriptor_type_t type) {
    static const __wasi_filetype_t types[] = {
        [FILESYSTEM_DESCRIPTOR_TYPE_CHARACTER_DEVICE] = __WASI_FILETYPE_CHARACTER_DEVICE,
        [FILESYSTEM_DESCRIPTOR_TYPE_DIRECTORY] = __WASI_FILETYPE_DIRECTORY,
        [FILESYSTEM_DESCRIPTOR_TYPE_SYMBOLIC_LINK] = __WASI_FILETYPE_SYMBOLIC_LINK,
        [FILESYSTEM_DESCRIPTOR_TYPE_REGULAR_FILE] = __WASI_FILETYPE_REGULAR_FILE,
        [FILESYSTEM_DESCRIPTOR_TYPE_OTHER] = __WASI_FILETYPE_UNKNOWN};
    return types[type.tag];
}

// Lists the directory from its start, and skips the first `cookie` entries.
int IMPORT(fd_readdir)(int fd, uint8_t *buffer, size_t size, uint64_t cookie, size_t *used) {
    filesystem_tuple2_stream_directory_entry_future_result_void_error_code_t opened;
    filesystem_method_descriptor_read_directory(borrow(fd), &opened);
    p3_waitable_status_t status = P3_WAITABLE_COMPLETED;
    *used = 0;
    for (uint64_t seen = 0; *used < size && P3_WAITABLE_STATE(status) != P3_WAITABLE_DROPPED;) {
        filesystem_directory_entry_t entry;
        status =
            finish_copy(opened.f0, filesystem_stream_directory_entry_read(opened.f0, &entry, 1));
        if (!P3_WAITABLE_COUNT(status))
            continue;
        struct {
            __wasi_dirent_t header;
            char name[256];
        } record = {{++seen, 1, entry.name.len, file_type(entry.type)}};
        memcpy(record.name, entry.name.ptr, entry.name.len);
        size_t length = seen > cookie ? sizeof(record.header) + entry.name.len : 0;
        length = length < size - *used ? length : size - *used;
        memcpy(buffer + *used, &record, length);
        *used += length;
        filesystem_directory_entry_free(&entry);
    }
    filesystem_stream_directory_entry_drop_readable(opened.f0);
    return errno_of_future(opened.f1);
}

static __wasi_filestat_t file_status(filesystem_descriptor_stat_t *status) {
    return (__wasi_filestat_t){.filetype = file_type(status->type),
                               .nlink = status->link_count,
                               .size = status->size,
                               .mtim =
                                   status->data_modification_timestamp.val.seconds * 1000000000};
}

int IMPORT(fd_filestat_get)(int fd, __wasi_filestat_t *out) {
    filesystem_descriptor_stat_t status;
    if (!filesystem_method_descriptor_stat(borrow(fd), &status, &error))
        return last_errno();
    *out = file_status(&status);
    return 0;
}

int IMPORT(path_filestat_get)(int fd, int lookup, uint8_t *path, size_t length,
                              __wasi_filestat_t *out) {
    filesystem_descriptor_stat_t status;
    if (!filesystem_method_descriptor_stat_at(borrow(fd), lookup, PATH(path, length), &status,
                                              &error))
        return last_errno();
    *out = file_status(&status);
    return 0;
}

int IMPORT(fd_filestat_set_size)(int fd, uint64_t size) {
    return errno_of(filesystem_method_descriptor_set_size(borrow(fd), size, &error));
}

// The probe always sets both times to given values.
#define TIME(nanoseconds)                                                                          \
    (&(filesystem_new_timestamp_t){FILESYSTEM_NEW_TIMESTAMP_TIMESTAMP,                             \
                                   {{nanoseconds / 1000000000, nanoseconds % 1000000000}}})

int IMPORT(fd_filestat_set_times)(int fd, uint64_t accessed, uint64_t modified, int which) {
    return errno_of(
        filesystem_method_descriptor_set_times(borrow(fd), TIME(accessed), TIME(modified), &error));
}

int IMPORT(path_filestat_set_times)(int fd, int lookup, uint8_t *path, size_t length,
                                    uint64_t accessed, uint64_t modified, int which) {
    return errno_of(filesystem_method_descriptor_set_times_at(
        borrow(fd), lookup, PATH(path, length), TIME(accessed), TIME(modified), &error));
}

// This call uses the asynchronous ABI, as Rust's bindings do. The others use the synchronous one.
int IMPORT(path_open)(int fd, int lookup, uint8_t *path, size_t length, int how, uint64_t rights,
                      uint64_t inherited, int flags, int *opened) {
    filesystem_descriptor_flags_t access =
        (rights & __WASI_RIGHTS_FD_READ ? FILESYSTEM_DESCRIPTOR_FLAGS_READ : 0) |
        (rights & __WASI_RIGHTS_FD_WRITE ? FILESYSTEM_DESCRIPTOR_FLAGS_WRITE : 0);
    filesystem_method_descriptor_open_at_args_t arguments = {
        borrow(fd), lookup, {path, length}, how, access};
    filesystem_result_own_descriptor_error_code_t result;
    finish_call(filesystem_method_descriptor_open_at(&arguments, &result));
    if (result.is_err) {
        error = result.val.err;
        return last_errno();
    }
    *opened =
        add_file((file_t){.descriptor = result.val.ok, .appends = flags & __WASI_FDFLAGS_APPEND});
    return 0;
}

int IMPORT(path_readlink)(int fd, uint8_t *path, size_t length, uint8_t *buffer, size_t size,
                          size_t *used) {
    p3_string_t target;
    if (!filesystem_method_descriptor_readlink_at(borrow(fd), PATH(path, length), &target, &error))
        return last_errno();
    memcpy(buffer, target.ptr, *used = target.len < size ? target.len : size);
    return 0;
}

int IMPORT(path_create_directory)(int fd, uint8_t *path, size_t length) {
    return errno_of(
        filesystem_method_descriptor_create_directory_at(borrow(fd), PATH(path, length), &error));
}

int IMPORT(path_remove_directory)(int fd, uint8_t *path, size_t length) {
    return errno_of(
        filesystem_method_descriptor_remove_directory_at(borrow(fd), PATH(path, length), &error));
}

int IMPORT(path_unlink_file)(int fd, uint8_t *path, size_t length) {
    return errno_of(
        filesystem_method_descriptor_unlink_file_at(borrow(fd), PATH(path, length), &error));
}

int IMPORT(path_symlink)(uint8_t *target, size_t target_length, int fd, uint8_t *path,
                         size_t length) {
    return errno_of(filesystem_method_descriptor_symlink_at(borrow(fd), PATH(target, target_length),
                                                            PATH(path, length), &error));
}

int IMPORT(path_link)(int fd, int lookup, uint8_t *path, size_t length, int to_fd, uint8_t *to,
                      size_t to_length) {
    return errno_of(filesystem_method_descriptor_link_at(
        borrow(fd), lookup, PATH(path, length), borrow(to_fd), PATH(to, to_length), &error));
}

int IMPORT(path_rename)(int fd, uint8_t *path, size_t length, int to_fd, uint8_t *to,
                        size_t to_length) {
    return errno_of(filesystem_method_descriptor_rename_at(
        borrow(fd), PATH(path, length), borrow(to_fd), PATH(to, to_length), &error));
}

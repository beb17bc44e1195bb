// Operations that only the native probe has, on files, on its own process and on the kernel.
#include "probe.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/bpf.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#define APPEND_OVERRIDE 0x20
#define RANDOM_ENTROPY_COUNT 0x80045200

// Waits for a child whose exit status is an errno.
static int wait_for_errno(pid_t child) {
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        return -1;
    errno = WEXITSTATUS(status);
    return status ? -1 : 0;
}

// Runs another probe.
OPERATION(execute) {
    pid_t child = fork();
    if (!child) {
        execl(first, first, "exit 0", NULL);
        _exit(errno);
    }
    return wait_for_errno(child);
}

// mknod PATH p|s|c|b [MAJOR:MINOR]
OPERATION(mknod) {
    unsigned major = 1, minor = 3;
    sscanf(third, "%u:%u", &major, &minor);
    mode_t type = *second == 'p'   ? S_IFIFO
                  : *second == 's' ? S_IFSOCK
                  : *second == 'c' ? S_IFCHR
                                   : S_IFBLK;
    return mknod(first, type | 0666, makedev(major, minor));
}

OPERATION(chmod) {
    return chmod(first, 0777);
}

// Makes an ioctl that only a random device supports.
OPERATION(ioctl) {
    int bits, device = open(first, O_RDONLY);
    return device < 0 ? -1 : ioctl(device, RANDOM_ENTROPY_COUNT, &bits);
}

// tamper PATH METHOD: opens a file for appending, and then tries to change its existing data.
OPERATION(tamper) {
    int file = open(first, O_RDWR | O_APPEND);
    struct iovec text = {"X", 1};
    if (file < 0)
        return OUTPUT("unopened");
    if (!strcmp(second, "fcntl"))
        return fcntl(file, F_SETFL, 0);
    if (!strcmp(second, "ftruncate"))
        return ftruncate(file, 0);
    if (!strcmp(second, "punch"))
        return fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1);
    if (!strcmp(second, "mmap"))
        return mmap(NULL, 1, PROT_READ, MAP_SHARED, file, 0) == MAP_FAILED ? -1 : 0;
    return pwritev2(file, &text, 1, 0, APPEND_OVERRIDE);
}

OPERATION(id) {
    gid_t groups[8] = {0};
    int count = getgroups(8, groups);
    return OUTPUT("%d:%d+%d", getuid(), getgid(), count ? groups[count - 1] : -1);
}

OPERATION(cwd) {
    return getcwd(output, sizeof(output)) ? 0 : -1;
}

OPERATION(nofile) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) ?: OUTPUT("%ld", limit.rlim_cur);
}

// Outputs the number of open descriptors.
OPERATION(descriptors) {
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++)
        count += fcntl(descriptor, F_GETFD) >= 0;
    return OUTPUT("%d", count);
}

OPERATION(winsize) {
    struct winsize size;
    return ioctl(0, TIOCGWINSZ, &size) ?: OUTPUT("%dx%d", size.ws_col, size.ws_row);
}

// Outputs the lower 32 bits of the permitted capability set.
OPERATION(capabilities) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    return syscall(SYS_capget, &header, sets) ?: OUTPUT("%x", sets[0].permitted);
}

// Makes a call that the default seccomp profiles deny and that needs no capability.
OPERATION(keyctl) {
    return syscall(SYS_keyctl, 0, -2, 1) < 0 && errno != ENOKEY ? -1 : 0;
}

OPERATION(io_uring) {
    char parameters[120] = {0};
    return close_if_open(syscall(SYS_io_uring_setup, 1, parameters));
}

// Outputs the name of the first network interface.
OPERATION(interfaces) {
    struct ifaddrs *list;
    return getifaddrs(&list) ?: OUTPUT("%s", list->ifa_name);
}

// Installs a seccomp filter that allows everything and has a listener.
OPERATION(listen_to_seccomp) {
    struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    struct sock_fprog program = {1, &allow};
    return close_if_open(
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
}

// redirect INPUT OUTPUT: takes further operations from one FIFO, and answers them on another.
OPERATION(redirect) {
    return dup2(open(first, O_RDONLY), 0) < 0 ? -1 : dup2(open(second, O_WRONLY), 1);
}

// Creates a BPF array map.
OPERATION(bpf) {
    unsigned attributes[8] = {2, 4, 4, 1};
    return close_if_open(syscall(SYS_bpf, 0, attributes, sizeof(attributes)));
}

// The data is not a kernel module, so ENOEXEC means that the call itself was permitted.
OPERATION(load_module) {
    return syscall(SYS_init_module, output, sizeof(output), "") && errno != ENOEXEC ? -1 : 0;
}

OPERATION(mount) {
    return mount("none", first, "tmpfs", 0, NULL);
}

OPERATION(unmount) {
    return umount2(first, MNT_DETACH);
}

OPERATION(remount) {
    unsigned long long writable[4] = {0, MS_RDONLY};
    return mount(NULL, first, NULL, MS_REMOUNT | MS_BIND, NULL) &&
                   syscall(SYS_mount_setattr, AT_FDCWD, first, 0, writable, sizeof(writable))
               ? -1
               : 0;
}

OPERATION(unshare) {
    pid_t child = fork();
    if (!child)
        _exit(unshare(strcmp(first, "user") ? CLONE_NEWNS : CLONE_NEWUSER) ? errno : 0);
    return wait_for_errno(child);
}

// Forks a child that sleeps forever, and outputs its pid.
OPERATION(fork) {
    pid_t child = fork();
    while (!child)
        pause();
    return child < 0 ? -1 : OUTPUT("%d", child);
}

// Outputs the id of the newest BPF link. The kernel numbers links in order of creation.
OPERATION(last_link) {
    union bpf_attr query = {0};
    while (!syscall(SYS_bpf, BPF_LINK_GET_NEXT_ID, &query, sizeof(query)))
        query = (union bpf_attr){.start_id = query.next_id};
    return OUTPUT("%u", query.start_id);
}

OPERATION(share_memory) {
    return mmap(NULL, 1, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) == MAP_FAILED ? -1 : 0;
}

// Outputs how many Landlock rulesets restrict the process, by adding rulesets until it reaches the
// kernel's limit of 16.
OPERATION(rulesets) {
    unsigned long long handled = 1;
    int ruleset = syscall(SYS_landlock_create_ruleset, &handled, sizeof(handled), 0), count = 16;
    while (ruleset >= 0 && !syscall(SYS_landlock_restrict_self, ruleset, 0))
        count--;
    return errno == E2BIG ? OUTPUT("%d", count) : -1;
}

#ifdef __x86_64__
#define SYSCALL_INSTRUCTION 0x050f
#define SYSCALL_INSTRUCTION_SIZE 2

// Attaches to a thread, and stops it at a moment when it is inside a system call.
static int stop_in_system_call(pid_t thread, struct user_regs_struct *registers) {
    if (ptrace(PTRACE_SEIZE, thread, 0, 0))
        return -1;
    for (;; usleep(1000)) {
        if (ptrace(PTRACE_INTERRUPT, thread, 0, 0) || waitpid(thread, NULL, __WALL) < 0 ||
            ptrace(PTRACE_GETREGS, thread, 0, registers))
            return -1;
        // The kernel may already have moved `rip` back in order to restart the call.
        long code = ptrace(PTRACE_PEEKTEXT, thread, registers->rip - SYSCALL_INSTRUCTION_SIZE, 0);
        if ((long)registers->orig_rax >= 0 && (code & 0xffff) == SYSCALL_INSTRUCTION)
            return 0;
        if (ptrace(PTRACE_CONT, thread, 0, 0))
            return -1;
    }
}

// open_in_thread THREAD PATH: makes a thread of another process open a file and then resume.
// Landlock restricts each thread separately, and /proc does not show whether a thread is
// restricted.
OPERATION(open_in_thread) {
    pid_t thread = atoi(first);
    struct user_regs_struct saved, call;
    if (stop_in_system_call(thread, &saved))
        return -1;
    // The path goes into the unused part of the thread's stack, past the red zone.
    struct iovec local = {second, strlen(second) + 1};
    struct iovec remote = {(void *)(saved.rsp - 128 - local.iov_len), local.iov_len};
    call = saved;
    call.rip -= SYSCALL_INSTRUCTION_SIZE;
    // This keeps the kernel from restarting the interrupted call instead of the injected one.
    call.orig_rax = -1;
    call.rax = SYS_openat;
    call.rdi = AT_FDCWD;
    call.rsi = (unsigned long)remote.iov_base;
    call.rdx = O_RDONLY;
    if (process_vm_writev(thread, &local, 1, &remote, 1, 0) < 0 ||
        ptrace(PTRACE_SETREGS, thread, 0, &call))
        return -1;
    // The thread can stop for another reason before it has executed the instruction. `rax` would
    // then still be the number of the call, and look like a descriptor.
    while (call.rip == saved.rip - SYSCALL_INSTRUCTION_SIZE)
        if (ptrace(PTRACE_SINGLESTEP, thread, 0, 0) || waitpid(thread, NULL, __WALL) < 0 ||
            ptrace(PTRACE_GETREGS, thread, 0, &call))
            return -1;
    if (ptrace(PTRACE_SETREGS, thread, 0, &saved) || ptrace(PTRACE_DETACH, thread, 0, 0))
        return -1;
    if (call.orig_rax != SYS_openat)
        return errno = EPROTO, -1;
    errno = -call.rax;
    return (long)call.rax < 0 ? -1 : 0;
}
#endif

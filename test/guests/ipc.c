// IPC operations of the native probe. The objects that it creates stay open until it exits.
#include "probe.h"

#include <fcntl.h>
#include <mqueue.h>
#include <signal.h>
#include <stddef.h>
#include <sys/msg.h>
#include <sys/ptrace.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// Serves or connects to the unix socket `name`, which is abstract if it starts with @. A non-empty
// `type` selects a datagram socket.
static int unix_socket(char *name, const char *type, int serve) {
    struct sockaddr_un address = {AF_UNIX};
    strcpy(address.sun_path, name);
    if (*name == '@')
        address.sun_path[0] = 0;
    struct sockaddr *named = (void *)&address;
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + strlen(name);
    int sock = socket(AF_UNIX, *type ? SOCK_DGRAM : SOCK_STREAM, 0);
    if (sock < 0)
        return -1;
    if (serve)
        return bind(sock, named, length) ?: *type ? 0 : listen(sock, 16);
    return *type ? sendto(sock, "x", 1, 0, named, length) : connect(sock, named, length);
}

OPERATION(unix_serve) {
    return unix_socket(first, second, 1);
}

OPERATION(unix_reach) {
    return unix_socket(first, second, 0);
}

OPERATION(pid) {
    return OUTPUT("%d", getpid());
}

// kill PID SIGNAL
OPERATION(kill) {
    return kill(atoi(first), atoi(second));
}

OPERATION(ignore) {
    return signal(atoi(first), SIG_IGN) == SIG_ERR ? -1 : 0;
}

// set_owner PID: uses F_SETOWN to ask the kernel to signal PID on behalf of this process.
OPERATION(set_owner) {
    int ends[2];
    return pipe(ends) ?: fcntl(ends[0], F_SETOWN, atoi(first));
}

OPERATION(ptrace) {
    return ptrace(PTRACE_SEIZE, atoi(first), 0, 0);
}

// sysv_get msg|sem|shm KEY [create]: outputs the object's id.
OPERATION(sysv_get) {
    int key = atoi(second), flags = 0666 | (*third ? IPC_CREAT | IPC_EXCL : 0);
    int id = !strcmp(first, "msg")   ? msgget(key, flags)
             : !strcmp(first, "sem") ? semget(key, 1, flags)
                                     : shmget(key, 4096, flags);
    return id < 0 ? -1 : OUTPUT("%d", id);
}

// sysv_remove msg|sem|shm ID
OPERATION(sysv_remove) {
    int id = atoi(second);
    return !strcmp(first, "msg")   ? msgctl(id, IPC_RMID, NULL)
           : !strcmp(first, "sem") ? semctl(id, 0, IPC_RMID)
                                   : shmctl(id, IPC_RMID, NULL);
}

// mq_open NAME [create]
OPERATION(mq_open) {
    return close_if_open(mq_open(first, O_RDWR | (*second ? O_CREAT : 0), 0666, NULL));
}

OPERATION(mq_unlink) {
    return mq_unlink(first);
}

// Network operations of the native probe. Most take tcp|udp and ADDRESS:PORT.
#include "probe.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#define MPTCP 262

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static union address address;
static socklen_t length;

// Sets `address`, and returns a socket for it.
static int socket_for(const char *protocol, char *text) {
    char *colon = strrchr(text, ':');
    memset(&address, 0, sizeof(address));
    address.v4.sin_port = htons(atoi(colon + 1));
    if (*text == '[') {
        colon[-1] = 0;
        address.any.sa_family = AF_INET6;
        length = sizeof(address.v6);
        inet_pton(AF_INET6, text + 1, &address.v6.sin6_addr);
    } else {
        *colon = 0;
        address.any.sa_family = AF_INET;
        length = sizeof(address.v4);
        inet_pton(AF_INET, text, &address.v4.sin_addr);
    }
    int type = strcmp(protocol, "udp") ? SOCK_STREAM : SOCK_DGRAM;
    return socket(address.any.sa_family, type, strcmp(protocol, "mptcp") ? 0 : MPTCP);
}

static int finish(int own, int result) {
    int error = errno;
    closing(own);
    errno = error;
    return result;
}

OPERATION(connect) {
    int own = socket_for(first, second);
    return finish(own, own < 0 ? own : connect(own, &address.any, length));
}

// With "unspec" last, the address has no family.
OPERATION(send) {
    int own = socket_for(first, second);
    if (!strcmp(third, "unspec"))
        address.any.sa_family = AF_UNSPEC;
    int flags = strcmp(first, "udp") ? MSG_FASTOPEN : 0;
    return finish(own, own < 0 ? own : sendto(own, "x", 1, flags, &address.any, length));
}

OPERATION(bind) {
    int own = socket_for(first, second);
    return finish(own, own < 0 ? own : bind(own, &address.any, length));
}

// With "unbound" last, it does not bind first.
OPERATION(listen) {
    int own = socket_for(first, second);
    int failed = own < 0 || (strcmp(third, "unbound") && bind(own, &address.any, length));
    return finish(own, failed ? -1 : listen(own, 1));
}

// ADDRESS:PORT. Binds a TCP socket, even to an address that is foreign or in use, and keeps it.
// Shows its descriptor and the port that it got.
OPERATION(bind_and_keep) {
    int on = 1, kept = socket_for("tcp", first);
    if (kept < 0 || setsockopt(kept, IPPROTO_IP, IP_FREEBIND, &on, sizeof(on)) ||
        setsockopt(kept, SOL_SOCKET, SO_REUSEPORT, &on, sizeof(on)) ||
        bind(kept, &address.any, length) || getsockname(kept, &address.any, &length))
        return finish(kept, -1);
    return SHOW("%d %d", kept, ntohs(address.v4.sin_port));
}

// DESCRIPTOR
OPERATION(listen_on) {
    return listen(atoi(first), 1);
}

// FAMILY TYPE PROTOCOL, as numbers.
OPERATION(socket) {
    return closing(socket(atoi(first), atoi(second), atoi(third)));
}

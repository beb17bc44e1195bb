// Times system calls for hack/bpf-cost.
#include "probe.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#define CALLS 200
#define ROUNDS 15

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

// Opens a TCP connection that nothing listens for.
static int get_refused(struct sockaddr *peer, socklen_t size) {
    int sock = socket(AF_INET, SOCK_STREAM, 0);
    int is_refused = connect(sock, peer, size) < 0 && errno == ECONNREFUSED;
    return close(sock) == 0 && is_refused ? 0 : -1;
}

// cost open|connect|send|tcp: outputs the nanoseconds per call in the fastest round.
OPERATION(cost) {
    struct sockaddr_in address = {AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *peer = (void *)&address;
    int sock = socket(AF_INET, SOCK_DGRAM, 0);
    long minimum = -1;
    for (int round = 0; round < ROUNDS; round++) {
        long start = now();
        for (int call = 0; call < CALLS; call++) {
            int result = *first == 'o'   ? close_if_open(open("/etc/passwd", O_RDONLY))
                         : *first == 'c' ? connect(sock, peer, sizeof(address))
                         : *first == 't' ? get_refused(peer, sizeof(address))
                                         : sendto(sock, "x", 1, 0, peer, sizeof(address));
            if (result < 0)
                return -1;
        }
        long elapsed = (now() - start) / CALLS;
        minimum = minimum < 0 || elapsed < minimum ? elapsed : minimum;
    }
    close(sock);
    return OUTPUT("%ld", minimum);
}

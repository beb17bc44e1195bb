// Times calls, for hack/bpf-cost.
#include "probe.h"

#include <arpa/inet.h>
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

// open|connect|send. Shows the nanoseconds of one call, in the round that was disturbed least.
OPERATION(cost) {
    struct sockaddr_in address = {AF_INET, htons(9), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *peer = (void *)&address;
    int own = socket(AF_INET, SOCK_DGRAM, 0);
    long least = -1;
    for (int round = 0; round < ROUNDS; round++) {
        long start = now();
        for (int call = 0; call < CALLS; call++) {
            int result = *first == 'o'   ? closing(open("/etc/passwd", O_RDONLY))
                         : *first == 'c' ? connect(own, peer, sizeof(address))
                                         : sendto(own, "x", 1, 0, peer, sizeof(address));
            if (result < 0)
                return -1;
        }
        long spent = (now() - start) / CALLS;
        least = least < 0 || spent < least ? spent : least;
    }
    close(own);
    return SHOW("%ld", least);
}

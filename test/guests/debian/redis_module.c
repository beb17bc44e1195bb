// A Redis module that stands for an exploit of Redis. It adds the command `attempt KIND ARGUMENT`.
// Debian ships no redismodule.h, so the few functions that it calls are declared here.
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef int command(void *context, void **arguments, int count);

static const char *(*string_of)(void *string, size_t *length);
static int (*reply)(void *context, const char *text);

static int attempt(void *context, void **arguments, int count) {
    const char *kind = string_of(arguments[1], NULL), *argument = string_of(arguments[2], NULL);
    char line[64] = "";
    if (!strcmp(kind, "connect")) {
        struct sockaddr_in peer = {AF_INET, htons(atoi(argument)), {htonl(INADDR_LOOPBACK)}};
        int sock = socket(AF_INET, SOCK_STREAM, 0);
        int failed = connect(sock, (void *)&peer, sizeof(peer));
        close(sock);
        return reply(context, failed ? "failed" : "connected");
    }
    int is_shell = !strcmp(kind, "shell");
    FILE *stream = is_shell ? popen("echo $((6 * 7))", "r") : fopen(argument, "r");
    if (stream && fgets(line, sizeof(line), stream))
        line[strcspn(line, "\n")] = 0;
    if (stream)
        is_shell ? pclose(stream) : fclose(stream);
    return reply(context, line);
}

int RedisModule_OnLoad(void **context, void **arguments, int count) {
    int (*find)(const char *name, void *function) = context[0];
    void (*describe)(void *context, const char *name, int version, int api_version);
    int (*create)(void *context, const char *name, command *run, const char *flags, int, int, int);
    find("RedisModule_SetModuleAttribs", &describe);
    find("RedisModule_CreateCommand", &create);
    find("RedisModule_StringPtrLen", &string_of);
    find("RedisModule_ReplyWithSimpleString", &reply);
    describe(context, "attempt", 1, 1);
    return create(context, "attempt", attempt, "", 0, 0, 0);
}

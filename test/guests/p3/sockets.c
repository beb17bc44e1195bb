// The probe's socket operations on WASI 0.3. They take the same arguments as the native ones.
#include "../probe.h"

#include "bindings.h"

#include <arpa/inet.h>

static sockets_ip_socket_address_t address;
static sockets_error_code_t error;

static int fail(void) {
    errno = error.tag == SOCKETS_ERROR_CODE_ACCESS_DENIED        ? EACCES
            : error.tag == SOCKETS_ERROR_CODE_CONNECTION_REFUSED ? ECONNREFUSED
                                                                 : EIO;
    return -1;
}

// Sets `address` from HOST:PORT, and returns its family.
static int parse_address(char *text) {
    char *colon = strrchr(text, ':');
    address = (sockets_ip_socket_address_t){.tag = *text == '['};
    colon[-address.tag] = 0;
    if (!address.tag) {
        address.val.ipv4.port = atoi(colon + 1);
        inet_pton(AF_INET, text, &address.val.ipv4.address);
        return address.tag;
    }
    uint16_t groups[8];
    inet_pton(AF_INET6, text + 1, groups);
    for (int index = 0; index < 8; index++)
        groups[index] = ntohs(groups[index]);
    memcpy(&address.val.ipv6.address, groups, sizeof(groups));
    address.val.ipv6.port = atoi(colon + 1);
    return address.tag;
}

enum step { CONNECT, BIND, LISTEN };

static int tcp(char *text, enum step step) {
    sockets_own_tcp_socket_t owned;
    if (!sockets_static_tcp_socket_create(parse_address(text), &owned, &error))
        return fail();
    sockets_borrow_tcp_socket_t socket = sockets_borrow_tcp_socket(owned);
    if (step == CONNECT)
        return sockets_method_tcp_socket_connect(socket, &address, &error) ? 0 : fail();
    bool succeeded = sockets_method_tcp_socket_bind(socket, &address, &error);
    if (succeeded && step == LISTEN) {
        sockets_stream_own_tcp_socket_t connections;
        if ((succeeded = sockets_method_tcp_socket_listen(socket, &connections, &error)))
            sockets_stream_own_tcp_socket_drop_readable(connections);
    }
    sockets_tcp_socket_drop_own(owned);
    return succeeded ? 0 : fail();
}

static int udp(char *text, enum step step) {
    sockets_own_udp_socket_t owned;
    if (!sockets_static_udp_socket_create(parse_address(text), &owned, &error))
        return fail();
    sockets_borrow_udp_socket_t socket = sockets_borrow_udp_socket(owned);
    p3_list_u8_t datagram = {(uint8_t *)"x", 1};
    bool succeeded = step == BIND
                         ? sockets_method_udp_socket_bind(socket, &address, &error)
                         : sockets_method_udp_socket_send(socket, &datagram, &address, &error);
    sockets_udp_socket_drop_own(owned);
    return succeeded ? 0 : fail();
}

OPERATION(connect) {
    return tcp(second, CONNECT);
}

OPERATION(send) {
    return udp(second, CONNECT);
}

OPERATION(bind) {
    return (strcmp(first, "udp") ? tcp : udp)(second, BIND);
}

OPERATION(listen) {
    return tcp(second, LISTEN);
}

// Outputs the first address of a host name.
OPERATION(lookup) {
    p3_string_t name = string_of(first);
    lookup_list_ip_address_t found;
    lookup_error_code_t failure;
    if (!lookup_resolve_addresses(&name, &found, &failure)) {
        errno = failure.tag == LOOKUP_ERROR_CODE_ACCESS_DENIED       ? EACCES
                : failure.tag == LOOKUP_ERROR_CODE_NAME_UNRESOLVABLE ? ENOENT
                                                                     : EIO;
        return -1;
    }
    if (found.ptr->tag)
        return OUTPUT("IPv6");
    return inet_ntop(AF_INET, &found.ptr->val.ipv4, output, sizeof(output)) ? 0 : -1;
}

// Network operations of the component probe, which mirror those in sockets_linux.c.
#include "probe.h"

#include "bindings.h"

#include <arpa/inet.h>

typedef wasi_sockets_network_ip_socket_address_t address_t;
typedef wasi_sockets_network_error_code_t code_t;

static address_t address;
static code_t code;

static int fail(void) {
    errno = code == WASI_SOCKETS_NETWORK_ERROR_CODE_ACCESS_DENIED        ? EACCES
            : code == WASI_SOCKETS_NETWORK_ERROR_CODE_CONNECTION_REFUSED ? ECONNREFUSED
            : code == WASI_SOCKETS_NETWORK_ERROR_CODE_NAME_UNRESOLVABLE  ? ENOENT
                                                                         : EIO;
    return -1;
}

static wasi_sockets_network_borrow_network_t network(void) {
    return wasi_sockets_network_borrow_network(wasi_sockets_instance_network_instance_network());
}

static void await(wasi_io_poll_own_pollable_t ready) {
    wasi_io_poll_method_pollable_block(wasi_io_poll_borrow_pollable(ready));
    wasi_io_poll_pollable_drop_own(ready);
}

// Parses `text` into the global `address`, and returns its family.
static int parse(char *text) {
    char *colon = strrchr(text, ':');
    address = (address_t){.tag = *text == '['};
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
    wasi_sockets_tcp_own_tcp_socket_t owned;
    if (!wasi_sockets_tcp_create_socket_create_tcp_socket(parse(text), &owned, &code))
        return fail();
    wasi_sockets_tcp_borrow_tcp_socket_t sock = wasi_sockets_tcp_borrow_tcp_socket(owned);
    if (step == CONNECT) {
        wasi_sockets_tcp_tuple2_own_input_stream_own_output_stream_t streams;
        if (!wasi_sockets_tcp_method_tcp_socket_start_connect(sock, network(), &address, &code))
            return fail();
        await(wasi_sockets_tcp_method_tcp_socket_subscribe(sock));
        return wasi_sockets_tcp_method_tcp_socket_finish_connect(sock, &streams, &code) ? 0
                                                                                        : fail();
    }
    bool done = wasi_sockets_tcp_method_tcp_socket_start_bind(sock, network(), &address, &code) &&
                wasi_sockets_tcp_method_tcp_socket_finish_bind(sock, &code);
    if (done && step == LISTEN)
        done = wasi_sockets_tcp_method_tcp_socket_start_listen(sock, &code) &&
               wasi_sockets_tcp_method_tcp_socket_finish_listen(sock, &code);
    wasi_sockets_tcp_tcp_socket_drop_own(owned);
    return done ? 0 : fail();
}

static int udp(char *text, enum step step) {
    wasi_sockets_udp_own_udp_socket_t owned;
    if (!wasi_sockets_udp_create_socket_create_udp_socket(parse(text), &owned, &code))
        return fail();
    wasi_sockets_udp_borrow_udp_socket_t sock = wasi_sockets_udp_borrow_udp_socket(owned);
    address_t local = step == BIND ? address : (address_t){.tag = address.tag};
    if (!wasi_sockets_udp_method_udp_socket_start_bind(sock, network(), &local, &code) ||
        !wasi_sockets_udp_method_udp_socket_finish_bind(sock, &code))
        return fail();
    if (step == BIND) {
        wasi_sockets_udp_udp_socket_drop_own(owned);
        return 0;
    }

    wasi_sockets_udp_tuple2_own_incoming_datagram_stream_own_outgoing_datagram_stream_t streams;
    if (!wasi_sockets_udp_method_udp_socket_stream(sock, NULL, &streams, &code))
        return fail();
    wasi_sockets_udp_borrow_outgoing_datagram_stream_t out =
        wasi_sockets_udp_borrow_outgoing_datagram_stream(streams.f1);
    wasi_sockets_udp_outgoing_datagram_t datagram = {{(uint8_t *)"x", 1}, {true, address}};
    wasi_sockets_udp_list_outgoing_datagram_t list = {&datagram, 1};
    uint64_t count;
    await(wasi_sockets_udp_method_outgoing_datagram_stream_subscribe(out));
    return wasi_sockets_udp_method_outgoing_datagram_stream_check_send(out, &count, &code) &&
                   wasi_sockets_udp_method_outgoing_datagram_stream_send(out, &list, &count, &code)
               ? 0
               : fail();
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
    text_t name = {(uint8_t *)first, strlen(first)};
    wasi_sockets_ip_name_lookup_own_resolve_address_stream_t owned;
    if (!wasi_sockets_ip_name_lookup_resolve_addresses(network(), &name, &owned, &code))
        return fail();
    wasi_sockets_ip_name_lookup_borrow_resolve_address_stream_t stream =
        wasi_sockets_ip_name_lookup_borrow_resolve_address_stream(owned);
    await(wasi_sockets_ip_name_lookup_method_resolve_address_stream_subscribe(stream));
    wasi_sockets_ip_name_lookup_option_ip_address_t found;
    if (!wasi_sockets_ip_name_lookup_method_resolve_address_stream_resolve_next_address(
            stream, &found, &code))
        return fail();
    if (found.val.tag)
        return OUTPUT("IPv6");
    return inet_ntop(AF_INET, &found.val.val.ipv4, output, sizeof(output)) ? 0 : -1;
}

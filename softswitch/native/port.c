#define _GNU_SOURCE
#include "port.h"

#include <errno.h>
#include <netinet/udp.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "program.h"

#ifndef UDP_SEGMENT /* glibc 2.28 has neither */
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

struct segment_option {
    _Alignas(struct cmsghdr) uint8_t bytes[CMSG_SPACE(sizeof(int))];
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum { IPV4_IN_OUTER = OUTER_SIZE - INNER_SIZE, DIVERTED_BYTES = 64 };

static void to_outer(uint8_t *outer, const union socket_address *address)
{
    if (address->any.sa_family == AF_INET6) {
        memcpy(outer, &address->v6.sin6_addr, 16);
        memcpy(outer + 16, &address->v6.sin6_port, 2);
    } else {
        memcpy(outer, (const uint8_t[IPV4_IN_OUTER]){[10] = 0xff, 0xff}, IPV4_IN_OUTER);
        memcpy(outer + IPV4_IN_OUTER, &address->v4.sin_addr, 4);
        memcpy(outer + 16, &address->v4.sin_port, 2);
    }
}

static union socket_address from_outer(const uint8_t *outer, sa_family_t family)
{
    union socket_address address = {.v6 = {.sin6_family = family}};
    if (family == AF_INET6) {
        memcpy(&address.v6.sin6_addr, outer, 16);
        memcpy(&address.v6.sin6_port, outer + 16, 2);
    } else {
        memcpy(&address.v4.sin_addr, outer + IPV4_IN_OUTER, 4);
        memcpy(&address.v4.sin_port, outer + 16, 2);
    }
    return address;
}

void port_identify(struct port *port)
{
    union socket_address own = {0};
    uint8_t outer[OUTER_SIZE];
    getsockname(port->config.socket, &own.any, &(socklen_t){sizeof own});
    to_outer(outer, &own);
    port->family = own.any.sa_family;
    memcpy(port->address, outer + IPV4_IN_OUTER, INNER_SIZE);
}

/* The length of the datagrams in a batch, or 0 for a single one. */
static uint32_t segment_size(struct msghdr *message)
{
    struct cmsghdr *option = CMSG_FIRSTHDR(message);
    int segment = 0;
    if (option && option->cmsg_level == SOL_UDP && option->cmsg_type == UDP_GRO)
        memcpy(&segment, CMSG_DATA(option), sizeof segment);
    return segment;
}

/* Hands over the sender, and a datagram's size and first bytes. A full queue loses it. */
static void divert(struct port *port, const uint8_t *outer, const uint8_t *data, uint32_t size)
{
    uint8_t record[OUTER_SIZE + 4 + DIVERTED_BYTES];
    uint32_t kept = size < DIVERTED_BYTES ? size : DIVERTED_BYTES;
    memcpy(record, outer, OUTER_SIZE);
    store(record + OUTER_SIZE, 4, size);
    memcpy(record + OUTER_SIZE + 4, data, kept);
    if (send(port->diverted, record, OUTER_SIZE + 4 + kept, MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        port->counts.dropped++;
}

static bool is_marked(const uint8_t *data, uint32_t size)
{
    return size >= sizeof BINDING_MARK - 1 && !memcmp(data, BINDING_MARK, sizeof BINDING_MARK - 1);
}

/* The sender's inner address, or NULL if nothing is left for the program. The kernel may have
 * joined a short message about the binding to the end of a batch, which `size` then loses. */
static const uint8_t *admit(struct port *port, const uint8_t *outer, const uint8_t *data,
                            uint32_t *size, uint32_t segment)
{
    const struct binding *sender = find_outer(port->senders, outer);
    uint32_t first = segment && segment < *size ? segment : *size;
    if (!sender || is_marked(data, first)) {
        divert(port, outer, data, first);
        return NULL;
    }
    uint32_t tail = first ? *size % first : 0;
    if (is_marked(data + *size - tail, tail)) {
        *size -= tail;
        divert(port, outer, data + *size, tail);
    }
    return sender->inner;
}

/* Puts made-up headers before a datagram, or a batch of them, read from a UDP socket. False if
 * it is not for the program. */
static bool wrap(struct port *port, struct msghdr *message, struct frame *frame, uint32_t size)
{
    static const uint8_t headers[UDP_PAYLOAD] = {
        [0] = 2, [5] = 1, [6] = 2, [11] = 2, [ETHER_TYPE] = 0x08, [IPV4] = 0x45,
        [IPV4_FRAGMENT] = 0x40, [IPV4_TIME_TO_LIVE] = 64, [IPV4_PROTOCOL] = UDP,
    };
    uint8_t outer[OUTER_SIZE];
    to_outer(outer, message->msg_name);
    uint32_t segment = segment_size(message);
    const uint8_t *sender = outer + IPV4_IN_OUTER;
    if (port->senders && !(sender = admit(port, outer, frame->data + UDP_PAYLOAD, &size, segment)))
        return false;
    memcpy(frame->data, headers, sizeof headers);
    memcpy(frame->data + IPV4_SOURCE, sender, 4);
    memcpy(frame->data + IPV4_DESTINATION, port->address, 4);
    memcpy(frame->data + UDP_SOURCE, sender + 4, 2);
    memcpy(frame->data + UDP_DESTINATION, port->address + 4, 2);
    set_udp_payload_size(frame->data, size);
    frame->size = UDP_PAYLOAD + size;
    frame->offload = (struct virtio_net_hdr){.gso_type = segment ? GSO_UDP : 0, .gso_size = segment};
    return true;
}

uint32_t port_receive(struct port *port, struct receive_buffers *buffers)
{
    bool udp = port->config.kind == PORT_UDP;
    struct mmsghdr messages[RECEIVE_BURST];
    struct iovec parts[RECEIVE_BURST][2];
    struct virtio_net_hdr offloads[RECEIVE_BURST];
    union socket_address senders[RECEIVE_BURST];
    struct segment_option options[RECEIVE_BURST];
    for (int i = 0; i < RECEIVE_BURST; i++) {
        struct msghdr *message = &messages[i].msg_hdr;
        *message = (struct msghdr){.msg_iov = parts[i], .msg_iovlen = udp ? 1 : 2};
        if (udp) {
            parts[i][0] = (struct iovec){buffers->data[i] + UDP_PAYLOAD, MAX_FRAME - UDP_PAYLOAD};
            message->msg_name = &senders[i];
            message->msg_namelen = sizeof senders[i];
            message->msg_control = &options[i];
            message->msg_controllen = sizeof options[i];
        } else {
            parts[i][0] = (struct iovec){&offloads[i], sizeof offloads[i]};
            parts[i][1] = (struct iovec){buffers->data[i], MAX_FRAME};
        }
    }

    int count = recvmmsg(port->config.socket, messages, RECEIVE_BURST, MSG_DONTWAIT, NULL);
    if (count < 0 && errno == EINVAL)
        port->counts.unreadable++;
    uint32_t kept = 0;
    for (int i = 0; i < count; i++) {
        uint32_t size = messages[i].msg_len;
        if (messages[i].msg_hdr.msg_flags & MSG_TRUNC || (!udp && size < sizeof offloads[i])) {
            port->counts.dropped++;
            continue;
        }
        struct frame *frame = &buffers->frames[kept];
        frame->data = buffers->data[i];
        if (udp) {
            kept += wrap(port, &messages[i].msg_hdr, frame, size);
        } else {
            frame->offload = offloads[i];
            frame->size = size - sizeof offloads[i];
            kept++;
        }
    }
    return kept;
}

static int write_interface(struct port *port, const struct virtio_net_hdr *offload,
                           struct iovec *parts, uint32_t count)
{
    struct iovec all[MAX_PIECES + 2];
    all[0] = (struct iovec){(void *)offload, sizeof *offload};
    memcpy(all + 1, parts, count * sizeof *parts);
    struct msghdr message = {.msg_iov = all, .msg_iovlen = count + 1};
    return sendmsg(port->config.socket, &message, MSG_DONTWAIT) < 0 ? errno : 0;
}

static int write_udp(struct port *port, const struct virtio_net_hdr *offload, struct iovec *parts,
                     uint32_t count)
{
    struct iovec first = parts[0];
    uint8_t *headers = first.iov_base;
    if (first.iov_len < UDP_PAYLOAD || transport_offset(headers, first.iov_len) != UDP_SOURCE ||
        headers[IPV4_PROTOCOL] != UDP)
        return EPROTO;
    struct binding plain;
    memcpy(plain.inner, headers + IPV4_DESTINATION, 4);
    memcpy(plain.inner + 4, headers + UDP_DESTINATION, 2);
    if (!memcmp(plain.inner, port->address, INNER_SIZE))
        return ELOOP;
    memcpy(plain.outer + IPV4_IN_OUTER, plain.inner, INNER_SIZE);
    const struct binding *receiver = port->senders ? find_inner(port->senders, plain.inner) : &plain;
    if (!receiver)
        return EHOSTUNREACH;
    union socket_address to = from_outer(receiver->outer, port->family);

    struct msghdr message = {
        .msg_name = &to, .msg_namelen = sizeof to, .msg_iov = parts, .msg_iovlen = count};
    struct segment_option space = {0};
    if (offload->gso_type == GSO_UDP) {
        message.msg_control = &space;
        message.msg_controllen = CMSG_SPACE(sizeof offload->gso_size);
        struct cmsghdr *option = CMSG_FIRSTHDR(&message);
        option->cmsg_level = SOL_UDP;
        option->cmsg_type = UDP_SEGMENT;
        option->cmsg_len = CMSG_LEN(sizeof offload->gso_size);
        memcpy(CMSG_DATA(option), &offload->gso_size, sizeof offload->gso_size);
    }
    parts[0] = (struct iovec){headers + UDP_PAYLOAD, first.iov_len - UDP_PAYLOAD};
    int error = sendmsg(port->config.socket, &message, MSG_DONTWAIT) < 0 ? errno : 0;
    parts[0] = first;
    return error;
}

/* False if the kernel refused a UDP batch, which it may yet take in smaller parts. */
static bool try_write(struct port *port, const struct virtio_net_hdr *offload, struct iovec *parts,
                      uint32_t count)
{
    int error = 0;
    if (port->config.kind == PORT_INTERFACE)
        error = write_interface(port, offload, parts, count);
    else if (port->config.kind == PORT_UDP)
        error = write_udp(port, offload, parts, count);
    else if (!queue_push(port->captured, 0, port->config.number, offload, parts, count))
        error = ENOBUFS;
    if (offload->gso_type == GSO_UDP && (error == EINVAL || error == EIO || error == EMSGSIZE))
        return false;
    ++*(error ? &port->counts.dropped : &port->counts.sent);
    return true;
}

static void write_singly(void *context, struct frame *frame)
{
    struct port *port = context;
    if (!try_write(port, &frame->offload, &(struct iovec){frame->data, frame->size}, 1))
        port->counts.dropped++;
}

/* Splits a batch into runs, and keeps to that length if the kernel takes them. */
static void shorten(struct port *port, struct frame *frame, uint32_t run, frame_sink *sink)
{
    uint64_t sent = port->counts.sent;
    frame_split(frame, run, NULL, sink, port);
    if (port->counts.sent != sent && port->config.max_segments > run)
        port->config.max_segments = run;
}

static void write_short_batch(void *context, struct frame *frame)
{
    if (!try_write(context, &frame->offload, &(struct iovec){frame->data, frame->size}, 1))
        shorten(context, frame, 1, write_singly);
}

static void write_refused(struct port *port, struct frame *frame)
{
    if (frame->size > UDP_PAYLOAD + OLD_MAX_SEGMENTS * (uint32_t)frame->offload.gso_size)
        shorten(port, frame, OLD_MAX_SEGMENTS, write_short_batch);
    else
        shorten(port, frame, 1, write_singly);
}

void port_send(struct port *port, const struct virtio_net_hdr *offload, struct iovec *parts,
               uint32_t count)
{
    if (port->config.out.delay_ns) {
        uint64_t due = now_ns() + port->config.out.delay_ns;
        if (!queue_push(&port->leaving, due, port->config.number, offload, parts, count))
            port->counts.dropped++;
    } else if (!try_write(port, offload, parts, count)) {
        uint8_t data[MAX_FRAME];
        write_refused(port, &(struct frame){*offload, data, flatten(data, parts, count)});
    }
}

void port_release(struct port *port, uint64_t now)
{
    for (struct queued *item; (item = queue_pop(&port->leaving, now)); free(item)) {
        struct iovec whole = {item->data, item->frame.size};
        if (!try_write(port, &item->frame.offload, &whole, 1))
            write_refused(port, &item->frame);
    }
}

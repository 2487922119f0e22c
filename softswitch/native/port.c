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

/* Puts made-up headers before a datagram, or a batch of them, read from a UDP socket. */
static void wrap(const struct port *port, struct msghdr *message, struct frame *frame,
                 uint32_t size)
{
    static const uint8_t headers[UDP_PAYLOAD] = {
        [0] = 2, [5] = 1, [6] = 2, [11] = 2, [ETHER_TYPE] = 0x08, [IPV4] = 0x45,
        [IPV4_FRAGMENT] = 0x40, [IPV4_TIME_TO_LIVE] = 64, [IPV4_PROTOCOL] = UDP,
    };
    const struct sockaddr_in *sender = message->msg_name;
    memcpy(frame->data, headers, sizeof headers);
    memcpy(frame->data + IPV4_SOURCE, &sender->sin_addr, 4);
    memcpy(frame->data + IPV4_DESTINATION, &port->address.sin_addr, 4);
    memcpy(frame->data + UDP_SOURCE, &sender->sin_port, 2);
    memcpy(frame->data + UDP_DESTINATION, &port->address.sin_port, 2);
    set_udp_payload_size(frame->data, size);
    frame->size = UDP_PAYLOAD + size;
    frame->offload = (struct virtio_net_hdr){0};

    struct cmsghdr *option = CMSG_FIRSTHDR(message);
    if (option && option->cmsg_level == SOL_UDP && option->cmsg_type == UDP_GRO) {
        int segment;
        memcpy(&segment, CMSG_DATA(option), sizeof segment);
        frame->offload.gso_type = GSO_UDP;
        frame->offload.gso_size = segment;
    }
}

uint32_t port_receive(struct port *port, struct receive_buffers *buffers)
{
    bool udp = port->config.kind == PORT_UDP;
    struct mmsghdr messages[RECEIVE_BURST];
    struct iovec parts[RECEIVE_BURST][2];
    struct virtio_net_hdr offloads[RECEIVE_BURST];
    struct sockaddr_in senders[RECEIVE_BURST];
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
        struct frame *frame = &buffers->frames[kept++];
        frame->data = buffers->data[i];
        if (udp) {
            wrap(port, &messages[i].msg_hdr, frame, size);
        } else {
            frame->offload = offloads[i];
            frame->size = size - sizeof offloads[i];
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
    struct sockaddr_in to = {.sin_family = AF_INET};
    memcpy(&to.sin_addr, headers + IPV4_DESTINATION, 4);
    memcpy(&to.sin_port, headers + UDP_DESTINATION, 2);
    if (to.sin_addr.s_addr == port->address.sin_addr.s_addr &&
        to.sin_port == port->address.sin_port)
        return ELOOP;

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

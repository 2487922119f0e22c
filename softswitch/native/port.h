/* Ports: frames in and out of a packet socket, a UDP socket or memory. */
#pragma once

#include <netinet/in.h>

#include "address_map.h"
#include "queue.h"

enum { RECEIVE_BURST = 4 };

enum port_kind { PORT_INTERFACE, PORT_UDP, PORT_MEMORY };

/* One direction of a port. Python mirrors this and the next two. */
struct impairment {
    struct loss loss;
    uint64_t delay_ns;
};

struct port_config {
    uint32_t number, kind;
    int32_t socket;
    uint32_t max_segments;
    struct impairment in, out;
};

struct port_counts {
    uint64_t received, sent; /* frames, so a batch counts once */
    uint64_t dropped;        /* too large, or no room in a queue, or refused by the kernel */
    uint64_t unreadable;     /* batches that the kernel could not describe */
};

struct port {
    struct port_config config;
    struct port_counts counts;
    sa_family_t family;          /* of a UDP socket */
    uint8_t address[INNER_SIZE]; /* of a UDP socket, as the program sees it */
    struct address_map *senders; /* of a guarded UDP socket; else NULL */
    int diverted;                /* where that one sends what the program is not to see */
    struct queue arriving, leaving;
    struct queue *captured; /* where a memory port sends */
    bool batching;          /* it has batches that are not sent yet */
    uint32_t last_batch;    /* of those, the one that took its last packet */
};

struct receive_buffers {
    struct frame frames[RECEIVE_BURST];
    _Alignas(64) uint8_t data[RECEIVE_BURST][MAX_FRAME];
};

/* Learns the address of the port's UDP socket. */
void port_identify(struct port *port);

/* Reads what is waiting, without blocking, and returns the number of frames. */
uint32_t port_receive(struct port *port, struct receive_buffers *buffers);

/* Sends a frame of at most MAX_FRAME bytes, or queues it for the port's delay. Its first part
 * holds the headers. Loss is the caller's business. */
void port_send(struct port *port, const struct virtio_net_hdr *offload, struct iovec *parts,
               uint32_t count);

/* Sends the delayed frames that are due. */
void port_release(struct port *port, uint64_t now);

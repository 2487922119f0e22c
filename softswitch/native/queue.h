/* A first-in, first-out line of frames, each with the time at which it may leave. */
#pragma once

#include <sys/uio.h>

#include "frame.h"

struct queued {
    struct queued *next;
    uint64_t due;
    uint32_t port;
    struct frame frame;
    uint8_t data[];
};

struct queue {
    struct queued *first, *last;
    size_t bytes;
};

uint64_t now_ns(void);

/* Copies `parts` to `to`, one after the other, and returns their size. */
uint32_t flatten(uint8_t *to, const struct iovec *parts, uint32_t count);
size_t total_size(const struct iovec *parts, uint32_t count);

/* Copies a frame in. False when the queue is full. */
bool queue_push(struct queue *queue, uint64_t due, uint32_t port,
                const struct virtio_net_hdr *offload, const struct iovec *parts, uint32_t count);
/* The first frame if it is due by `now`, else NULL. The caller frees it. */
struct queued *queue_pop(struct queue *queue, uint64_t now);
void queue_clear(struct queue *queue);

#include "queue.h"

#include <stdlib.h>
#include <time.h>

enum { MAX_QUEUE_BYTES = 64 << 20 };

uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

size_t total_size(const struct iovec *parts, uint32_t count)
{
    size_t size = 0;
    for (uint32_t i = 0; i < count; i++)
        size += parts[i].iov_len;
    return size;
}

uint32_t flatten(uint8_t *to, const struct iovec *parts, uint32_t count)
{
    uint32_t size = 0;
    for (uint32_t i = 0; i < count; size += parts[i++].iov_len)
        memcpy(to + size, parts[i].iov_base, parts[i].iov_len);
    return size;
}

bool queue_push(struct queue *queue, uint64_t due, uint32_t port,
                const struct virtio_net_hdr *offload, const struct iovec *parts, uint32_t count)
{
    size_t size = sizeof(struct queued) + total_size(parts, count);
    struct queued *item = queue->bytes + size <= MAX_QUEUE_BYTES ? malloc(size) : NULL;
    if (!item)
        return false;
    item->next = NULL;
    item->due = due;
    item->port = port;
    item->frame = (struct frame){*offload, item->data, flatten(item->data, parts, count)};
    *(queue->first ? &queue->last->next : &queue->first) = item;
    queue->last = item;
    queue->bytes += size;
    return true;
}

struct queued *queue_pop(struct queue *queue, uint64_t now)
{
    struct queued *item = queue->first;
    if (!item || item->due > now)
        return NULL;
    queue->first = item->next;
    queue->bytes -= sizeof *item + item->frame.size;
    return item;
}

void queue_clear(struct queue *queue)
{
    while (queue->first)
        free(queue_pop(queue, UINT64_MAX));
}

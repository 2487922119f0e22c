#include "link.h"

#include <string.h>
#include <sys/socket.h>

enum {
    INBOX_BYTES = 128 << 10,
    /* Read beyond a frame's end: enough for a few small frames, and little of a large one, which
     * would be copied once more. */
    AHEAD_BYTES = 4096,
    SENT_PARTS = 48,
};

static void drop_queue(struct link *k) {
    for (struct outgoing *next; k->oldest; k->oldest = next) {
        next = k->oldest->next;
        free(k->oldest);
    }
}

void link_reset(struct link *k, uint32_t route, uint64_t stale, uint64_t *written) {
    drop_queue(k);
    k->route = route;
    k->socket = k->sockets[route];
    k->stale = stale;
    k->written = written;
    k->start = k->end = k->expected = 0;
    k->framed = k->admitted = k->broken = k->readable = false;
    k->writable = true;
}

void link_free(struct link *k) {
    drop_queue(k);
    free(k->inbox);
}

/* What a call that asked for `wanted` bytes has moved. With fewer, the socket is not `ready`. */
static size_t moved(struct link *k, ssize_t result, size_t wanted, bool *ready) {
    *ready = result == (ssize_t)wanted;
    if (result <= 0) return k->broken |= !result || (errno != EAGAIN && errno != EINTR), 0;
    PUBLISH(k->statistics->moved_at, clock_now());
    return (size_t)result;
}

/* ---- Sending ---- */

bool link_post(struct link *k, const struct frame *f, const uint32_t *bulk, uint32_t *tail,
               uint32_t tail_words) {
    struct outgoing *o = malloc(sizeof *o);
    if (!o) return false;
    *o = (struct outgoing){.frame = *f};
    o->parts[0] = (struct iovec){&o->frame, sizeof *f};
    o->parts[1] = (struct iovec){(void *)bulk, 4 * (f->end - f->first)};
    o->parts[2] = (struct iovec){tail, 4 * tail_words};
    k->newest = *(k->oldest ? &k->newest->next : &k->oldest) = o;
    return true;
}

void link_flush(struct link *k) {
    while (k->oldest && k->writable) {
        struct iovec parts[SENT_PARTS];
        struct msghdr message = {.msg_iov = parts};
        size_t wanted = 0;
        for (struct outgoing *o = k->oldest; o && message.msg_iovlen < SENT_PARTS; o = o->next)
            for (int i = 0; i < 3; i++)
                wanted += (parts[message.msg_iovlen++] = o->parts[i]).iov_len;
        const ssize_t result = sendmsg(k->socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        size_t sent = moved(k, result, wanted, &k->writable);
        *k->written += sent;
        COUNT(k->statistics->peer_bytes, sent);
        for (struct outgoing *o; (o = k->oldest); k->oldest = o->next, free(o)) {
            size_t left = 0;
            for (struct iovec *part = o->parts; part < o->parts + 3; part++) {
                const size_t some = least(sent, part->iov_len);
                *part = (struct iovec){(uint8_t *)part->iov_base + some, part->iov_len - some};
                sent -= some;
                left += part->iov_len;
            }
            if (left) break;
        }
    }
}

/* ---- Receiving ---- */

/* Read up to `bytes` to `to`, and then up to `more` into the inbox. Returns what `to` got. */
static uint32_t receive(struct link *k, uint8_t *to, uint32_t bytes, uint32_t more) {
    if (!k->inbox && !(k->inbox = malloc(INBOX_BYTES)))
        return k->broken = true, k->readable = false;
    memmove(k->inbox, k->inbox + k->start, k->end - k->start);
    k->end -= k->start;
    k->start = 0;
    struct iovec parts[] = {{to, bytes}, {k->inbox + k->end, least(more, INBOX_BYTES - k->end)}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    const ssize_t result = recvmsg(k->socket, &message, MSG_DONTWAIT);
    const size_t read = moved(k, result, bytes + parts[1].iov_len, &k->readable);
    k->taken[k->route] += read;
    COUNT(k->statistics->received, read);
    k->end += (uint32_t)(read - least(read, bytes));
    return (uint32_t)least(read, bytes);
}

bool link_await(struct link *k, uint32_t bytes, uint32_t due) {
    while (k->end - k->start < bytes && k->readable) receive(k, NULL, 0, due + AHEAD_BYTES);
    return k->end - k->start >= bytes;
}

bool link_read_frame(struct link *k) {
    if (k->framed) return true;
    for (const uint64_t *taken = &k->taken[k->route]; *taken < k->stale; k->start = k->end) {
        if (!k->readable) return false;
        receive(k, NULL, 0, (uint32_t)least(k->stale - *taken, INBOX_BYTES));
    }
    if (!link_await(k, sizeof k->frame, sizeof k->frame)) return false;
    memcpy(&k->frame, k->inbox + k->start, sizeof k->frame);
    k->start += sizeof k->frame;
    k->progress = 0;
    return k->framed = true;
}

bool link_copy(struct link *k, uint8_t *to, uint32_t bytes) {
    const uint32_t waiting = (uint32_t)least(k->end - k->start, bytes - k->progress);
    memcpy(to + k->progress, k->inbox + k->start, waiting);
    k->start += waiting;
    k->progress += waiting;
    while (k->progress < bytes && k->readable)
        k->progress += receive(k, to + k->progress, bytes - k->progress, AHEAD_BYTES);
    return k->progress == bytes;
}

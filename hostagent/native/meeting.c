/* Barriers, and the meetings before Gloo's collectives, from a rank's socket to the switch and
 * back. They carry no data, so Python would cost several times what the packets do. */
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "engine.h"

enum { DIGEST_BYTES = 8, WAIT_MILLISECONDS = 25, MOST_IN_A_ROW = 32 };

/* SUBMIT and DONE, as in messages.py. */
struct __attribute__((packed)) submit {
    char kind;
    double timeout;
    uint32_t blocks, buffer;
    char operation, dtype[2];
    uint16_t described;
    uint8_t description[512];
};

struct __attribute__((packed)) done {
    char kind;
    uint8_t path;
    uint64_t switch_bytes, peer_bytes, retransmits;
};

static uint64_t stir(uint64_t state, uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 29;
}

uint64_t collective_digest(uint64_t number, uint32_t attempt, const uint8_t *text, uint32_t length) {
    uint64_t state = stir(stir(stir(1, number), attempt), length);
    for (uint32_t i = 0; i < length; i++) state = stir(state, text[i]);
    return state;
}

void engine_meet(struct engine *e, const struct engine_stats *stats, struct meetings *m) {
    const size_t head = offsetof(struct submit, description), size = m->hosts * DIGEST_BYTES;
    struct pollfd readable = {m->rank, POLLIN, 0};
    m->started = 0;
    /* Python must soon hear of those that have ended, in case another host asks about them. */
    for (m->ended = 0; m->ended < MOST_IN_A_ROW; m->ended++) {
        struct submit submit;
        if (poll(&readable, 1, m->ended ? WAIT_MILLISECONDS : -1) <= 0) return;
        ssize_t length = recv(m->rank, &submit, sizeof submit, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
        if (length < (ssize_t)head || length > (ssize_t)sizeof submit || submit.kind != 'S' ||
            submit.blocks || (size_t)length != head + submit.described)
            return;

        uint64_t digest =
            collective_digest(m->number + m->ended, 0, submit.description, submit.described);
        memset(m->data, 0, (size + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES);
        memcpy(m->data + m->host * DIGEST_BYTES, &digest, DIGEST_BYTES);
        engine_start_raw(e, m->data, size);
        m->started = 1;
        if (!engine_run(e, UINT32_MAX, WAIT_MILLISECONDS)) return;
        for (size_t at = 0; at < size; at += DIGEST_BYTES)
            if (memcmp(m->data + at, &digest, DIGEST_BYTES)) return;
        m->started = 0;

        struct done done = {'d', 0, m->switch_bytes + stats->bytes, m->peer_bytes,
                            m->retransmits + stats->retransmits};
        recv(m->rank, &submit, 1, MSG_DONTWAIT);
        send(m->rank, &done, sizeof done, MSG_NOSIGNAL);
    }
}

/* Barriers, the meetings before Gloo's collectives, and small sums of float32, from a rank's socket
 * to the switch and back. They carry so little that Python would cost several times what the
 * packets do. */
#include <math.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "engine.h"

enum { DIGEST_BYTES = 8, RESULT_ROOM = 4096, WAIT_MILLISECONDS = 25, MOST_IN_A_ROW = 32 };

/* SUBMIT and DONE, as in messages.py. */
struct __attribute__((packed)) submit {
    char kind;
    double timeout;
    uint32_t blocks, buffer;
    char operation, dtype[2];
    uint16_t described;
    uint8_t description[512 + RESULT_ROOM]; /* and then the payload */
};

struct __attribute__((packed)) done {
    char kind;
    uint8_t path;
    uint64_t switch_bytes, peer_bytes, retransmits;
    uint8_t result[RESULT_ROOM];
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

/* The size of the payload, or -1 if the message is for Python. */
static ssize_t payload_of(const struct submit *s, ssize_t length, const struct meetings *m) {
    const ssize_t head = offsetof(struct submit, description);
    if (length < head || length > (ssize_t)sizeof *s || s->kind != 'S' || s->blocks) return -1;
    const ssize_t size = length - head - s->described;
    if (!size) return 0;
    const int sum = s->operation == '+' && !memcmp(s->dtype, "f4", 2) && size % 4 == 0;
    return sum && size > 0 && size <= m->largest && size <= RESULT_ROOM ? size : -1;
}

/* With the same bits as reduce_rows in small.py. */
static void sum_rows(const float *rows, size_t count, size_t length, uint8_t *result) {
    for (size_t i = 0; i < length; i++) {
        double total = rows[i];
        for (size_t row = 1; row < count; row++) total += rows[row * length + i];
        const float rounded = isnan(total) ? NAN : (float)total;
        memcpy(result + i * sizeof rounded, &rounded, sizeof rounded);
    }
}

void engine_meet(struct engine *e, const struct engine_stats *stats, struct meetings *m) {
    const size_t digests = m->hosts * DIGEST_BYTES;
    struct pollfd readable = {m->rank, POLLIN, 0};
    m->started = 0;
    /* Python must soon hear of those that have ended, in case another host asks about them. */
    for (m->ended = 0; m->ended < MOST_IN_A_ROW; m->ended++) {
        struct submit submit;
        if (poll(&readable, 1, m->ended ? WAIT_MILLISECONDS : -1) <= 0) return;
        ssize_t length = recv(m->rank, &submit, sizeof submit, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
        const ssize_t own = payload_of(&submit, length, m);
        if (own < 0) return;

        uint8_t *const rows = m->data + digests;
        const size_t gathered = m->hosts * (size_t)own, size = digests + gathered;
        uint64_t digest =
            collective_digest(m->number + m->ended, 0, submit.description, submit.described);
        memset(m->data, 0, (size + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES);
        memcpy(m->data + m->host * DIGEST_BYTES, &digest, DIGEST_BYTES);
        memcpy(rows + m->host * (size_t)own, submit.description + submit.described, (size_t)own);
        engine_start_raw(e, m->data, size);
        m->started = 1;
        if (!engine_run(e, UINT32_MAX, WAIT_MILLISECONDS)) return;
        for (size_t at = 0; at < digests; at += DIGEST_BYTES)
            if (memcmp(m->data + at, &digest, DIGEST_BYTES)) return;
        m->started = 0;
        memcpy(m->kept, rows, m->kept_bytes = (uint32_t)gathered);

        struct done done;
        done.kind = 'd';
        done.path = 0;
        done.switch_bytes = m->switch_bytes + stats->bytes;
        done.peer_bytes = m->peer_bytes;
        done.retransmits = m->retransmits + stats->retransmits;
        sum_rows((const float *)rows, m->hosts, (size_t)own / sizeof(float), done.result);
        recv(m->rank, &submit, 1, MSG_DONTWAIT);
        send(m->rank, &done, offsetof(struct done, result) + (size_t)own, MSG_NOSIGNAL);
    }
}

/* Divides a sum's chunks between the slots and the peer path, by the shape's share.
 *
 * Totals are used in order, so the two paths keep step, and neither shows its own rate. For that a
 * sum can begin with a *trial*: a stretch through the slots alone, then the matching stretch on the
 * peer path alone. */
#pragma once

#include "journal.h"
#include "wait.h"

enum phase { PHASE_SLOTS_ALONE, PHASE_PEERS_ALONE, PHASE_BOTH };

struct split {
    enum phase phase;
    int64_t credit;     /* of the slots, in parts of a block */
    uint64_t trial;     /* blocks for them alone */
    uint64_t sent;      /* blocks, in this phase */
    uint32_t in_flight; /* chunks */
    uint64_t began, peer_bytes; /* of this phase: the clock, and the host's counter */
};

static inline void split_enter(struct split *s, enum phase phase, const struct statistics *counted) {
    s->phase = phase;
    s->sent = 0;
    s->began = clock_now();
    s->peer_bytes = counted->peer_bytes;
}

static inline void split_begin(struct split *s, uint64_t trial, const struct statistics *counted) {
    *s = (struct split){.trial = trial};
    split_enter(s, trial ? PHASE_SLOTS_ALONE : PHASE_BOTH, counted);
}

/* Whether the next chunk has to wait until this phase's have come back. */
static inline bool split_holds(const struct split *s, const struct shape *shape) {
    if (s->phase == PHASE_SLOTS_ALONE) return s->sent >= s->trial;
    const bool even = s->credit >= 0 || s->sent >= 4 * s->trial;
    return s->phase == PHASE_PEERS_ALONE && even && 2 * s->sent >= shape->chunk_blocks;
}

/* Give the next chunk's message its path. */
static inline void split_assign(struct split *s, const struct shape *shape, struct message *m) {
    const int64_t blocks = (int64_t)divide_up(m->bulk, BLOCK_BYTES / 4), whole = blocks * WHOLE_SHARE;
    s->credit += blocks * shape->share;
    m->on_peers = s->phase == PHASE_BOTH ? 2 * s->credit < whole : s->phase == PHASE_PEERS_ALONE;
    /* The first quarter only fills the queues on the way. */
    m->measured = s->phase == PHASE_SLOTS_ALONE && 4 * (s->sent + (uint64_t)blocks) > s->trial;
    s->credit -= m->on_peers ? 0 : whole;
    s->sent += (uint64_t)blocks;
    s->in_flight++;
}

/* Note what the phase has shown. */
static inline void split_end(const struct split *s, struct statistics *counted) {
    struct flow *flow = s->phase == PHASE_BOTH ? &counted->split : &counted->ring;
    if (s->phase == PHASE_SLOTS_ALONE || !s->sent) return;
    COUNT(flow->bytes, s->phase == PHASE_BOTH ? s->sent * BLOCK_BYTES
                                              : counted->peer_bytes - s->peer_bytes);
    COUNT(flow->time, clock_now() - s->began);
}

/* A chunk's total has come. */
static inline void split_settle(struct split *s, const struct shape *shape,
                                struct statistics *counted) {
    if (--s->in_flight || !split_holds(s, shape)) return;
    split_end(s, counted);
    split_enter(s, s->phase + 1, counted);
}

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
    uint32_t hosts, share;
    uint32_t chunks, in_flight; /* in this phase, and of those without a total */
    uint64_t began, received; /* of this phase: the clock, and the host's counter */
};

static inline void split_enter(struct split *s, enum phase phase,
                               const struct statistics *counted) {
    s->phase = phase;
    s->sent = s->chunks = 0;
    s->began = clock_now();
    s->received = counted->received;
}

static inline void split_begin(struct split *s, uint64_t trial, uint32_t hosts, uint32_t share,
                               const struct statistics *counted) {
    *s = (struct split){.trial = trial, .hosts = hosts, .share = share};
    split_enter(s, trial ? PHASE_SLOTS_ALONE : PHASE_BOTH, counted);
}

/* Whether the next chunk has to wait until this phase's have come back. The ring gets as many for
 * each host, or some links would idle. */
static inline bool split_holds(const struct split *s) {
    if (s->phase == PHASE_SLOTS_ALONE) return s->sent >= s->trial;
    if (s->phase == PHASE_BOTH || !s->chunks || s->chunks % s->hosts) return false;
    const int64_t lap = (int64_t)(s->sent / s->chunks * s->hosts * s->share);
    return s->credit + lap > 0 || s->sent >= 4 * s->trial;
}

/* Give the next chunk's message its path. The slots never get more than their share: the ring can
 * catch up. */
static inline void split_assign(struct split *s, struct message *m) {
    const int64_t blocks = (int64_t)divide_up(m->bulk, BLOCK_BYTES / 4),
                  whole = blocks * WHOLE_SHARE;
    s->credit += blocks * s->share;
    m->on_peers = s->phase == PHASE_BOTH ? s->credit < whole : s->phase == PHASE_PEERS_ALONE;
    /* The first quarter only fills the queues on the way. */
    m->measured = s->phase == PHASE_SLOTS_ALONE && 4 * (s->sent + (uint64_t)blocks) > s->trial;
    s->credit -= m->on_peers ? 0 : whole;
    s->sent += (uint64_t)blocks;
    s->chunks++;
    s->in_flight++;
}

/* Note what the phase has shown. With the `last`, the collective ends. */
static inline void split_end(const struct split *s, bool last, struct statistics *counted) {
    struct flow *flow = s->phase == PHASE_BOTH ? &counted->split : &counted->ring;
    if (s->phase != PHASE_SLOTS_ALONE && s->sent) {
        COUNT(flow->bytes, s->phase == PHASE_BOTH ? s->sent * BLOCK_BYTES
                                                  : counted->received - s->received);
        COUNT(flow->time, clock_now() - s->began);
    }
    COUNT(counted->trials,
          s->phase == PHASE_PEERS_ALONE || (s->phase == PHASE_SLOTS_ALONE && last));
}

/* A chunk's total has come. */
static inline void split_settle(struct split *s, struct statistics *counted) {
    if (--s->in_flight || !split_holds(s)) return;
    split_end(s, false, counted);
    split_enter(s, s->phase + 1, counted);
}

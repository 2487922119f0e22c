/* Times a group's own collectives with its servers and without them, by turns.
 *
 * A host's clock alone would also count its wait for slower ranks. So in the next opening each host
 * tells how long its opening took, and how long the rest. The shortest opening is that of the host
 * that came last, which waited for nobody. */
#pragma once

#include <string.h>

#include "tensor.h"
#include "wait.h"

enum { SIZE_CLASSES = 256 };

struct comparison {
    bool wished;  /* by the first host, in the last opening */
    bool running; /* the current collective is timed */
    bool to_tell; /* its opening tells of the one before */
    uint64_t began;
    struct timing current, last;
    uint32_t took[2]; /* microseconds of the last one: its opening, and the rest. 0 after a trial. */
    uint8_t turns[SIZE_CLASSES];
};

/* Four for each doubling. */
static inline uint32_t size_class(uint64_t bytes) {
    const uint32_t high = 63 - (uint32_t)__builtin_clzll(bytes + BLOCK_BYTES);
    return 4 * high + (uint32_t)((bytes + BLOCK_BYTES) >> (high - 2) & 3);
}

/* Returns whether the collective that starts with this tensor is to keep off the servers. Those of
 * one size take turns in the Thue-Morse order, which falls in step with no period of the script. */
static inline bool comparison_begin(struct comparison *c, const struct tensor *t, bool has_servers) {
    c->to_tell = c->running;
    if (!(c->running = c->wished && has_servers)) return false;
    c->began = clock_now();
    c->current = (struct timing){.kind = (uint8_t)t->request.kind};
    return c->current.among_hosts = __builtin_parity(c->turns[size_class(t->bytes)]++);
}

/* What it adds to the opening. */
static inline uint32_t comparison_words(const struct comparison *c, const struct roster *roster) {
    return c->to_tell ? 2 * roster->hosts : 0;
}

static inline void comparison_tell(const struct comparison *c, const struct roster *roster,
                                   uint32_t *words) {
    if (c->to_tell) memcpy(words + 2 * roster->host, c->took, sizeof c->took);
}

static inline void comparison_hear(struct comparison *c, struct journal *j, const uint32_t *words) {
    uint64_t opening = UINT32_MAX, rest = 0;
    if (!c->to_tell) return;
    for (uint32_t host = 0; host < j->roster.hosts; host++) {
        opening = least(opening, words[2 * host]);
        rest += words[2 * host + 1];
    }
    if (!opening) return;
    c->last.microseconds = opening + rest / j->roster.hosts;
    j->timings[j->timed % TIMINGS] = c->last;
    STORE(j->timed, j->timed + 1);
}

/* A collective that had a trial (split.h) does not count. */
static inline void comparison_end(struct comparison *c, uint64_t opened_at, bool trial) {
    if (!c->running) return;
    const uint64_t opening = least((opened_at - c->began) / MICROSECONDS + 1, UINT32_MAX);
    c->took[0] = trial ? 0 : (uint32_t)opening;
    c->took[1] = (uint32_t)least((clock_now() - opened_at) / MICROSECONDS, UINT32_MAX);
    c->last = c->current;
}

/* The engine: runs one group's collectives on one host, in order. It is a library. A host's only
 * rank runs it on its own tensors; with several ranks the agent does, on their shared memory.
 *
 *   requests -> collective -> chunks and their stages -> ledger -> network -> slots | peers
 *
 * One thread at a time may call it. */
#pragma once

#include "requests.h"

/* Why it has returned. */
enum event {
    EVENT_IDLE,        /* the collectives that it was to run have ended, or are not posted yet */
    EVENT_HALTED,      /* Python has shut the gate, or has to decide about trouble */
    EVENT_INTERRUPTED, /* the deadline or a signal came, or the watched word changed */
};

struct engine;

/* `links` has ROUTES descriptors for each host, or -1. `poke` is an eventfd that wakes the engine.
 * All stay the caller's. NULL if there is no memory. */
struct engine *engine_new(struct requests *r, int udp, int poke, const int *links);
void engine_free(struct engine *e);

/* Run the collectives before number `end`, for as long as `watched` has the value `calm`. */
enum event engine_run(struct engine *e, uint64_t end, uint64_t deadline, const uint32_t *watched,
                      uint32_t calm);
/* After EVENT_HALTED: wait for a poke, for a short while at most. False if a signal came. */
bool engine_await_poke(struct engine *e);

/* In the agent: run collectives as they come, until there is an interruption for Python or that
 * many seconds have passed, unless they are negative. */
void engine_serve(struct engine *e, double seconds);

/* The agent's end of the queues of one group's local ranks: it takes their requests in order, and
 * answers them. It belongs to the group's thread, but for the functions at the end. */
#pragma once

#include "collective.h"
#include "engine.h"

enum refusal {
    REFUSAL_NONE,
    REFUSAL_MALFORMED,
    REFUSAL_UNKNOWN_OPERATION,
    REFUSAL_LARGE_PAYLOAD,
    REFUSAL_LARGE_TENSOR,
    REFUSAL_OUTSIDE_MEMORY,
    REFUSAL_UNMAPPED,
};

/* How far a rank has come with its part in the current collective. */
enum contribution { CONTRIBUTION_NONE, CONTRIBUTION_COPYING, CONTRIBUTION_WHOLE };

enum { MOST_MAPPINGS = 16 };

/* One local rank's shared memory. As that grows it is mapped anew, four times as large at least.
 * Earlier mappings stay, since other threads may be reading a result through them. */
struct member {
    struct queue *queue;
    int memory;
    uint32_t mapping_count;
    uint64_t size; /* that the memory is known to have */
    struct scratch mappings[MOST_MAPPINGS];
};

struct requests {
    const struct codec *codec;
    uint32_t host, hosts, local, world;
    uint32_t ranks[MOST_LOCAL_RANKS];
    struct member members[MOST_LOCAL_RANKS];

    uint64_t number;   /* of the current collective; all before it have ended here */
    uint64_t answered; /* ahead of `number` by the parts that have ended */
    uint32_t finished, reported; /* leading blocks of the current one */
    /* Two collectives take turns, so that the last one's result stays for hosts that missed it.
     * No host lacks it by the time that the next one has ended here. */
    struct collective collectives[2];
    struct collective *current, *last;
    struct scratch nonzero, exponents; /* for the blocks that the current attempt sends */

    struct engine_stats stats; /* of all the group's engines */
    uint64_t peer_bytes;       /* these two are set by Python, for the ranks to read */
    enum path path;

    uint32_t interrupted;
    enum refusal refusal; /* with EVENT_REFUSED: why, and which member */
    uint32_t refused;
};

/* Start on zeros with the first five fields set. It closes `memory` in the end, unless it returns
 * an errno. */
int requests_add_rank(struct requests *r, uint32_t rank, int memory);
void requests_free(struct requests *r);

/* Wait until every local rank has posted the next collective. EVENT_TAKEN makes it `current`. */
enum event requests_take(struct requests *r);
/* Prepare, as further parts, the sums of the same operation that wait wholly copied behind the
 * current one. Returns how many. */
uint32_t requests_find_followers(struct requests *r);
/* Have the ranks copy the rest of their tensors. */
void requests_ask_for_input(struct requests *r);
/* Wait a short while at most for them to write that many blocks. Returns whether they have. */
bool requests_await_input(struct requests *r, uint32_t blocks);
/* Let them take the blocks and the parts that are done. */
void requests_report(struct requests *r);
/* Answer the current collective, which becomes `last`. */
void requests_finish(struct requests *r);

/* For any thread: make the group's thread return EVENT_INTERRUPTED before its next collective. */
void requests_interrupt(struct requests *r);
/* The last collective, if it has that number. */
struct collective *requests_kept(struct requests *r, uint64_t number);
enum contribution requests_contribution(struct requests *r, uint32_t member);
/* Tell the ranks that the agent lives, and that every host has the results before `released`. */
void requests_pulse(struct requests *r, uint64_t released);
/* Tell one that a message waits on its socket. */
void requests_notify(struct requests *r, uint32_t member);

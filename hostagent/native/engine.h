/* The host's side of the slot protocol: one process group's packets under one plan.
 *
 * A cell is the run of positions in one tree that carries one block. Item i of a transfer uses
 * cell i mod cells, so it waits for the result of the item `cells` before it. */
#pragma once

#include <netinet/in.h>

#include "codec.h"

struct tree_spec {
    uint32_t lease, positions, words;
    uint32_t address; /* the switch; both in host byte order */
    uint32_t port;
};

struct engine_stats {
    uint64_t bytes;       /* UDP payload sent, resent packets included */
    uint64_t retransmits; /* packets */
    uint64_t results;     /* packets accepted */
    uint64_t ignored;     /* packets that were duplicates, stale, malformed or a stranger's */
    uint32_t round;       /* the highest sent */
    uint32_t window;      /* blocks */
    int32_t error;        /* errno of the last failed send, or 0 */
};

struct engine;

/* `cell_trees` gives the tree of each cell. Returns NULL if the trees cannot hold those cells. */
EXPORT struct engine *engine_new(int socket, const struct tree_spec *trees, uint32_t tree_count,
                                 const uint32_t *cell_trees, uint32_t cells,
                                 struct engine_stats *stats);
EXPORT void engine_free(struct engine *e);

/* A transfer starts only after the one before has finished; its arguments must outlive it.
 *
 * Replace `bytes` of `data` with the hosts' sum of them. `data` is padded to whole blocks. */
EXPORT void engine_start_raw(struct engine *e, uint8_t *data, uint64_t bytes);
/* Sum the listed blocks, in increasing order. The first `cells` of `exponents` are the agreed
 * ones; the engine learns the rest. A block that lanes cannot carry is left as it was. */
EXPORT void engine_start_sum(struct engine *e, const struct tensor *tensor, const uint32_t *blocks,
                             uint32_t count, uint16_t *exponents);

/* Work until the transfer ends (returns 1), `items` more have ended or the time is up (0). */
EXPORT int engine_run(struct engine *e, uint32_t items, uint32_t milliseconds);

/* Take one datagram from the network. */
void engine_receive(struct engine *e, const struct sockaddr_in *from, const uint8_t *packet,
                    size_t length, uint64_t now);

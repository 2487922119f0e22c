/* The host's side of the slot protocol: one process group's packets under one plan.
 *
 * A cell is the run of positions in one tree that carries one block. Item i of a transfer uses
 * cell i mod cells, so it waits for the result of the item `cells` before it. */
#pragma once

#include <netinet/in.h>
#include <stddef.h>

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

/* What hosts compare to see that they are in the same collective. */
EXPORT uint64_t collective_digest(uint64_t number, uint32_t attempt, const uint8_t *text,
                                  uint32_t length);

struct meetings {
    uint8_t *data;   /* whole blocks, with room for every host's digest and payload */
    uint8_t *kept;   /* on return: the payloads of the last collective that has ended */
    uint64_t number; /* of the next collective */
    uint64_t switch_bytes, peer_bytes, retransmits; /* to add to the engine's own in answers */
    uint32_t host, hosts, kept_bytes;
    uint32_t largest; /* payload that may be summed here; 0 unless host i has rank i, and no other */
    int32_t rank;    /* the socket of the host's only rank */
    uint32_t ended;  /* on return: how many collectives have ended and been answered */
    uint32_t started; /* and whether the next one, still in the socket, is under way in `data` */
};

/* Serve the rank's collectives while they carry nothing or a small sum, and end without delay. */
EXPORT void engine_meet(struct engine *e, const struct engine_stats *stats, struct meetings *m);

/* Take one datagram from the network. */
void engine_receive(struct engine *e, const struct sockaddr_in *from, const uint8_t *packet,
                    size_t length, uint64_t now);

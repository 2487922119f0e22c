/* The host's side of the slot protocol: one process group's packets under one plan.
 *
 * A cell is the run of positions in one tree that carries one block. Item i of a transfer uses
 * cell i mod cells, so it waits for the result of the item `cells` before it. */
#pragma once

#include "tensor.h"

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
    uint64_t summed_at;   /* when the last of those accepted came, on CLOCK_MONOTONIC */
    uint32_t round;       /* the highest that the newest engine has sent */
    int32_t error;        /* errno of the last failed send, or 0 */
};

struct tree_progress {
    uint64_t blocks; /* of tensors, that it has summed */
    uint64_t busy;   /* nanoseconds for which it had some left to sum */
    bool awaited;    /* whether it owes a result now */
};

/* Blocks that one system call sends. */
enum { BATCH_BYTES = 65000, BATCH_BLOCKS = BATCH_BYTES / (HEADER_BYTES + BLOCK_BYTES) };

/* Where a plan's packets go, and whether they share the host's link with the peer path. */
enum route { ROUTE_SWITCHES, ROUTE_SERVERS, ROUTE_SERVERS_AND_RING };

struct engine;

/* `cell_trees` gives the tree of each cell. Returns NULL if the trees cannot hold those cells. */
struct engine *engine_new(int socket, const struct tree_spec *trees, uint32_t tree_count,
                          const uint32_t *cell_trees, uint32_t cells, enum route route,
                          struct engine_stats *stats);
void engine_free(struct engine *e);
uint32_t engine_cells(const struct engine *e);
struct tree_progress engine_progress(const struct engine *e, uint32_t tree);

/* A transfer starts only after the one before has finished; its arguments must outlive it.
 *
 * Replace `bytes` of `data` with the hosts' sum of them. `data` is padded to whole blocks. */
void engine_start_raw(struct engine *e, uint8_t *data, uint64_t bytes);
/* Sum the listed blocks, in increasing order. The first `agreed` of `exponents` are known, at
 * least one for each cell; the engine learns the rest. A block that lanes cannot carry stays. */
void engine_start_sum(struct engine *e, const struct tensor *tensor, const uint32_t *blocks,
                      uint32_t count, uint16_t *exponents, uint32_t agreed);

/* Work until the transfer ends, `items` more have ended or the clock reaches `deadline`. Returns
 * whether the transfer has ended. */
bool engine_run(struct engine *e, uint32_t items, uint64_t deadline);

/* The memory that a rank shares with its agent for one process group: a queue of requests at its
 * start, and the buffers of large tensors behind that. Each field has one writer.
 *
 * A change to this file needs a new VERSION in ipc/messages.py. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "protocol.h"

enum {
    MOST_RANKS = 1024,
    MOST_LOCAL_RANKS = 64,
    MOST_TENSORS = 4096,   /* in flight, for a rank and group */
    MOST_BLOCKS = 1 << 26, /* of a tensor */
    SMALL_BYTES = 4096,    /* tensors up to this size are gathered whole */
    PAYLOAD_BYTES = 2 * SMALL_BYTES, /* half-precision values come widened to float32 */
    DESCRIPTION_BYTES = 288,
    QUEUE_SLOTS = 64, /* further requests wait in the rank */

    /* A rank hears of a sum's result in steps of this many blocks, and copies it meanwhile. */
    PROGRESS_BLOCKS = LEASE_BLOCKS / 4,
    /* What a rank copies before it posts a sum: enough for the exponents of a whole lease, which
     * open the sum, and for those that its first packets carry. */
    HEAD_BLOCKS = LEASE_BLOCKS + PROGRESS_BLOCKS,
};

enum kind { KIND_BARRIER, KIND_EXACT, KIND_SUM, KIND_SCATTER, KIND_BROADCAST, KINDS };
enum operation { OP_SUM, OP_AVG, OP_PRODUCT, OP_MIN, OP_MAX, OP_BAND, OP_BOR, OP_BXOR, OPERATIONS };
enum type {
    TYPE_BOOL, TYPE_UINT8, TYPE_INT8, TYPE_INT16, TYPE_INT32, TYPE_INT64, TYPE_FLOAT32,
    TYPE_FLOAT64, TYPES
};
enum path { PATH_NONE, PATH_SWITCH, PATH_PEER };

/* One rank's part in a collective. All ranks must give the same, but for the timeout. */
struct request {
    uint8_t kind, operation, type, reserved;
    uint32_t described; /* bytes of `description` */
    uint64_t count;     /* values; of a broadcast, bytes */
    uint64_t root;      /* of a broadcast */
    double timeout;     /* seconds */
    char description[DESCRIPTION_BYTES];
};

struct slot {
    /* From the rank. */
    struct request request;
    uint64_t buffer;     /* of a large tensor: where in the shared memory it starts */
    uint64_t first, end; /* of a scatter: the values whose sums this rank wants */
    /* From the agent; the rank clears them before it posts. */
    uint32_t finished; /* leading blocks that hold their result */
    uint32_t wanted;   /* whether the agent needs the blocks after the head */
    uint8_t padding[32];
    uint8_t payload[PAYLOAD_BYTES]; /* a small tensor, which its result replaces */
};

/* A futex, which one side rings after it has written what the other waits for. */
struct bell {
    uint32_t rings, sleepers;
};

/* What this host has sent for the group. */
struct totals {
    uint64_t switch_bytes, peer_bytes, retransmits;
    uint64_t path; /* of the last collective */
};

/* Collective n lies in slot n mod QUEUE_SLOTS. */
struct queue {
    /* From the rank. */
    uint64_t posted; /* requests, so far */
    struct bell to_agent;
    uint8_t padding[48];
    /* From the agent. */
    uint64_t answered;
    uint64_t released; /* results that every host has; the buffers of later ones must stay */
    struct bell to_rank;
    uint32_t pulses;  /* goes up for as long as the agent lives */
    uint32_t notices; /* messages that it has put on the socket */
    struct totals totals;
    struct slot slots[QUEUE_SLOTS];
};

/* A buffer is this, then its blocks as float32, padded with zeros, then for each block the bits
 * of its largest magnitude, with the top bit set if it has no zero. A block's result replaces its
 * input. A broadcast has raw words there, and no magnitudes. */
struct buffer_header {
    uint64_t filled; /* leading blocks that the rank has written */
    uint64_t sparse; /* whether many blocks are zero; set before any is filled */
    uint8_t padding[48];
};

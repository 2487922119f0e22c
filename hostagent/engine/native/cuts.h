/* Cuts a collective's tensors into chunks, and says which way their messages go. It reads only
 * what all hosts know, so they cut alike. */
#pragma once

#include "tensor.h"

/* Which transport carries a tensor's bulk. */
enum spread { SPREAD_SLOTS, SPREAD_PEERS, SPREAD_BOTH };

/* A stretch of one tensor that has yet to be cut. */
struct segment {
    uint32_t part, owner;
    uint64_t start, end;
    uint32_t unit, pieces; /* it falls into so many chunks, at multiples of so many bytes */
};

struct cuts {
    struct segment *segments;
    uint32_t count, turn;
    bool by_turns; /* each segment gives a chunk in turn, so that every link of the ring has work */
};

enum {
    MAX_PARTS = 15,
    SHORT_BLOCKS = 32 /* a tensor up to this is one chunk, and takes no ring */
};

/* Room for the segments of a group with that many ranks. */
static inline uint32_t segments_for(uint32_t world) { return 2 * world + MAX_PARTS; }

/* The blocks that a tensor has on the wire. */
uint64_t wire_blocks(const struct tensor *t);
enum spread spread_of(const struct tensor *t, const struct shape *shape);
/* Whether each stretch of the result is to go only to the host that wants it. */
bool goes_to_owners(const struct tensor *t, const struct shape *shape);

void cuts_add(struct cuts *c, const struct tensor *t, uint32_t part, const struct shape *shape);
/* The same for owners. `wanted` has each rank's first byte and its end. */
void cuts_add_owned(struct cuts *c, const struct tensor *t, const struct shape *shape,
                    const uint32_t *wanted);
/* The next chunk, if there is one. It stays the next until `cuts_take`. */
bool cuts_peek(struct cuts *c, struct segment *chunk);
void cuts_take(struct cuts *c, const struct segment *chunk);
/* Whether some of that part is still to be cut. */
bool cuts_have(const struct cuts *c, uint32_t part);

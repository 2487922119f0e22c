/* One rank's tensor in shared memory; queue.h has the layout. */
#pragma once

#include "codec.h"
#include "queue.h"

/* Where a buffer's pieces lie in this process. */
struct buffer {
    struct buffer_header *header;
    float *values;
    uint32_t *largest;
    uint32_t blocks, block_values;
};

/* The blocks of a tensor with `count` values, and the bytes of their buffer. */
uint64_t buffer_blocks(const struct codec *codec, uint64_t count);
uint64_t buffer_bytes(const struct codec *codec, uint64_t count);
struct buffer buffer_at(void *start, const struct codec *codec, uint64_t count);

/* Write `count` values from block `first` on, and raise `filled` as they get there, so that the
 * agent can start on them. `from` may be the buffer itself, at that block. A block with a magnitude
 * of `ceiling` or more is marked as one that lanes cannot carry. */
void buffer_fill(const struct buffer *b, uint64_t first, const float *from, uint64_t count,
                 float ceiling);

/* Copy the results from value `start` to value `end` to the same place in `to`. */
void buffer_read(const struct buffer *b, uint64_t start, uint64_t end, float *to);

/* How many of a buffer's blocks must be zero for the hosts to leave them out. */
uint32_t buffer_enough_zeros(const struct buffer *b);
/* Set `sparse` if that many are, given the tensor's `count` floats of `size` bytes: 2 or 4. A block
 * that is not zero mostly costs one read. */
void buffer_look_for_zeros(const struct buffer *b, const void *values, uint64_t count,
                           uint32_t size);

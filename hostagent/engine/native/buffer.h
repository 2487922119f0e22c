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
    double safe_part; /* the codec's */
};

enum { LARGEST_BITS = 0x7fffffff }; /* of an entry of `largest`, without its flag */

/* For a request in a group with that codec: its own, and the values that its buffer holds. */
const struct codec *request_codec(const struct request *r, const struct codec *group);
uint64_t request_values(const struct request *r);

/* The blocks of a tensor with `count` values, and the bytes of their buffer. */
uint64_t buffer_blocks(const struct codec *codec, uint64_t count);
uint64_t buffer_bytes(const struct codec *codec, uint64_t count);
struct buffer buffer_at(void *start, const struct codec *codec, uint64_t count);

/* Write `count` values from block `first` on, and raise `filled` as they get there, so that the
 * agent can start on them. `from` may be the buffer itself, at that block. A block with a magnitude
 * of `ceiling` or more is marked as one that lanes cannot carry. */
void buffer_fill(const struct buffer *b, uint64_t first, const float *from, uint64_t count,
                 float ceiling);

/* The same for the bytes of a broadcast. */
void buffer_fill_verbatim(const struct buffer *b, uint64_t first, const void *from, uint64_t bytes);

/* Copy the results from byte `start` to byte `end`. */
void buffer_read(const struct buffer *b, uint64_t start, uint64_t end, void *to);

/* How many of a buffer's blocks must be zero for the hosts to leave them out. */
uint32_t buffer_enough_zeros(const struct buffer *b);
/* Set `sparse` if that many are, given the tensor's `count` floats of `size` bytes: 2 or 4. A block
 * that is not zero mostly costs one read. */
void buffer_look_for_zeros(const struct buffer *b, const void *values, uint64_t count,
                           uint32_t size);

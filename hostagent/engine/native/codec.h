/* Block fixed point: float32 blocks to lanes and back. Every path uses this one codec, which is
 * why a sum has the same bits on all of them. */
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum {
    BLOCK_BYTES = 1024,
    BLOCK_WORDS = BLOCK_BYTES / 4, /* each has `lanes` values */
    /* A block's exponent is 0 if all of it is zero, and otherwise the least e with every
     * magnitude below 2^(e - EXPONENT_BIAS). */
    EXPONENT_BIAS = 149,
    /* The block has a NaN or an infinity, or its sum could overflow: lanes cannot carry it. */
    EXPONENT_REDO = 0xffff,
};

/* One host's side of an all-reduce. Buffers are padded with zeros to whole blocks, and a block's
 * result replaces its input in all of them. */
struct tensor {
    float **data;                /* a buffer for each rank on this host */
    const uint32_t **largest;    /* and, for each of its blocks, the largest magnitude's bits */
    const uint64_t **filled;     /* how many blocks each of those ranks has written so far */
    uint8_t *done;               /* for each block: 1 once it holds the result */
    uint32_t count;              /* blocks */
    uint32_t more;               /* whether the blocks go on in the next element of an array */
    uint32_t local;              /* ranks on this host */
    uint32_t world;              /* ranks in the group */
    uint32_t divisor;            /* 1 for a sum, `world` for an average */
    uint32_t lanes;              /* in a word: 1 of 32 bits, or 2 of 16 */
    const uint32_t *ranks;       /* the numbers of those on this host */
};

/* For a rank: write `count` values into its buffer, with their blocks' largest magnitudes, and
 * raise `filled` as they get there. `from` may be the buffer itself, at block `first`. A block
 * with a magnitude whose bits reach `ceiling` is marked as one that lanes cannot carry. */
EXPORT void buffer_fill(float *data, uint32_t *largest, uint64_t *filled, uint64_t first,
                        const float *from, uint64_t count, uint32_t lanes, uint32_t ceiling);

/* Whether at least `enough` of these blocks have none of `mask`'s bits in any word. A block that
 * is not zero mostly costs one read. */
EXPORT int has_zero_blocks(const void *data, uint64_t blocks, uint32_t block_words, uint32_t mask,
                           uint64_t enough);

/* How many leading blocks every local rank has written. */
EXPORT uint64_t tensor_filled(const struct tensor *t);

void block_prefetch(const struct tensor *t, uint32_t block);
uint16_t block_exponent(const struct tensor *t, uint32_t block);
/* Lanes are big-endian and need no alignment. */
void block_encode(const struct tensor *t, uint32_t block, uint16_t exponent, uint8_t *lanes);
void block_decode(const struct tensor *t, uint32_t block, uint16_t exponent, const uint8_t *lanes);

/* The same over lists of blocks. `tensor_add` adds this host's lanes to those already there. */
EXPORT void tensor_exponents(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                             uint16_t *exponents);
EXPORT void tensor_add(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                       const uint16_t *exponents, uint8_t *lanes);
EXPORT void tensor_decode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                          const uint16_t *exponents, const uint8_t *lanes);

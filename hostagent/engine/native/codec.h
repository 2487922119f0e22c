/* Block fixed point: float32 blocks to lanes and back. Every path uses the same codec, which is
 * why a sum has the same bits on all of them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "protocol.h"

enum {
    BLOCK_WORDS = BLOCK_BYTES / 4,
    /* A block's exponent is 0 if all of it is zero, and otherwise the least e with every
     * magnitude below 2^(e - EXPONENT_BIAS). Hosts agree on it by taking the maximum. */
    EXPONENT_BIAS = 149,
    /* The block has a NaN or an infinity, or its sum could overflow: lanes cannot carry it. */
    EXPONENT_REDO = 0xffff,
    /* A flag, for a codec with tallies: some rank has no zero in the block. */
    EXPONENT_DENSE = 0x8000,
    /* Such a codec has the ranks add up this many 16-bit counts for a block, in one round or two,
     * before they encode it. Tallies are big-endian, and must not carry. */
    TALLIES = 16,
    TALLY_ROUNDS = 2,
};

/* What all ranks know of one block. */
struct scale {
    uint32_t exponent;
    uint32_t world;   /* ranks in the group */
    uint32_t divisor; /* 1 for a sum, `world` for an average */
    uint32_t block;   /* its number in its tensor */
    bool dense;
    const uint16_t *tallies; /* the sums of each round so far */
};

/* Lanes are big-endian and need no alignment. */
struct codec {
    uint32_t precision;    /* bits in a lane */
    uint32_t block_values; /* lanes in a block */
    uint32_t most_ranks;
    bool carries_halves; /* whether float16 and bfloat16 tensors gain by it */
    double safe_part;    /* of a type's range: rounding cannot make a sum within it overflow */
    /* The exponent that a host asks for, given the bits of its largest magnitude in the block,
     * and whether one of its ranks has no zero there. */
    uint16_t (*exponent)(uint32_t largest, bool dense, uint32_t world);
    /* Write one rank's values as lanes, or with `add`, add them to the lanes that are there. */
    void (*encode)(const struct scale *s, uint32_t rank, const float *values, bool add,
                   uint8_t *lanes);
    /* Read the result from lanes that hold every rank's values. */
    void (*decode)(const struct scale *s, const uint8_t *lanes, float *values);
    /* Both NULL without tallies: in how many rounds a block takes part, and what a rank adds. */
    uint32_t (*rounds)(uint16_t exponent);
    void (*tally)(const struct scale *s, uint32_t round, const float *values, uint16_t *tallies);
};

/* The table of codecs: entry `index`, or NULL past the last. The first is the default. */
const struct codec *codec_at(uint32_t index);
/* For a broadcast: words pass as they are, and only one rank may give any. */
const struct codec *codec_verbatim(void);

/* Agree on exponents: make each of `into` one that also serves the host that asked for `other`. */
void exponents_merge(uint16_t *into, const uint16_t *other, uint32_t count);

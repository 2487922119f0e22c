#include "codec.h"

#include <endian.h>
#include <math.h>
#include <string.h>

#include "codec8.h"
#include "lanes.h"
#include "queue.h"
#include "vector.h"

/* A value times 2^shift fills the signed range of a 32-bit lane. */
static inline int shift(const struct scale *s) {
    return 31 - headroom(s->world) - ((int)s->exponent - EXPONENT_BIAS);
}

static inline uint32_t bias(const struct scale *s) { return 1u << (31 - headroom(s->world)); }

/* What 1 in a 32-bit lane stands for in the result. */
static inline double unit(const struct scale *s) {
    union { uint64_t bits; double value; } number = {(uint64_t)(1023 - shift(s)) << 52};
    return number.value / s->divisor;
}

/* ---- 32-bit lanes ---- */

static uint16_t exponent_32(uint32_t largest, bool dense, uint32_t world) {
    (void)dense;
    return exponent_of(largest, headroom(world));
}

static inline uint32_t round_nearest(float value, float first, float second, uint32_t offset) {
    const int32_t lane = (int32_t)rintf(value * first * second), limit = (int32_t)offset - 1;
    return (uint32_t)(lane > limit ? limit : lane) + offset;
}

VECTORIZED static void encode_32(const struct scale *s, uint32_t rank, const float *restrict x,
                                 bool add, uint8_t *restrict bytes) {
    (void)rank;
    word *lanes = (word *)bytes;
    const uint32_t offset = bias(s);
    /* In two factors, because one float cannot hold the scale that denormals need. */
    const int power = shift(s);
    const float first = power_of_two(power / 2), second = power_of_two(power - power / 2);
    if (add)
        for (int i = 0; i < BLOCK_WORDS; i++)
            lanes[i] = htobe32(be32toh(lanes[i]) + round_nearest(x[i], first, second, offset));
    else
        for (int i = 0; i < BLOCK_WORDS; i++)
            lanes[i] = htobe32(round_nearest(x[i], first, second, offset));
}

VECTORIZED static void decode_32(const struct scale *s, const uint8_t *restrict bytes,
                                 float *restrict x) {
    const word *lanes = (const word *)bytes;
    const uint32_t offset = bias(s) * s->world;
    const double scale = unit(s);
    /* Either way the result is rounded once: a normal float times a power of two is exact, and
     * so is the product in a double (for a sum). */
    if (!(s->divisor & (s->divisor - 1)) && scale >= 0x1p-126)
        for (int i = 0; i < BLOCK_WORDS; i++)
            x[i] = (float)(int32_t)(be32toh(lanes[i]) - offset) * (float)scale;
    else
        for (int i = 0; i < BLOCK_WORDS; i++)
            x[i] = (float)((double)(int32_t)(be32toh(lanes[i]) - offset) * scale);
}

/* ---- 16-bit lanes. Word i holds value i in its high half, and i + BLOCK_WORDS in its low. ---- */

/* Rounding up must stay inside the lane, since clamping would bias it. */
static uint16_t exponent_16(uint32_t largest, bool dense, uint32_t world) {
    (void)dense;
    const int free = headroom(world);
    return exponent_of(largest + (largest >> 23 ? (1u << (9 + free)) - 1 : largest >> (14 - free)),
                       free);
}

/* Drop the low 16 bits of a 32-bit lane, rounding up with their value as the chance. */
static inline uint32_t round_randomly(float value, float first, float second, uint32_t seed) {
    union { float value; uint32_t bits; } number = {value};
    int32_t fine = (int32_t)rintf(value * first * second);
    return (uint32_t)((fine + (int32_t)(scramble(number.bits ^ seed) & 0xffff)) >> 16);
}

VECTORIZED static void encode_16(const struct scale *s, uint32_t rank, const float *restrict x,
                                 bool add, uint8_t *restrict bytes) {
    word *lanes = (word *)bytes;
    const uint32_t stride = 0x9e3779b9u, offset = (bias(s) >> 16) * 0x10001u;
    const uint32_t kept = add ? UINT32_MAX : 0;
    const int power = shift(s);
    const float first = power_of_two(power / 2), second = power_of_two(power - power / 2);
    uint32_t seed = scramble(scramble(rank + 1) + s->block);
    for (int i = 0; i < BLOCK_WORDS; i++, seed += 2 * stride)
        lanes[i] = htobe32((be32toh(lanes[i]) & kept) + offset +
                           (round_randomly(x[i], first, second, seed) << 16) +
                           round_randomly(x[i + BLOCK_WORDS], first, second, seed + stride));
}

VECTORIZED static void decode_16(const struct scale *s, const uint8_t *restrict bytes,
                                 float *restrict x) {
    const word *lanes = (const word *)bytes;
    const uint32_t offset = (bias(s) >> 16) * s->world;
    const double scale = unit(s) * 65536;
    for (int i = 0; i < BLOCK_WORDS; i++) {
        uint32_t both = be32toh(lanes[i]);
        x[i] = (float)((double)(int32_t)((both >> 16) - offset) * scale);
        x[i + BLOCK_WORDS] = (float)((double)(int32_t)((both & 0xffff) - offset) * scale);
    }
}

/* ---- Words as they are ---- */

static uint16_t exponent_verbatim(uint32_t largest, bool dense, uint32_t world) {
    (void)largest, (void)dense, (void)world;
    return 1;
}

static void encode_verbatim(const struct scale *s, uint32_t rank, const float *x, bool add,
                            uint8_t *bytes) {
    (void)s, (void)rank, (void)add;
    memcpy(bytes, x, BLOCK_BYTES);
}

static void decode_verbatim(const struct scale *s, const uint8_t *bytes, float *x) {
    (void)s;
    memcpy(x, bytes, BLOCK_BYTES);
}

/* ---- The table ---- */

static const struct codec CODECS[] = {
    {32, BLOCK_WORDS, MOST_RANKS, false, 0.99, exponent_32, encode_32, decode_32, NULL, NULL},
    /* 64 ranks leave each a sign and 9 bits. */
    {16, 2 * BLOCK_WORDS, 64, true, 0.99, exponent_16, encode_16, decode_16, NULL, NULL},
    /* 32 ranks leave each about 7 levels. */
    {8, 4 * BLOCK_WORDS, 32, true, 1.0 / 24, exponent_8, encode_8, decode_8, rounds_8, tally_8},
};

const struct codec *codec_at(uint32_t index) {
    return index < sizeof CODECS / sizeof *CODECS ? &CODECS[index] : NULL;
}

const struct codec *codec_verbatim(void) {
    static const struct codec verbatim = {.precision = 32,
                                          .block_values = BLOCK_WORDS,
                                          .most_ranks = MOST_RANKS,
                                          .exponent = exponent_verbatim,
                                          .encode = encode_verbatim,
                                          .decode = decode_verbatim};
    return &verbatim;
}

void exponents_merge(uint16_t *into, const uint16_t *other, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        const uint16_t dense = (into[i] | other[i]) & EXPONENT_DENSE;
        const uint16_t own = into[i] | dense, theirs = other[i] | dense;
        into[i] = own > theirs ? own : theirs;
    }
}

#include "codec.h"

#include <endian.h>
#include <math.h>
#include <stddef.h>

#include "queue.h"
#include "vector.h"

/* The bits of a lane that stay free so that `world` values add without a carry. */
static inline int headroom(uint32_t world) { return world > 1 ? 32 - __builtin_clz(world - 1) : 1; }

/* A value times 2^shift fills the signed range of a 32-bit lane. */
static inline int shift(const struct scale *s) {
    return 31 - headroom(s->world) - ((int)s->exponent - EXPONENT_BIAS);
}

static inline uint32_t bias(const struct scale *s) { return 1u << (31 - headroom(s->world)); }

static inline float power_of_two(int power) {
    union { uint32_t bits; float value; } number = {(uint32_t)(power + 127) << 23};
    return number.value;
}

/* What 1 in a 32-bit lane stands for in the result. */
static inline double unit(const struct scale *s) {
    union { uint64_t bits; double value; } number = {(uint64_t)(1023 - shift(s)) << 52};
    return number.value / s->divisor;
}

/* ---- 32-bit lanes ---- */

static uint16_t exponent_32(uint32_t largest, uint32_t world) {
    if (!largest) return 0;
    int exponent = largest >> 23 ? (int)(largest >> 23) + 23 : 32 - __builtin_clz(largest);
    return exponent + headroom(world) >= 128 + EXPONENT_BIAS ? EXPONENT_REDO : (uint16_t)exponent;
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
static uint16_t exponent_16(uint32_t largest, uint32_t world) {
    const int free = headroom(world);
    return exponent_32(largest + (largest >> 23 ? (1u << (9 + free)) - 1 : largest >> (14 - free)),
                       world);
}

static inline uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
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

static const struct codec CODECS[] = {
    {32, BLOCK_WORDS, MOST_RANKS, false, exponent_32, encode_32, decode_32},
    /* 64 ranks leave each a sign and 9 bits. */
    {16, 2 * BLOCK_WORDS, 64, true, exponent_16, encode_16, decode_16},
};

const struct codec *codec_at(uint32_t index) {
    return index < sizeof CODECS / sizeof *CODECS ? &CODECS[index] : NULL;
}

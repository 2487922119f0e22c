#include "codec.h"

#include <endian.h>
#include <math.h>
#include <sched.h>
#include <string.h>

/* The loops below are written for the vectorizer; the loader picks the widest build that the
 * processor runs. Arm's vector instructions are part of its base set. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

enum { YIELD_BLOCKS = 512, INFINITY_BITS = 0x7f800000 };

typedef uint32_t __attribute__((aligned(1), may_alias)) word;

/* The bits of a lane that stay free so that `world` values add without a carry. */
static inline int headroom(const struct tensor *t) {
    return t->world > 1 ? 32 - __builtin_clz(t->world - 1) : 1;
}

/* A value times 2^shift fills the signed range of a 32-bit lane. */
static inline int shift(const struct tensor *t, uint16_t exponent) {
    return 31 - headroom(t) - (exponent - EXPONENT_BIAS);
}

static inline uint32_t bias(const struct tensor *t) { return 1u << (31 - headroom(t)); }

static inline float power_of_two(int power) {
    union { uint32_t bits; float value; } number = {(uint32_t)(power + 127) << 23};
    return number.value;
}

static inline float *values(const struct tensor *t, uint32_t rank, uint32_t block) {
    return t->data[rank] + (size_t)block * BLOCK_WORDS * t->lanes;
}

static inline int fits_lanes(uint16_t exponent) { return exponent <= 128 + EXPONENT_BIAS; }

/* The part that holds a block. `block` becomes its number there. */
static inline const struct tensor *locate(const struct tensor *t, uint32_t *block) {
    for (; t->more && *block >= t->count; t++) *block -= t->count;
    return t;
}

uint64_t tensor_filled(const struct tensor *t) {
    for (uint64_t before = 0;; before += t++->count) {
        uint64_t least = t->count;
        for (uint32_t rank = 0; rank < t->local; rank++) {
            uint64_t filled = __atomic_load_n(t->filled[rank], __ATOMIC_ACQUIRE);
            least = filled < least ? filled : least;
        }
        if (least < t->count || !t->more) return before + least;
    }
}

/* Finding the largest value here, while the block is in registers, saves the agent a pass. */
VECTORIZED static uint32_t copy_block(word *to, const word *from) {
    uint32_t largest = 0;
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int i = 0; i < BLOCK_WORDS; i++) {
        uint32_t magnitude = (to[i] = from[i]) & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
}

void buffer_fill(float *data, uint32_t *largest, uint64_t *filled, uint64_t first,
                 const float *from, uint64_t count, uint32_t lanes, uint32_t ceiling) {
    const uint64_t size = BLOCK_WORDS * lanes;
    for (uint64_t at = 0, block = first; at < count; at += size) {
        float *to = data + block * size;
        const float *source = from + at;
        if (count - at < size) {
            source = memmove(to, source, (count - at) * sizeof *to);
            memset(to + (count - at), 0, (size - (count - at)) * sizeof *to);
        }
        uint32_t most = 0;
        for (uint64_t i = 0; i < size; i += BLOCK_WORDS) {
            uint32_t magnitude = copy_block((word *)to + i, (const word *)source + i);
            most = magnitude > most ? magnitude : most;
        }
        /* A block that is left out is its own result, which must not be -0 on some ranks. */
        if (!most) memset(to, 0, size * sizeof *to);
        largest[block] = most < ceiling ? most : INFINITY_BITS;
        if (++block % 64 == 0 || count - at <= size)
            __atomic_store_n(filled, block, __ATOMIC_RELEASE);
        /* On a busy host, what is copied can then leave while the rest is. */
        if (block * lanes % YIELD_BLOCKS == 0) sched_yield();
    }
}

int has_zero_blocks(const void *data, uint64_t blocks, uint32_t block_words,
                    uint32_t mask, uint64_t enough) {
    for (const word *block = data; enough && blocks--; block += block_words) {
        uint32_t bits = 0;
        if (block[0] & mask) continue;
        for (uint32_t i = 0; i < block_words; i++) bits |= block[i];
        enough -= !(bits & mask);
    }
    return !enough;
}

void block_prefetch(const struct tensor *t, uint32_t block) {
    t = locate(t, &block);
    for (uint32_t rank = 0; rank < t->local; rank++)
        for (uint32_t i = 0; i < BLOCK_WORDS * t->lanes; i += 16)
            __builtin_prefetch(values(t, rank, block) + i);
}

uint16_t block_exponent(const struct tensor *t, uint32_t block) {
    t = locate(t, &block);
    uint32_t largest = 0;
    for (uint32_t rank = 0; rank < t->local; rank++)
        largest = t->largest[rank][block] > largest ? t->largest[rank][block] : largest;
    if (largest == 0) return 0;
    /* Rounding up must stay inside a 16-bit lane, since clamping would bias it. */
    if (t->lanes == 2)
        largest += largest >> 23 ? (1u << (9 + headroom(t))) - 1 : largest >> (14 - headroom(t));
    int exponent = largest >> 23 ? (int)(largest >> 23) + 23 : 32 - __builtin_clz(largest);
    return exponent + headroom(t) >= 128 + EXPONENT_BIAS ? EXPONENT_REDO : (uint16_t)exponent;
}

VECTORIZED static void quantize_32(const struct tensor *t, uint32_t block, uint16_t exponent,
                                   const word *addend, word *lanes) {
    uint32_t sum[BLOCK_WORDS] __attribute__((aligned(64)));
    const uint32_t offset = bias(t) * t->local;
    const int32_t limit = (int32_t)bias(t) - 1;
    /* In two factors, because one float cannot hold the scale that denormals need. */
    const int power = shift(t, exponent);
    const float first = power_of_two(power / 2), second = power_of_two(power - power / 2);

    if (addend)
        for (int i = 0; i < BLOCK_WORDS; i++) sum[i] = offset + be32toh(addend[i]);
    else
        for (int i = 0; i < BLOCK_WORDS; i++) sum[i] = offset;
    for (uint32_t rank = 0; rank < t->local; rank++) {
        const float *x = values(t, rank, block);
        for (int i = 0; i < BLOCK_WORDS; i++) {
            int32_t q = (int32_t)rintf(x[i] * first * second);
            sum[i] += (uint32_t)(q > limit ? limit : q);
        }
    }
    for (int i = 0; i < BLOCK_WORDS; i++) lanes[i] = htobe32(sum[i]);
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

/* Word i holds value i in its high half, and value i + BLOCK_WORDS in its low half. */
VECTORIZED static void quantize_16(const struct tensor *t, uint32_t block, uint16_t exponent,
                                   const word *addend, word *lanes) {
    const uint32_t stride = 0x9e3779b9u;
    uint32_t sum[BLOCK_WORDS] __attribute__((aligned(64)));
    const uint32_t offset = (bias(t) >> 16) * t->local * 0x10001u;
    const int power = shift(t, exponent);
    const float first = power_of_two(power / 2), second = power_of_two(power - power / 2);

    if (addend)
        for (int i = 0; i < BLOCK_WORDS; i++) sum[i] = offset + be32toh(addend[i]);
    else
        for (int i = 0; i < BLOCK_WORDS; i++) sum[i] = offset;
    for (uint32_t rank = 0; rank < t->local; rank++) {
        const float *x = values(t, rank, block);
        uint32_t seed = scramble(scramble(t->ranks[rank] + 1) + block);
        for (int i = 0; i < BLOCK_WORDS; i++, seed += 2 * stride)
            sum[i] += (round_randomly(x[i], first, second, seed) << 16) +
                      round_randomly(x[i + BLOCK_WORDS], first, second, seed + stride);
    }
    for (int i = 0; i < BLOCK_WORDS; i++) lanes[i] = htobe32(sum[i]);
}

static inline void quantize(const struct tensor *t, uint32_t block, uint16_t exponent,
                            const word *addend, word *lanes) {
    t = locate(t, &block);
    (t->lanes == 2 ? quantize_16 : quantize_32)(t, block, exponent, addend, lanes);
}

void block_encode(const struct tensor *t, uint32_t block, uint16_t exponent, uint8_t *lanes) {
    if (fits_lanes(exponent))
        quantize(t, block, exponent, NULL, (word *)lanes);
    else
        memset(lanes, 0, BLOCK_BYTES);
}

VECTORIZED static void dequantize_32(const word *restrict lanes, uint32_t offset, double scale,
                                     float *restrict x) {
    /* The product is exact in a double (for a sum), so the result is rounded once. */
    for (int i = 0; i < BLOCK_WORDS; i++)
        x[i] = (float)((double)(int32_t)(be32toh(lanes[i]) - offset) * scale);
}

VECTORIZED static void dequantize_16(const word *restrict lanes, uint32_t offset, double scale,
                                     float *restrict x) {
    for (int i = 0; i < BLOCK_WORDS; i++) {
        uint32_t both = be32toh(lanes[i]);
        x[i] = (float)((double)(int32_t)((both >> 16) - offset) * scale);
        x[i + BLOCK_WORDS] = (float)((double)(int32_t)((both & 0xffff) - offset) * scale);
    }
}

void block_decode(const struct tensor *t, uint32_t block, uint16_t exponent, const uint8_t *lanes) {
    if (!fits_lanes(exponent)) return;
    t = locate(t, &block);
    union { uint64_t bits; double value; } unit = {(uint64_t)(1023 - shift(t, exponent)) << 52};
    float *result = values(t, 0, block);
    const double scale = unit.value / t->divisor;
    if (t->lanes == 2)
        dequantize_16((const word *)lanes, (bias(t) >> 16) * t->world, scale * 65536, result);
    else
        dequantize_32((const word *)lanes, bias(t) * t->world, scale, result);
    for (uint32_t rank = 1; rank < t->local; rank++)
        memcpy(values(t, rank, block), result, BLOCK_BYTES * t->lanes);
    __atomic_store_n(&t->done[block], 1, __ATOMIC_RELEASE);
}

void tensor_exponents(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                      uint16_t *exponents) {
    for (uint32_t i = 0; i < count; i++) exponents[i] = block_exponent(t, blocks[i]);
}

void tensor_add(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                const uint16_t *exponents, uint8_t *lanes) {
    for (uint32_t i = 0; i < count; i++, lanes += BLOCK_BYTES)
        if (fits_lanes(exponents[i]))
            quantize(t, blocks[i], exponents[i], (word *)lanes, (word *)lanes);
}

void tensor_decode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                   const uint16_t *exponents, const uint8_t *lanes) {
    for (uint32_t i = 0; i < count; i++, lanes += BLOCK_BYTES)
        block_decode(t, blocks[i], exponents[i], lanes);
}

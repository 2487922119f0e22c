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

enum { YIELD_BLOCKS = 512 };

typedef uint32_t __attribute__((aligned(1), may_alias)) word;

/* The bits of a lane that stay free so that `world` values add without a carry. */
static inline int headroom(const struct tensor *t) {
    return t->world > 1 ? 32 - __builtin_clz(t->world - 1) : 1;
}

/* A value times 2^shift fills a lane's signed range. */
static inline int shift(const struct tensor *t, uint16_t exponent) {
    return 31 - headroom(t) - (exponent - EXPONENT_BIAS);
}

static inline uint32_t bias(const struct tensor *t) { return 1u << (31 - headroom(t)); }

static inline float power_of_two(int power) {
    union { uint32_t bits; float value; } number = {(uint32_t)(power + 127) << 23};
    return number.value;
}

static inline float *values(const struct tensor *t, uint32_t rank, uint32_t block) {
    return t->data[rank] + (size_t)block * BLOCK_WORDS;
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
                 const float *from, uint64_t count) {
    for (uint64_t at = 0, block = first; at < count; at += BLOCK_WORDS) {
        float *to = data + block * BLOCK_WORDS;
        const float *source = from + at;
        if (count - at < BLOCK_WORDS) {
            source = memmove(to, source, (count - at) * sizeof *to);
            memset(to + (count - at), 0, (BLOCK_WORDS - (count - at)) * sizeof *to);
        }
        largest[block] = copy_block((word *)to, (const word *)source);
        if (++block % 64 == 0 || count - at <= BLOCK_WORDS)
            __atomic_store_n(filled, block, __ATOMIC_RELEASE);
        /* On a busy host, what is copied can then leave while the rest is. */
        if (block % YIELD_BLOCKS == 0) sched_yield();
    }
}

void block_prefetch(const struct tensor *t, uint32_t block) {
    t = locate(t, &block);
    for (uint32_t rank = 0; rank < t->local; rank++)
        for (int i = 0; i < BLOCK_WORDS; i += 16) __builtin_prefetch(values(t, rank, block) + i);
}

uint16_t block_exponent(const struct tensor *t, uint32_t block) {
    t = locate(t, &block);
    uint32_t largest = 0;
    for (uint32_t rank = 0; rank < t->local; rank++)
        largest = t->largest[rank][block] > largest ? t->largest[rank][block] : largest;
    if (largest == 0) return 0;
    int exponent = largest >> 23 ? (int)(largest >> 23) + 23 : 32 - __builtin_clz(largest);
    return exponent + headroom(t) >= 128 + EXPONENT_BIAS ? EXPONENT_REDO : (uint16_t)exponent;
}

VECTORIZED static void quantize(const struct tensor *t, uint32_t block, uint16_t exponent,
                                const word *addend, word *lanes) {
    t = locate(t, &block);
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

void block_encode(const struct tensor *t, uint32_t block, uint16_t exponent, uint8_t *lanes) {
    if (fits_lanes(exponent))
        quantize(t, block, exponent, NULL, (word *)lanes);
    else
        memset(lanes, 0, BLOCK_BYTES);
}

VECTORIZED static void dequantize(const word *restrict lanes, uint32_t offset, double scale,
                                  float *restrict x) {
    /* The product is exact in a double (for a sum), so the result is rounded once. */
    for (int i = 0; i < BLOCK_WORDS; i++)
        x[i] = (float)((double)(int32_t)(be32toh(lanes[i]) - offset) * scale);
}

void block_decode(const struct tensor *t, uint32_t block, uint16_t exponent, const uint8_t *lanes) {
    if (!fits_lanes(exponent)) return;
    t = locate(t, &block);
    union { uint64_t bits; double value; } unit = {(uint64_t)(1023 - shift(t, exponent)) << 52};
    float *result = values(t, 0, block);
    dequantize((const word *)lanes, bias(t) * t->world, unit.value / t->divisor, result);
    for (uint32_t rank = 1; rank < t->local; rank++)
        memcpy(values(t, rank, block), result, BLOCK_BYTES);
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

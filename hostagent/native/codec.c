#include "codec.h"

#include <endian.h>
#include <math.h>
#include <string.h>

/* The loops below are written for the vectorizer; the loader picks the widest build that the
 * processor runs. Arm's vector instructions are part of its base set. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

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

uint64_t tensor_filled(const struct tensor *t) {
    uint64_t least = UINT64_MAX;
    for (uint32_t rank = 0; rank < t->local; rank++) {
        uint64_t filled = __atomic_load_n(t->filled[rank], __ATOMIC_ACQUIRE);
        least = filled < least ? filled : least;
    }
    return least;
}

VECTORIZED static uint32_t largest_magnitude(const struct tensor *t, uint32_t block) {
    uint32_t largest = 0;
    for (uint32_t rank = 0; rank < t->local; rank++) {
        const word *bits = (const word *)values(t, rank, block);
        for (int i = 0; i < BLOCK_WORDS; i++) {
            uint32_t magnitude = bits[i] & 0x7fffffff;
            largest = magnitude > largest ? magnitude : largest;
        }
    }
    return largest;
}

uint16_t block_exponent(const struct tensor *t, uint32_t block) {
    uint32_t largest = largest_magnitude(t, block);
    if (largest == 0) return 0;
    int exponent = largest >> 23 ? (int)(largest >> 23) + 23 : 32 - __builtin_clz(largest);
    return exponent + headroom(t) >= 128 + EXPONENT_BIAS ? EXPONENT_REDO : (uint16_t)exponent;
}

VECTORIZED static void quantize(const struct tensor *t, uint32_t block, uint16_t exponent,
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

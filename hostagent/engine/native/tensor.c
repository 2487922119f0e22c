#include "tensor.h"

#include <string.h>

#include "wait.h"

enum { PREFETCH_BLOCKS = 3 };

static inline const struct part *part_of(const struct tensor *t, uint32_t block) {
    const struct part *p = t->part;
    while (block >= p->end) p++;
    return p;
}

static inline float *values_of(const struct part *p, uint32_t index, uint32_t block) {
    return p->buffers[index].values + (size_t)(block - p->first) * p->buffers[index].block_values;
}

static inline bool fits_lanes(uint16_t exponent) {
    return (exponent & ~EXPONENT_DENSE) <= 128 + EXPONENT_BIAS;
}

static inline uint16_t *tallies_of(const struct tensor *t, uint32_t block) {
    return t->codec->tally ? t->tallies + (size_t)block * TALLY_ROUNDS * TALLIES : NULL;
}

static inline struct scale scale_of(const struct tensor *t, const struct part *p, uint32_t block,
                                    uint16_t exponent) {
    return (struct scale){exponent & ~(uint32_t)EXPONENT_DENSE, t->world, t->divisor,
                          block - p->first, exponent & EXPONENT_DENSE, tallies_of(t, block)};
}

uint32_t tensor_filled(const struct tensor *t) {
    for (const struct part *p = t->part; p < t->part + t->parts; p++) {
        uint64_t filled = p->end - p->first;
        for (uint32_t i = 0; i < t->local; i++)
            filled = least(filled, LOAD(p->buffers[i].header->filled));
        if (p->first + filled < p->end) return p->first + (uint32_t)filled;
    }
    return t->count;
}

bool tensor_sparse(const struct tensor *t) {
    for (const struct part *p = t->part; p < t->part + t->parts; p++) {
        bool all = true;
        for (uint32_t i = 0; i < t->local; i++) all &= p->buffers[i].header->sparse != 0;
        if (all) return true;
    }
    return false;
}

void block_prefetch(const struct tensor *t, uint32_t block) {
    const struct part *p = part_of(t, block);
    for (uint32_t i = 0; i < t->local; i++)
        for (uint32_t at = 0; at < t->codec->block_values; at += 16)
            __builtin_prefetch(values_of(p, i, block) + at);
}

uint16_t block_exponent(const struct tensor *t, uint32_t block) {
    const struct part *p = part_of(t, block);
    uint32_t largest = 0;
    bool dense = false;
    for (uint32_t i = 0; i < t->local; i++) {
        const uint32_t own = p->buffers[i].largest[block - p->first];
        largest = (own & LARGEST_BITS) > largest ? own & LARGEST_BITS : largest;
        dense |= own > LARGEST_BITS;
    }
    return t->codec->exponent(largest, dense, t->world);
}

void block_encode(const struct tensor *t, uint32_t block, uint16_t exponent, bool add,
                  uint8_t *lanes) {
    const struct part *p = part_of(t, block);
    const struct scale scale = scale_of(t, p, block, exponent);
    for (uint32_t i = 0; fits_lanes(exponent) && i < t->local; i++)
        if (t->source == EVERY_RANK || t->source == t->ranks[i]) {
            t->codec->encode(&scale, t->ranks[i], values_of(p, i, block), add, lanes);
            add = true;
        }
    if (!add) memset(lanes, 0, BLOCK_BYTES);
}

/* The first local rank has the block's result. */
static inline void share_result(const struct tensor *t, const struct part *p, uint32_t block) {
    for (uint32_t i = 1; i < t->local; i++)
        memcpy(values_of(p, i, block), values_of(p, 0, block),
               t->codec->block_values * sizeof(float));
    __atomic_store_n(&t->done[block], 1, __ATOMIC_RELEASE);
}

void block_decode(const struct tensor *t, uint32_t block, uint16_t exponent, const uint8_t *lanes) {
    if (!fits_lanes(exponent)) return;
    const struct part *p = part_of(t, block);
    const struct scale scale = scale_of(t, p, block, exponent);
    t->codec->decode(&scale, lanes, values_of(p, 0, block));
    share_result(t, p, block);
}

void tensor_exponents(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                      uint16_t *exponents) {
    for (uint32_t i = 0; i < count; i++) exponents[i] = block_exponent(t, blocks[i]);
}

void tensor_encode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                   const uint16_t *exponents, bool add, uint8_t *lanes) {
    for (uint32_t i = 0; i < count; i++, lanes += BLOCK_BYTES) {
        if (i + PREFETCH_BLOCKS < count) block_prefetch(t, blocks[i + PREFETCH_BLOCKS]);
        block_encode(t, blocks[i], exponents[i], add, lanes);
    }
}

void tensor_decode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                   const uint16_t *exponents, const uint8_t *lanes) {
    for (uint32_t i = 0; i < count; i++, lanes += BLOCK_BYTES) {
        if (i + PREFETCH_BLOCKS < count) block_prefetch(t, blocks[i + PREFETCH_BLOCKS]);
        block_decode(t, blocks[i], exponents[i], lanes);
    }
}

static inline bool takes_part(const struct tensor *t, uint32_t round, uint16_t exponent) {
    return t->codec->tally && fits_lanes(exponent) && round < t->codec->rounds(exponent);
}

uint64_t tensor_tally_bytes(const struct tensor *t, uint32_t round, uint32_t count,
                            const uint16_t *exponents) {
    uint64_t blocks = 0;
    for (uint32_t i = 0; t->codec->tally && i < count; i++)
        blocks += takes_part(t, round, exponents[i]);
    return blocks * TALLIES * sizeof(uint16_t);
}

void tensor_tally(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                  const uint16_t *exponents, uint32_t round, uint16_t *tallies) {
    for (uint32_t i = 0; i < count; i++) {
        if (!takes_part(t, round, exponents[i])) continue;
        const struct part *p = part_of(t, blocks[i]);
        const struct scale scale = scale_of(t, p, blocks[i], exponents[i]);
        for (uint32_t member = 0; member < t->local; member++)
            t->codec->tally(&scale, round, values_of(p, member, blocks[i]), tallies);
        tallies += TALLIES;
    }
}

void tensor_keep_tallies(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                         const uint16_t *exponents, uint32_t round, const uint16_t *tallies) {
    for (uint32_t i = 0; i < count; i++) {
        if (!takes_part(t, round, exponents[i])) continue;
        memcpy(tallies_of(t, blocks[i]) + round * TALLIES, tallies, TALLIES * sizeof *tallies);
        tallies += TALLIES;
    }
}

void tensor_load(const struct tensor *t, const uint32_t *blocks, uint32_t count, uint32_t index,
                 float *values) {
    const size_t size = t->codec->block_values;
    for (uint32_t i = 0; i < count; i++, values += size)
        memcpy(values, values_of(part_of(t, blocks[i]), index, blocks[i]), size * sizeof *values);
}

void tensor_store(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                  const float *values) {
    const size_t size = t->codec->block_values;
    for (uint32_t i = 0; i < count; i++, values += size) {
        const struct part *p = part_of(t, blocks[i]);
        memcpy(values_of(p, 0, blocks[i]), values, size * sizeof *values);
        share_result(t, p, blocks[i]);
    }
}

#include "tensor.h"

#include <string.h>

#include "lanes.h"
#include "stream.h"
#include "vector.h"
#include "wait.h"

enum { MAGNITUDE = 0x7fffffff, INFINITY_BITS = 0x7f800000, STREAMS = 4 };

#define FOR_EACH_OPERAND(o, t) \
    for (const struct operand *o = (t)->operands; o < (t)->operands + (t)->roster->local; o++)

uint64_t tensor_starved(const struct tensor *t, uint64_t bytes) {
    uint64_t starved = 0;
    FOR_EACH_OPERAND(o, t)
        if (o->filled && LOAD(*o->filled) < bytes) starved |= 1ull << (o - t->operands);
    return starved;
}

static bool writes_to(const struct operand *o, const uint8_t *start, uint64_t bytes) {
    const uintptr_t own = (uintptr_t)o->output, other = (uintptr_t)start;
    return o->first < o->end && own < other + bytes && other < own + (o->end - o->first);
}

bool tensors_overlap(const struct tensor *a, const struct tensor *b) {
    const struct operand *p = b->operands;
    FOR_EACH_OPERAND(o, a) {
        if (writes_to(o, p->input, b->bytes) || writes_to(p, o->input, a->bytes) ||
            writes_to(o, p->output, p->end - p->first))
            return true;
        p++;
    }
    return false;
}

static void store(const struct operand *o, uint64_t offset, uint64_t bytes, const void *result,
                  bool cached) {
    const uint64_t start = greatest(offset, o->first), end = least(offset + bytes, o->end);
    if (start >= end) return;
    uint8_t *to = o->output + (start - o->first);
    const uint8_t *from = (const uint8_t *)result + (start - offset);
    if (cached)
        memcpy(to, from, end - start);
    else
        stream_copy(to, from, end - start);
}

void tensor_store(const struct tensor *t, uint64_t offset, uint64_t bytes, const void *result) {
    FOR_EACH_OPERAND(o, t) store(o, offset, bytes, result, t->bytes <= CACHED_BYTES);
}

void tensor_store_cached(const struct tensor *t, uint64_t offset, uint64_t bytes,
                         const void *result) {
    FOR_EACH_OPERAND(o, t) store(o, offset, bytes, result, true);
}

uint32_t block_length(const struct tensor *t, uint64_t block) {
    return (uint32_t)least(block_bytes(t), t->bytes - block * block_bytes(t)) / 4;
}

const float *block_input(const struct tensor *t, uint32_t member, uint64_t block, float *spare) {
    const uint8_t *input = t->operands[member].input + block * block_bytes(t);
    const uint32_t length = block_length(t, block);
    if (length == t->codec->block_values) return (const float *)input;
    memset(spare + length, 0, block_bytes(t) - 4 * length);
    return memcpy(spare, input, 4 * length);
}

/* ---- Surveys ---- */

struct extremes {
    uint32_t least, largest;
};

VECTORIZED static struct extremes extremes_of(const word *values, uint32_t count) {
    uint32_t least = UINT32_MAX, largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t magnitude = values[i] & MAGNITUDE;
        least = magnitude < least ? magnitude : least;
        largest = magnitude > largest ? magnitude : largest;
    }
    return (struct extremes){least, largest};
}

/* The same, of the values that are finite and not zero. */
VECTORIZED static struct extremes ordinary_extremes(const word *values, uint32_t count) {
    uint32_t below = UINT32_MAX - 1, largest = 0;
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t magnitude = values[i] & MAGNITUDE;
        const uint32_t finite = magnitude & -(uint32_t)(magnitude < INFINITY_BITS);
        below = finite - 1 < below ? finite - 1 : below;
        largest = finite > largest ? finite : largest;
    }
    return (struct extremes){below + 1, largest};
}

VECTORIZED static uint64_t runs_of(const word *values, uint32_t runs) {
    uint64_t found = 0;
    for (uint32_t run = 0; run < runs; run++, values += RUN_VALUES) {
        uint32_t bits = 0;
        _Pragma("GCC unroll 1") for (int i = 0; i < RUN_VALUES; i++) bits |= values[i];
        found |= (uint64_t)(bits << 1 != 0) << run;
    }
    return found;
}

static void block_survey(const struct tensor *t, uint64_t block, struct survey *s) {
    const uint32_t length = block_length(t, block), runs = t->codec->block_values / RUN_VALUES;
    const uint32_t world = t->roster->world;
    const union { float value; uint32_t bits; } given = {t->request.ceiling};
    const uint32_t ceiling =
        given.bits ? (uint32_t)least(given.bits, INFINITY_BITS) : INFINITY_BITS;
    uint32_t largest = 0;
    *s = (struct survey){.smallest = UINT32_MAX};
    FOR_EACH_OPERAND(o, t) {
        const word *values = (const word *)(o->input + block * block_bytes(t));
        struct extremes found = extremes_of(values, length);
        if (!found.largest) continue;
        s->floor = (uint32_t)greatest(s->floor, found.least);
        s->special |= found.largest >= ceiling;
        /* Only a block with a zero is searched. A short one goes whole: it may be rotated. */
        const bool whole = found.least || length < t->codec->block_values;
        s->runs |= whole ? UINT64_MAX >> (64 - runs) : runs_of(values, runs);
        if (!found.least || found.largest >= INFINITY_BITS)
            found = ordinary_extremes(values, length);
        s->smallest = (uint32_t)least(s->smallest, found.least);
        largest = (uint32_t)greatest(largest, found.largest);
    }
    s->exponent = t->codec->exponent(largest, world);
    s->special |= s->exponent + headroom(world) + t->codec->growth >= 128 + EXPONENT_BIAS;
}

/* Memory delivers more when it is read in several places at once. */
void tensor_survey(const struct tensor *t, uint64_t first, uint32_t count, struct survey *surveys) {
    const uint32_t each = (uint32_t)divide_up(count, STREAMS);
    for (uint32_t step = 0; step < each; step++)
        for (uint32_t i = step; i < count; i += each) block_survey(t, first + i, &surveys[i]);
}

/* ---- Lanes ---- */

void block_encode(const struct tensor *t, uint64_t block, const struct scale *s, uint8_t *lanes) {
    float spare[MAX_BLOCK_VALUES];
    for (uint32_t i = 0; i < t->roster->local; i++) {
        prefetch_ahead(t->operands[i].input + block * block_bytes(t), block_bytes(t));
        t->codec->encode(s, t->roster->ranks[i], block_input(t, i, block, spare), i > 0, lanes);
    }
}

void block_tally(const struct tensor *t, uint64_t block, const struct scale *s, uint32_t round,
                 uint16_t *tallies) {
    float spare[MAX_BLOCK_VALUES];
    for (uint32_t i = 0; i < t->roster->local; i++)
        t->codec->tally(s, round, block_input(t, i, block, spare), tallies);
}

void block_decode(const struct tensor *t, uint64_t block, const struct scale *s,
                  const uint8_t *lanes) {
    const uint64_t start = block * block_bytes(t);
    const struct operand *first = t->operands;
    const bool inside = first->first <= start && start + block_bytes(t) <= first->end;
    _Alignas(64) float spare[MAX_BLOCK_VALUES];
    const bool in_place = inside && t->bytes <= CACHED_BYTES;
    float *result = in_place ? (float *)(first->output + (start - first->first)) : spare;
    t->codec->decode(s, lanes, result);
    FOR_EACH_OPERAND(o, t)
        if (o > first || !in_place)
            store(o, start, block_bytes(t), result, t->bytes <= CACHED_BYTES);
}

/* A kept zero may stay as the result, which must not be -0 on some ranks. */
VECTORIZED static void blend(float *restrict to, const word *restrict input,
                             const word *restrict result, const uint8_t *restrict kept,
                             uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t own = input[i] & -(uint32_t)(input[i] << 1 != 0), total = result[i];
        ((word *)to)[i] = kept[i] ? own : total;
    }
}

void block_store_except(const struct tensor *t, uint64_t block, const float *result,
                        const uint8_t *kept) {
    const uint64_t offset = block * block_bytes(t);
    const uint32_t length = block_length(t, block);
    float blended[MAX_BLOCK_VALUES];
    FOR_EACH_OPERAND(o, t) {
        blend(blended, (const word *)(o->input + offset), (const word *)result, kept, length);
        store(o, offset, 4 * length, blended, true);
    }
}

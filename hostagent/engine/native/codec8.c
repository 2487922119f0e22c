/* 8-bit lanes. A block is 16 runs of 64 values, and each run has a step of its own.
 *
 * The first tally adds up the ranks' peaks in a run. A lane's 256 levels span that total, and each
 * rank has its peak's part of them. So no sum can leave its lane, and none needs a second try.
 *
 * A run is rotated first, which flattens its peak. That would put error onto a value that is zero
 * on every rank, so a block that may have one is left as it is. There, each rank's zero must lie
 * on a whole level, and the second tally adds up those levels. */
#include "codec8.h"

#include <math.h>
#include <string.h>

#include "lanes.h"
#include "vector.h"

enum {
    RUN = BLOCK_BYTES / TALLIES,
    AHEAD = 8, /* runs that are fetched before their turn */
    FINE = 1 << 16, /* parts of a level, in which values are held until they are rounded */
};

typedef float row __attribute__((vector_size(8 * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(sizeof(row))));

union run {
    float values[RUN];
    uint32_t bits[RUN];
    row rows[RUN / 8];
};

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8") /* so that a run stays in registers */

/* ---- The rotation: seeded signs, then a Hadamard transform, which is its own inverse times 64 */

INLINE void flip_signs(union run *r, uint32_t block, uint32_t index) {
    UNROLLED for (uint32_t i = 0; i < RUN / 8; i++) {
        const uint32_t signs = scramble((block * TALLIES + index) * 2 + i / 4 + 1) << i % 4 * 8;
        const words each = ((words){0} + signs) << (words){0, 1, 2, 3, 4, 5, 6, 7};
        r->rows[i] = (row)((words)r->rows[i] ^ (each & 0x80000000u));
    }
}

INLINE void hadamard(union run *r) {
    UNROLLED for (int i = 0; i < RUN / 8; i++) {
        row v = r->rows[i];
        v = (row){v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]} +
            v * (row){1, -1, 1, -1, 1, -1, 1, -1};
        v = (row){v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]} +
            v * (row){1, 1, -1, -1, 1, 1, -1, -1};
        r->rows[i] = (row){v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]} +
                     v * (row){1, 1, 1, 1, -1, -1, -1, -1};
    }
    UNROLLED for (int span = 1; span < RUN / 8; span *= 2)
        UNROLLED for (int i = 0; i < RUN / 8; i++)
            if (!(i & span)) {
                const row a = r->rows[i], b = r->rows[i + span];
                r->rows[i] = a + b;
                r->rows[i + span] = a - b;
            }
}

/* ---- Scales ---- */

/* In two factors, because one float cannot hold the scale that denormals need. */
INLINE void rescale(float *restrict to, const float *restrict from, int power) {
    const float first = power_of_two(power / 2), second = power_of_two(power - power / 2);
    UNROLLED for (int i = 0; i < RUN; i += 8) {
        row v;
        memcpy(&v, from + i, sizeof v);
        v = v * first * second;
        memcpy(to + i, &v, sizeof v);
    }
}

/* Peaks are counted in units so small that all ranks' largest just fit a tally. */
INLINE double counts_in_one(const struct scale *s) {
    return (double)((UINT16_MAX - 1) / s->world) / (s->dense ? RUN : 1);
}

/* Half of the levels that are left once every rank has rounded up, in fine parts. */
INLINE uint32_t half_span(const struct scale *s) {
    return (256 - s->world * (s->dense ? 1 : 2)) * (FINE / 2);
}

/* Bring a run below 1 and rotate it. Returns its peak; UINT16_MAX if it is beyond its exponent. */
INLINE uint32_t load(const struct scale *s, double one, const float *values, uint32_t index,
                     union run *r) {
    for (int at = 0; at < RUN; at += 16) __builtin_prefetch(values + (index + AHEAD) * RUN + at);
    rescale(r->values, values + index * RUN, EXPONENT_BIAS - (int)s->exponent);
    if (s->dense) {
        flip_signs(r, s->block, index);
        hadamard(r);
    }
    union { uint32_t bits; float value; } peak = {0};
    for (int i = 0; i < RUN; i++) {
        const uint32_t magnitude = r->bits[i] & 0x7fffffff;
        peak.bits = magnitude > peak.bits ? magnitude : peak.bits;
    }
    const double counts = ceil(peak.value * one);
    return counts < UINT16_MAX ? (uint32_t)counts : UINT16_MAX;
}

/* Where a rank's zero lies, in fine parts. Its values reach as far again. */
INLINE uint32_t centre(const struct scale *s, uint32_t peak, uint32_t total) {
    if (!peak) return 0;
    if (s->dense) return (uint32_t)((double)half_span(s) * peak / total);
    return (half_span(s) / FINE * peak + total - 1) / total * FINE;
}

/* The ranks' peaks. Only a rank that writes to its buffer meanwhile can pass them alone. */
INLINE uint32_t total_of(const struct scale *s, uint32_t index, uint32_t peak) {
    const uint32_t total = s->tallies[index];
    return total > peak ? total : peak;
}

/* ---- The codec ---- */

VECTORIZED_256 static void tally(const struct scale *given, uint32_t round, const float *values,
                                 uint16_t *tallies) {
    const struct scale own = *given, *s = &own;
    const double one = counts_in_one(s);
    for (uint32_t index = 0; index < TALLIES; index++) {
        union run r;
        const uint32_t peak = load(s, one, values, index, &r);
        const uint32_t count = round ? centre(s, peak, total_of(s, index, peak)) / FINE : peak;
        tallies[index] = (uint16_t)(tallies[index] + count);
    }
}

INLINE uint32_t level(float value, int32_t zero, uint32_t chance) {
    int32_t fine = (int32_t)value;
    fine = fine > zero ? zero : fine;
    fine = fine < -zero ? -zero : fine;
    return ((uint32_t)(fine + zero) + chance % FINE) / FINE;
}

/* All ranks draw the same chance for a value, and each turns it on by 1/n. Each still rounds
 * without bias, but together they round up and down about equally often. That halves the error. */
VECTORIZED_256 static void encode(const struct scale *given, uint32_t rank,
                                  const float *restrict values, bool add, uint8_t *restrict lanes) {
    const struct scale own = *given, *s = &own;
    const double one = counts_in_one(s);
    const uint32_t turn = rank * FINE / s->world;
    const uint8_t kept = add ? UINT8_MAX : 0;
    /* All peaks come first, so that a run's divisions need not wait for its rotation. */
    union run runs[TALLIES];
    uint32_t peaks[TALLIES];
    for (uint32_t index = 0; index < TALLIES; index++)
        peaks[index] = load(s, one, values, index, &runs[index]);
    for (uint32_t index = 0; index < TALLIES; index++) {
        union run *r = &runs[index];
        const uint32_t peak = peaks[index], total = total_of(s, index, peak);
        if (!peak || peak == UINT16_MAX) {
            memset(r, 0, sizeof *r);
            continue;
        }
        const int32_t zero = (int32_t)centre(s, peak, total);
        const float gain = (float)(one * half_span(s) / total);
        uint32_t seed = scramble(scramble(s->block * TALLIES + index) ^ total << 9 ^ s->exponent);
        for (int i = 0; i < RUN / 2; i++, seed += 0x9e3779b9u) {
            const uint32_t chances = scramble(seed), j = i + RUN / 2;
            r->bits[i] = level(r->values[i] * gain, zero, chances + turn);
            r->bits[j] = level(r->values[j] * gain, zero, chances / FINE + turn);
        }
    }
    for (uint32_t index = 0; index < TALLIES; index++, lanes += RUN)
        for (int i = 0; i < RUN; i++) lanes[i] = (uint8_t)((lanes[i] & kept) + runs[index].bits[i]);
}

VECTORIZED_256 static void decode(const struct scale *given, const uint8_t *restrict lanes,
                                  float *restrict values) {
    const struct scale own = *given, *s = &own;
    const double levels = (double)half_span(s) / FINE;
    const double step = 1 / (counts_in_one(s) * levels * (s->dense ? RUN : 1) * s->divisor);
    for (uint32_t index = 0; index < TALLIES; index++, lanes += RUN, values += RUN) {
        union run r;
        const float unit = (float)(total_of(s, index, 0) * step);
        const float zero = s->dense ? (float)levels : s->tallies[TALLIES + index];
        for (int i = 0; i < RUN; i++) r.values[i] = ((float)lanes[i] - zero) * unit;
        if (s->dense) {
            hadamard(&r);
            flip_signs(&r, s->block, index);
        }
        rescale(values, r.values, (int)s->exponent - EXPONENT_BIAS);
    }
}

/* Not every compiler can export a function that has several builds. */

void tally_8(const struct scale *s, uint32_t round, const float *values, uint16_t *tallies) {
    tally(s, round, values, tallies);
}

void encode_8(const struct scale *s, uint32_t rank, const float *values, bool add, uint8_t *lanes) {
    encode(s, rank, values, add, lanes);
}

void decode_8(const struct scale *s, const uint8_t *lanes, float *values) {
    decode(s, lanes, values);
}

#include "reduce.h"

#include <math.h>

#include "vector.h"
#include "wait.h"

enum { STRETCH = 256 }; /* values that are reduced side by side */

uint32_t reduced_size(uint32_t type, uint32_t operation) {
    static const uint8_t sizes[TYPES] = {
        [TYPE_BOOL] = 1,  [TYPE_UINT8] = 1, [TYPE_INT8] = 1,    [TYPE_INT16] = 2,
        [TYPE_INT32] = 4, [TYPE_INT64] = 8, [TYPE_FLOAT32] = 4, [TYPE_FLOAT64] = 8};
    if (type >= TYPES || operation >= OPERATIONS) return 0;
    const bool floating = type == TYPE_FLOAT32 || type == TYPE_FLOAT64;
    return (floating ? operation < OP_BAND : operation != OP_AVG) ? sizes[type] : 0;
}

/* Combine the later rows into `total`. In `expression`, a is the total so far and b a value. */
#define FOLD(wide, expression)                                 \
    for (uint32_t row = 1; row < ranks; row++)                 \
        for (uint32_t i = 0; i < length; i++) {                \
            const wide a = total[i], b = rows[row * step + i]; \
            total[i] = (wide)(expression);                     \
        }                                                      \
    break

/* Processors differ in a NaN's sign and payload, so every NaN becomes the same one. */
#define FLOATS(name, type)                                                                      \
    VECTORIZED static void name(const void *from, uint32_t ranks, uint64_t step,                \
                                uint32_t length, uint32_t operation, void *to) {                \
        const type *rows = from;                                                                \
        double total[STRETCH];                                                                  \
        for (uint32_t i = 0; i < length; i++) total[i] = rows[i];                               \
        switch (operation) {                                                                    \
        case OP_PRODUCT: FOLD(double, a * b);                                                   \
        case OP_MIN: FOLD(double, a < b || isnan(a) ? a : b);                                   \
        case OP_MAX: FOLD(double, a > b || isnan(a) ? a : b);                                   \
        default: FOLD(double, a + b);                                                           \
        }                                                                                       \
        if (operation == OP_AVG)                                                                \
            for (uint32_t i = 0; i < length; i++) total[i] /= ranks;                            \
        for (uint32_t i = 0; i < length; i++)                                                   \
            ((type *)to)[i] = isnan(total[i]) ? (type)NAN : (type)total[i];                     \
    }

/* Sums and products wrap. `narrow` turns the total into the result. */
#define INTEGERS(name, type, narrow)                                                            \
    static void name(const void *from, uint32_t ranks, uint64_t step, uint32_t length,          \
                     uint32_t operation, void *to) {                                            \
        const type *rows = from;                                                                \
        int64_t total[STRETCH];                                                                 \
        for (uint32_t i = 0; i < length; i++) total[i] = rows[i];                               \
        switch (operation) {                                                                    \
        case OP_PRODUCT: FOLD(int64_t, (uint64_t)a * (uint64_t)b);                              \
        case OP_MIN: FOLD(int64_t, a < b ? a : b);                                              \
        case OP_MAX: FOLD(int64_t, a > b ? a : b);                                              \
        case OP_BAND: FOLD(int64_t, a & b);                                                     \
        case OP_BOR: FOLD(int64_t, a | b);                                                      \
        case OP_BXOR: FOLD(int64_t, a ^ b);                                                     \
        default: FOLD(int64_t, (uint64_t)a + (uint64_t)b);                                      \
        }                                                                                       \
        for (uint32_t i = 0; i < length; i++) ((type *)to)[i] = (narrow)total[i];               \
    }

FLOATS(reduce_float32, float)
FLOATS(reduce_float64, double)
INTEGERS(reduce_bool, uint8_t, bool)
INTEGERS(reduce_uint8, uint8_t, uint8_t)
INTEGERS(reduce_int8, int8_t, int8_t)
INTEGERS(reduce_int16, int16_t, int16_t)
INTEGERS(reduce_int32, int32_t, int32_t)
INTEGERS(reduce_int64, int64_t, int64_t)

void reduce_rows(const void *rows, uint32_t ranks, uint64_t count, uint32_t type,
                 uint32_t operation, void *result) {
    static void (*const reduce[TYPES])(const void *, uint32_t, uint64_t, uint32_t, uint32_t,
                                       void *) = {
        [TYPE_BOOL] = reduce_bool,       [TYPE_UINT8] = reduce_uint8,
        [TYPE_INT8] = reduce_int8,       [TYPE_INT16] = reduce_int16,
        [TYPE_INT32] = reduce_int32,     [TYPE_INT64] = reduce_int64,
        [TYPE_FLOAT32] = reduce_float32, [TYPE_FLOAT64] = reduce_float64};
    const uint32_t size = reduced_size(type, operation);
    for (uint64_t at = 0; at < count; at += STRETCH)
        reduce[type]((const uint8_t *)rows + at * size, ranks, count,
                     (uint32_t)least(STRETCH, count - at), operation,
                     (uint8_t *)result + at * size);
}

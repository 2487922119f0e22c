/* Arithmetic on values wider than 64 bits.
 *
 * A wide value is a pointer to big-endian bytes that nobody changes while the packet lives, so
 * parsing and assigning one moves no data. Each operation in a program has a buffer of its own,
 * `to`, which it fills and returns. Sizes are in bytes and known at compile time. */
#pragma once

#include "bytes.h"

typedef uint8_t vector __attribute__((vector_size(32), aligned(1), may_alias));

/* For memcpy, the compiler would pick `rep movs`, which starts slowly. */
INLINE uint8_t *copy(uint8_t *to, const uint8_t *from, size_t size)
{
    size_t whole = size - size % sizeof(vector);
#pragma GCC unroll 8
    for (size_t at = 0; at < whole; at += sizeof(vector))
        *(vector *)(to + at) = *(const vector *)(from + at);
    memcpy(to + whole, from + whole, size - whole);
    return to;
}

/* Writes a register's cell. A batch of packets tends to walk along the array, in steps too long
 * for the processor to foresee. Prefetching past the array's end is harmless. */
INLINE void wide_store(uint8_t *cell, const uint8_t *value, size_t size)
{
    copy(cell, value, size);
    for (size_t at = 0; at < size; at += 64)
        __builtin_prefetch((const void *)((uintptr_t)cell + 4 * size + at), 1);
}

static __attribute__((noinline, unused)) void
add_with_carry(uint8_t *to, const uint8_t *a, const uint8_t *b, size_t size, bool subtract)
{
    uint64_t carry = subtract;
    while (size) {
        size_t step = size >= 4 ? 4 : 1;
        size -= step;
        uint64_t flip = subtract ? (UINT64_C(1) << 8 * step) - 1 : 0;
        carry += load(a + size, step) + (load(b + size, step) ^ flip);
        store(to + size, step, carry);
        carry >>= 8 * step;
    }
}

/* Adds 64-bit limbs side by side, which vectorizes. Each takes the carry that the next makes by
 * itself. It starts over only if a carry has to pass through a whole limb. */
INLINE const uint8_t *wide_add(uint8_t *restrict to, const uint8_t *a, const uint8_t *b,
                               size_t size)
{
    uint64_t passes = 0;
#pragma GCC unroll 2 /* unrolled further, it runs out of registers */
    for (size_t at = 0; at + 16 <= size; at += 8) {
        uint64_t sum = load(a + at, 8) + load(b + at, 8), next = load(a + at + 8, 8);
        uint64_t total = sum + (next + load(b + at + 8, 8) < next);
        passes |= sum & ~total;
        store(to + at, 8, total);
    }
    store(to + size - 8, 8, load(a + size - 8, 8) + load(b + size - 8, 8));
    /* One in the top bit: all ones have become zeros. */
    if (unlikely(passes >> 63 || size % 8))
        add_with_carry(to, a, b, size, false);
    return to;
}

INLINE const uint8_t *wide_subtract(uint8_t *to, const uint8_t *a, const uint8_t *b, size_t size)
{
    add_with_carry(to, a, b, size, true);
    return to;
}

#define BITWISE(name, op)                                                                        \
    INLINE const uint8_t *name(uint8_t *restrict to, const uint8_t *a, const uint8_t *b,         \
                               size_t size)                                                      \
    {                                                                                            \
        for (size_t at = 0; at < size; at++)                                                     \
            to[at] = a[at] op b[at];                                                             \
        return to;                                                                               \
    }
BITWISE(wide_and, &)
BITWISE(wide_or, |)
BITWISE(wide_xor, ^)

/* Byte `index` of `a`, counted from its low end. Zero beyond either end. */
INLINE unsigned byte_of(const uint8_t *a, size_t size, uint64_t index)
{
    return index < size ? a[size - 1 - index] : 0;
}

INLINE const uint8_t *wide_left(uint8_t *to, const uint8_t *a, uint64_t bits, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        unsigned pair = byte_of(a, size, i - bits / 8) << 8 | byte_of(a, size, i - bits / 8 - 1);
        to[size - 1 - i] = (uint8_t)(pair >> (8 - bits % 8));
    }
    return to;
}

INLINE const uint8_t *wide_right(uint8_t *to, const uint8_t *a, size_t a_size, uint64_t bits,
                                 size_t size)
{
    for (size_t i = 0; i < size; i++) {
        uint64_t low = i + bits / 8;
        unsigned pair = byte_of(a, a_size, low + 1) << 8 | byte_of(a, a_size, low);
        to[size - 1 - i] = (uint8_t)(pair >> bits % 8);
    }
    return to;
}

INLINE const uint8_t *wide_extend(uint8_t *to, const uint8_t *a, size_t a_size, size_t size)
{
    memset(to, 0, size - a_size);
    copy(to + size - a_size, a, a_size);
    return to;
}

INLINE const uint8_t *widen(uint8_t *to, uint64_t value, size_t size)
{
    memset(to, 0, size - 8);
    store(to + size - 8, 8, value);
    return to;
}

/* Big-endian loads and stores, and the Internet checksum. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a little-endian machine is required");

#define INLINE static inline __attribute__((always_inline, unused))
#define EXPORT __attribute__((visibility("default")))
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)

/* The value of `size` bytes, 1 to 8. */
INLINE uint64_t load(const uint8_t *from, size_t size)
{
    uint16_t two;
    uint32_t four;
    uint64_t value = 0;
    if (size == 8) {
        memcpy(&value, from, 8);
        return __builtin_bswap64(value);
    }
    if (size & 4) {
        memcpy(&four, from, 4);
        value = __builtin_bswap32(four);
    }
    if (size & 2) {
        memcpy(&two, from + (size & 4), 2);
        value = value << 16 | __builtin_bswap16(two);
    }
    return size & 1 ? value << 8 | from[size - 1] : value;
}

/* Writes the low `size` bytes of `value`, 1 to 8. */
INLINE void store(uint8_t *to, size_t size, uint64_t value)
{
    if (size == 8) {
        value = __builtin_bswap64(value);
        memcpy(to, &value, 8);
        return;
    }
    if (size & 1) {
        to[size - 1] = (uint8_t)value;
        value >>= 8;
    }
    if (size & 2) {
        uint16_t two = __builtin_bswap16((uint16_t)value);
        memcpy(to + (size & 4), &two, 2);
        value >>= 16;
    }
    if (size & 4) {
        uint32_t four = __builtin_bswap32((uint32_t)value);
        memcpy(to, &four, 4);
    }
}

/* Reduces a sum of 16-bit or 32-bit words to its one's complement sum. */
INLINE uint16_t fold(uint64_t sum)
{
    sum = (sum & 0xffffffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return (uint16_t)((sum & 0xffff) + (sum >> 16));
}

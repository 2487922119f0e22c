/* Arithmetic that the codecs share. */
#pragma once

#include "codec.h"

/* The bits of a lane that stay free so that `world` values add without a carry. */
static inline int headroom(uint32_t world) { return world > 1 ? 32 - __builtin_clz(world - 1) : 1; }

/* The exponent for a magnitude with these bits, if it may grow by `growth` bits in the result. */
static inline uint16_t exponent_of(uint32_t largest, int growth) {
    if (!largest) return 0;
    int exponent = largest >> 23 ? (int)(largest >> 23) + 23 : 32 - __builtin_clz(largest);
    return exponent + growth >= 128 + EXPONENT_BIAS ? EXPONENT_REDO : (uint16_t)exponent;
}

static inline float power_of_two(int power) {
    union { uint32_t bits; float value; } number = {(uint32_t)(power + 127) << 23};
    return number.value;
}

static inline uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

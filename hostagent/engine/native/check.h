/* A check that survives addition: a weighted sum of a message's words, modulo 2^64. No word ever
 * carries, so the hosts' checks add up to that of the total, whoever has added the words.
 *
 * A word's weight is the product of an odd one of 32 bits for its place in its block, and an odd
 * one of 64 for the block and the message. So a change to one word always shows, and any other
 * escapes with a chance of about 2^-31. */
#pragma once

#include "codec.h"

struct checker {
    /* Of a block's even words, and of its odd ones. */
    _Alignas(64) uint64_t weights[2][BLOCK_WORDS / 2];
    uint64_t own, all; /* this host's factor for a message's salt, and the sum of all hosts' */
};

static inline uint64_t stir(uint64_t state, uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15u;
    state = (state ^ state >> 29) * 0xbf58476d1ce4e5b9u;
    return state ^ state >> 32;
}

void checker_init(struct checker *c, uint64_t key, uint32_t host, uint32_t hosts);
/* Of words that are zero outside `first` to `end`. */
uint64_t check_words(const struct checker *c, uint64_t salt, const uint32_t *words, uint32_t first,
                     uint32_t end);

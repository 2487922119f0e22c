/* A row of counts in a message's words, each wide enough for every host to add 1. */
#pragma once

#include "wait.h"

struct counts {
    uint32_t *word;
    uint32_t shift, bits;
};

static inline uint32_t count_bits(uint32_t hosts) { return 32 - (uint32_t)__builtin_clz(hosts); }

static inline uint32_t count_words(uint32_t hosts, uint32_t counts) {
    return (uint32_t)divide_up(counts, 32 / count_bits(hosts));
}

static inline struct counts counts_at(uint32_t *words, uint32_t hosts) {
    return (struct counts){words, 0, count_bits(hosts)};
}

static inline void counts_advance(struct counts *c) {
    if ((c->shift += c->bits) + c->bits > 32) c->shift = 0, c->word++;
}

static inline void counts_put(struct counts *c, bool one) {
    *c->word |= (uint32_t)one << c->shift;
    counts_advance(c);
}

/* Whether any host has added to the next count. */
static inline bool counts_any(struct counts *c) {
    const bool any = *c->word >> c->shift & ((1u << c->bits) - 1);
    counts_advance(c);
    return any;
}

/* A value that the hosts compare by adding it up, in two words. */
enum { PRINT_WORDS = 2, PRINT_BITS = 21 };

static inline uint32_t print_word(uint64_t value, int i) {
    return ((uint32_t)(value >> 32 * i) & ((1u << PRINT_BITS) - 1)) + 1;
}

static inline void print_put(uint32_t *words, uint64_t value) {
    for (int i = 0; i < PRINT_WORDS; i++) words[i] = print_word(value, i);
}

static inline bool print_shared(const uint32_t *words, uint64_t value, uint32_t hosts) {
    return words[0] == hosts * print_word(value, 0) && words[1] == hosts * print_word(value, 1);
}

/* A message as a switch sees it: words, cut into items of one block.
 *
 * The bulk and the public words come first. Then comes the check, in limbs so short that the hosts'
 * cannot carry. A switch takes maxima only in a packet's header, so the first peaks travel there,
 * one with each item. The others are gathered: each host has a row for its own. Peaks stay in
 * the clear, since they can rise between two tries. */
#pragma once

#include <string.h>

#include "ledger.h"
#include "vector.h"
#include "wait.h"

enum { LIMBS = 3, LIMB_BITS = 22 };

struct items {
    uint32_t count, missing;
    uint32_t limbs, rows, end; /* where those start, and the last row ends, in words */
    uint32_t row, carried;     /* the words of a row, and the peaks in headers */
    uint32_t cell;             /* the first item's, among the cells of all trees */
    uint64_t check;            /* of the limbs that have come back */
};

static inline struct items items_of(const struct message *m, uint32_t hosts) {
    struct items it = {.limbs = m->bulk + m->words, .rows = m->bulk + m->words + LIMBS};
    it.carried = (uint32_t)least(m->peaks, divide_up(it.rows, BLOCK_WORDS));
    it.row = (m->peaks - it.carried + 1) / 2;
    it.end = it.rows + hosts * it.row;
    it.count = it.missing = (uint32_t)divide_up(it.end, BLOCK_WORDS);
    return it;
}

/* How many of an item's words lie before word `end` of its message. */
static inline uint32_t words_before(uint32_t item, uint32_t end) {
    return (uint32_t)least(BLOCK_WORDS, end - least(end, item * BLOCK_WORDS));
}

/* Where an item lies in its message, if it has nothing but bulk and public words. Else `spare`. */
static inline uint32_t *item_place(const struct ledger *l, const struct message *m,
                                   const struct items *it, uint32_t item, uint32_t *spare) {
    const bool plain = words_before(item, it->limbs) == BLOCK_WORDS;
    return plain ? message_bulk(l, m) + item * BLOCK_WORDS : spare;
}

/* Write this host's part of an item of the other sort. Peaks that others have raised meanwhile do
 * no harm. */
static inline void item_write(const struct ledger *l, const struct message *m,
                              const struct items *it, uint32_t item, uint32_t *to) {
    const uint32_t start = item * BLOCK_WORDS, end = start + BLOCK_WORDS;
    const uint32_t plain = words_before(item, it->limbs);
    if (plain) memcpy(to, message_bulk(l, m) + start, 4 * plain);
    memset(to + plain, 0, 4 * (BLOCK_WORDS - plain));
    for (uint32_t at = start + plain; at < least(end, it->rows); at++)
        to[at - start] =
            (uint32_t)(m->check >> (at - it->limbs) * LIMB_BITS) & ((1u << LIMB_BITS) - 1);
    const uint32_t own = it->rows + l->journal->roster.host * it->row;
    const uint16_t *peaks = message_peaks(l, m);
    for (uint32_t at = (uint32_t)greatest(start, own); at < least(end, own + it->row); at++) {
        const uint32_t i = it->carried + 2 * (at - own);
        to[at - start] = peaks[i] | (i + 1 < m->peaks ? (uint32_t)peaks[i + 1] << 16 : 0);
    }
}

/* Take the result of such an item. */
static inline void item_read(const struct ledger *l, const struct message *m, struct items *it,
                             uint32_t item, const uint32_t *from) {
    const uint32_t start = item * BLOCK_WORDS, end = (uint32_t)least(start + BLOCK_WORDS, it->end);
    const uint32_t plain = words_before(item, it->limbs);
    if (plain) memcpy(message_bulk(l, m) + start, from, 4 * plain);
    uint32_t at = start + plain;
    for (; at < least(end, it->rows); at++)
        it->check += (uint64_t)from[at - start] << (at - it->limbs) * LIMB_BITS;
    half_word *peaks = message_peaks(l, m);
    for (uint32_t pair = at < end ? (at - it->rows) % it->row : 0; at < end; at++) {
        const uint32_t both = from[at - start], i = it->carried + 2 * pair;
        peaks[i] = (uint16_t)greatest(peaks[i], both & 0xffff);
        if (i + 1 < m->peaks) peaks[i + 1] = (uint16_t)greatest(peaks[i + 1], both >> 16);
        pair = pair + 1 < it->row ? pair + 1 : 0;
    }
}

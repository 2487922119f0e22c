/* Match-action tables.
 *
 * A key is a row of 64-bit words. Every kind of match is one test on a word: low <= (word & mask)
 * <= high. Entries are hashed on the words that the table matches exactly, and each chain is
 * sorted best first. A lookup yields a call: the action's number, then its parameters. */
#pragma once

#include "bytes.h"

enum { MAX_KEY_WORDS = 32 };

struct match {
    uint64_t mask, low, high;
};

struct entry {
    struct entry *next;
    int64_t rank;           /* the highest wins */
    struct match matches[]; /* one for each word of the key, followed by the call */
};

struct table_shape {
    uint32_t key_words;
    uint32_t exact_words; /* a bitmap */
    uint32_t buckets;     /* a power of two */
};

struct table {
    struct entry **buckets;
    uint64_t *default_call; /* NULL: the one in the program */
    bool cached;            /* the two below hold the last lookup */
    const uint64_t *last_call;
    uint64_t last_key[MAX_KEY_WORDS];
};

INLINE bool key_matches(const struct match *matches, const uint64_t *key, uint32_t words,
                        uint32_t exact_words)
{
    for (uint32_t i = 0; i < words; i++)
        if (exact_words >> i & 1
                ? key[i] != matches[i].low
                : (key[i] & matches[i].mask) - matches[i].low > matches[i].high - matches[i].low)
            return false;
    return true;
}

INLINE struct entry **table_chain(struct table *table, struct table_shape shape,
                                  const uint64_t *key)
{
    uint64_t hash = 0;
    for (uint32_t i = 0; i < shape.key_words; i++)
        if (shape.exact_words >> i & 1)
            hash += key[i] * (UINT64_C(0xbf58476d1ce4e5b9) + i * UINT64_C(0x94d049bb133111ea));
    hash = (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
    return &table->buckets[hash >> 40 & (shape.buckets - 1)];
}

/* The best entry's call, or NULL. */
INLINE const uint64_t *table_lookup(struct table *table, struct table_shape shape,
                                    const uint64_t *key)
{
    bool same = table->cached;
    for (uint32_t i = shape.key_words; i--;)
        same = same && key[i] == table->last_key[i];
    if (same)
        return table->last_call;

    const struct entry *entry = *table_chain(table, shape, key);
    while (entry && !key_matches(entry->matches, key, shape.key_words, shape.exact_words))
        entry = entry->next;
    for (uint32_t i = 0; i < shape.key_words; i++)
        table->last_key[i] = key[i];
    table->cached = true;
    return table->last_call = entry ? (const uint64_t *)(entry->matches + shape.key_words) : NULL;
}

/* A shorter way for a dense sum among a few hosts with one rank each, in 32-bit lanes.
 *
 * Floats are as long as such lanes. So each host sends a chunk's floats to the message's root, as
 * they lie in the tensor, and gets floats back. The root has every rank's values, and takes the
 * stages of a sum by itself, which gives the same bits. That needs no agreement on exponents a
 * window ahead, so a tensor is read from memory once and not twice.
 *
 * But with more than two hosts, several then send to one at once, and fill a slow link less well
 * than a ring does. So on fast links the first host times both ways, and names the quicker. */
#pragma once

#include "chunk.h"

extern const struct stage_entry SAMPLE_STAGE, VALUES_STAGE;

bool direct_suits(const struct tensor *t);

struct race {
    double rates[2]; /* bytes a nanosecond on a link, round the ring and directly; 0 if unknown */
    uint32_t runs, direct_runs;
};

/* Whether the next sum is to go directly. */
bool race_pick(const struct race *r, double fast_rate);
/* A sum has brought so many bytes in so many nanoseconds. */
void race_note(struct race *r, bool direct, uint64_t bytes, uint64_t time);

/* A root's working memory. */
struct bench;
struct bench *bench_new(const struct roster *roster);
void bench_free(struct bench *b);
/* Sum a chunk's rows, one for each host. False if there is no memory. */
bool bench_sum(struct bench *b, const struct chunk *c, const uint32_t *const *rows,
               uint32_t *result);

#include "collective.h"

#include <stdlib.h>
#include <string.h>

void *scratch_reserve(struct scratch *s, uint64_t bytes) {
    if (!s->start || bytes > s->bytes) {
        free(s->start);
        s->start = malloc(bytes + 1);
        s->bytes = bytes;
    }
    return s->start;
}

bool collective_take_parts(struct collective *c, uint32_t parts) {
    struct tensor *t = &c->tensor;
    const uint32_t count = t->part[parts - 1].end;
    uint32_t *blocks = scratch_reserve(&c->attempt.blocks, count * sizeof *blocks);
    if (!blocks || !(t->done = scratch_reserve(&c->done, count))) return false;
    const uint64_t tallies = t->codec->tally ? (uint64_t)count * TALLY_ROUNDS * TALLIES : 0;
    if (!(t->tallies = scratch_reserve(&c->tallies, tallies * sizeof *t->tallies))) return false;
    t->parts = parts;
    t->count = c->attempt.count = count;
    memset(t->done, 0, count);
    for (uint32_t i = 0; i < count; i++) blocks[i] = i;
    return true;
}

void collective_retry(struct collective *c, uint32_t number, const uint32_t *blocks,
                      uint32_t count) {
    struct attempt *a = &c->attempt;
    a->may_join = false; /* hosts may have summed some blocks, or be summing a share themselves */
    a->number = number;
    a->count = count;
    if (count && blocks != a->blocks.start)
        memmove(a->blocks.start, blocks, count * sizeof *blocks);
    a->step = STEP_BEGIN;
    a->needed = 0;
    a->transferring = a->gathering = false;
}

uint8_t *collective_clear_gathered(struct collective *c, uint32_t hosts, uint64_t bytes) {
    bytes = (hosts * sizeof(uint64_t) + bytes + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
    if (!scratch_reserve(&c->gathered, bytes)) return NULL;
    memset(c->gathered.start, 0, bytes);
    return collective_gathered(c, hosts);
}

uint8_t *collective_gathered(const struct collective *c, uint32_t hosts) {
    return (uint8_t *)c->gathered.start + hosts * sizeof(uint64_t);
}

void collective_free(struct collective *c) {
    const struct scratch all[] = {c->payloads, c->gathered, c->done, c->tallies, c->attempt.blocks};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) free(all[i].start);
}

static uint64_t stir(uint64_t state, uint64_t value) {
    state = (state ^ value) * 0x9e3779b97f4a7c15u;
    return state ^ state >> 29;
}

uint64_t request_digest(const struct request *r) {
    uint64_t state = stir(stir(stir(stir(1, r->kind), r->operation), r->type), r->count);
    for (uint32_t i = 0; i < r->described; i++) state = stir(state, (uint8_t)r->description[i]);
    return stir(stir(state, r->described), r->root);
}

uint64_t collective_digest(const struct collective *c) {
    uint64_t state = stir(stir(1, c->number), c->attempt.number);
    for (uint32_t i = 0; i < c->tensor.parts; i++) state = stir(state, c->digests[i]);
    return state;
}

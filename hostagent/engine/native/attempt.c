/* Every collective opens with an exact all-gather: each host writes its own bytes and zeros
 * elsewhere, and the switch adds them. Digests of the collective go first, at places that do not
 * depend on it, so a mismatch shows before any result is used. */
#include "attempt.h"

#include <string.h>

#include "kinds.h"
#include "wait.h"

#define SLICE (50 * MILLISECONDS) /* between Python's looks at anything but packets */
#define LAST_ROUND (1u << 31)     /* leaves room for the largest tensor */

/* What follows a host's exponents in the opening of a sum. */
enum { FACT_FOLLOWERS, FACT_SPARSE, FACTS };

struct context {
    struct requests *r;
    struct engine *e;
    struct collective *c;
    struct attempt *a;
    struct tensor *t;
};

static enum step end_with(struct attempt *a, enum event outcome) {
    a->outcome = outcome;
    return STEP_OVER;
}

/* Start an all-gather. Returns zeros, into which the step writes this host's bytes. */
static void *gather(const struct context *x, uint64_t bytes) {
    uint8_t *rest = collective_clear_gathered(x->c, x->r->hosts, bytes);
    if (!rest) return NULL;
    uint64_t *digests = x->c->gathered.start;
    digests[x->r->host] = x->a->digest = collective_digest(x->c);
    engine_start_raw(x->e, (uint8_t *)digests, x->r->hosts * sizeof *digests + bytes);
    x->a->transferring = x->a->gathering = true;
    return rest;
}

static bool digests_match(const struct context *x) {
    const uint64_t *digests = x->c->gathered.start;
    for (uint32_t host = 0; host < x->r->hosts; host++)
        if (digests[host] != x->a->digest) return false;
    return true;
}

/* How many blocks leave before any result has come. The hosts gather the exponents of those; each
 * later one travels with the block before it in its cell. Tallies need all exponents at once. */
static uint32_t first_window(const struct context *x) {
    if (x->t->codec->tally) return x->a->sent_count;
    return (uint32_t)least(engine_cells(x->e), x->a->sent_count);
}

/* Gather a row from each host: the first window's exponents, and these facts. */
static enum step gather_exponents(const struct context *x, uint32_t followers, enum step next) {
    const uint32_t window = first_window(x), length = window + FACTS;
    uint16_t *rows = gather(x, (uint64_t)x->r->hosts * length * sizeof *rows);
    if (!rows) return end_with(x->a, EVENT_NO_MEMORY);
    uint16_t *own = rows + (size_t)x->r->host * length;
    tensor_exponents(x->t, x->a->sent, window, own);
    own[window + FACT_FOLLOWERS] = (uint16_t)followers;
    own[window + FACT_SPARSE] = tensor_sparse(x->t);
    return next;
}

static uint16_t *gathered_row(const struct context *x, uint32_t host) {
    uint16_t *rows = (uint16_t *)collective_gathered(x->c, x->r->hosts);
    return rows + (size_t)host * (first_window(x) + FACTS);
}

static uint32_t least_fact(const struct context *x, uint32_t fact) {
    uint64_t value = UINT16_MAX;
    for (uint32_t host = 0; host < x->r->hosts; host++)
        value = least(value, gathered_row(x, host)[first_window(x) + fact]);
    return (uint32_t)value;
}

/* The next step needs the input of the first `count` blocks that are to be sent. */
static void need(struct attempt *a, uint32_t count) {
    a->needed = count ? a->sent[count - 1] + 1 : 0;
}

/* ---- The steps. Each returns the next. ---- */

static enum step begin(const struct context *x) {
    if (x->r->stats.round >= LAST_ROUND) return end_with(x->a, EVENT_WORN);
    return KIND_TABLE[x->c->request.kind].first_step;
}

static enum step gather_payloads(const struct context *x) {
    const size_t size = x->c->payload_bytes;
    uint8_t *rows = gather(x, x->r->world * size);
    if (!rows) return end_with(x->a, EVENT_NO_MEMORY);
    for (uint32_t i = 0; i < x->r->local; i++)
        memcpy(rows + x->r->ranks[i] * size, (uint8_t *)x->c->payloads.start + i * size, size);
    return STEP_JUDGE;
}

static enum step await_head(const struct context *x) {
    struct attempt *a = x->a;
    if (!scratch_reserve(&x->r->exponents, a->count * sizeof(uint16_t)))
        return end_with(a, EVENT_NO_MEMORY);
    a->sent = a->blocks.start;
    a->sent_count = a->count;
    need(a, first_window(x));
    return STEP_OPEN;
}

static enum step open_sum(const struct context *x) {
    x->a->followers = x->a->may_join ? requests_find_followers(x->r) : 0;
    return gather_exponents(x, x->a->followers, STEP_AGREE);
}

/* The followers that all hosts have join the sum, which then opens again to compare them. */
static enum step agree(const struct context *x) {
    const uint32_t joining = least_fact(x, FACT_FOLLOWERS);
    if (joining > x->a->followers) return end_with(x->a, EVENT_MISMATCH);
    if (joining) {
        x->a->may_join = false;
        if (!collective_take_parts(x->c, 1 + joining)) return end_with(x->a, EVENT_NO_MEMORY);
        return STEP_AWAIT_HEAD;
    }
    if (!least_fact(x, FACT_SPARSE)) return STEP_MERGE;
    need(x->a, x->a->sent_count);
    return STEP_COUNT_ZEROS;
}

/* The bytes in which the switch counts, for one block, the hosts on which it is not zero. */
static size_t counter_bytes(const struct context *x) { return x->r->hosts < 256 ? 1 : 2; }

static enum step count_zeros(const struct context *x) {
    const size_t size = counter_bytes(x);
    const uint32_t *blocks = x->a->sent;
    uint8_t *counters = gather(x, x->a->sent_count * size);
    if (!counters) return end_with(x->a, EVENT_NO_MEMORY);
    for (size_t i = 0; i < x->a->sent_count; i++)
        counters[(i + 1) * size - 1] = block_exponent(x->t, blocks[i]) != 0;
    return STEP_SKIP_ZEROS;
}

static enum step skip_zeros(const struct context *x) {
    const size_t size = counter_bytes(x);
    const uint8_t *counters = collective_gathered(x->c, x->r->hosts);
    const uint32_t *blocks = x->a->sent;
    uint32_t *nonzero = scratch_reserve(&x->r->nonzero, x->a->count * sizeof *nonzero), kept = 0;
    if (!nonzero) return end_with(x->a, EVENT_NO_MEMORY);
    for (size_t i = 0; i < x->a->sent_count; i++)
        if (counters[i * size] | counters[(i + 1) * size - 1])
            nonzero[kept++] = blocks[i];
        else
            x->t->done[blocks[i]] = 1;
    x->a->sent = nonzero;
    x->a->sent_count = kept;
    return gather_exponents(x, 0, STEP_MERGE);
}

static enum step merge_exponents(const struct context *x) {
    const uint32_t window = first_window(x);
    uint16_t *exponents = memset(x->r->exponents.start, 0, window * sizeof *exponents);
    for (uint32_t host = 0; host < x->r->hosts; host++)
        exponents_merge(exponents, gathered_row(x, host), window);
    x->a->round = 0;
    return STEP_TALLY;
}

static enum step tally(const struct context *x) {
    const struct attempt *a = x->a;
    const uint16_t *exponents = x->r->exponents.start;
    const uint64_t bytes = tensor_tally_bytes(x->t, a->round, a->sent_count, exponents);
    if (!bytes) return STEP_STREAM;
    uint16_t *tallies = gather(x, bytes);
    if (!tallies) return end_with(x->a, EVENT_NO_MEMORY);
    tensor_tally(x->t, a->sent, a->sent_count, exponents, a->round, tallies);
    return STEP_KEEP_TALLIES;
}

static enum step keep_tallies(const struct context *x) {
    struct attempt *a = x->a;
    const uint16_t *sums = (uint16_t *)collective_gathered(x->c, x->r->hosts);
    tensor_keep_tallies(x->t, a->sent, a->sent_count, x->r->exponents.start, a->round++, sums);
    return STEP_TALLY;
}

static enum step stream_blocks(const struct context *x) {
    const struct attempt *a = x->a;
    engine_start_sum(x->e, x->t, a->sent, a->sent_count, x->r->exponents.start, first_window(x));
    x->a->transferring = true;
    requests_ask_for_input(x->r);
    return STEP_JUDGE;
}

static enum step judge(const struct context *x) {
    const uint32_t *blocks = x->a->blocks.start;
    for (uint32_t i = 0; i < x->a->count; i++)
        if (!x->t->done[blocks[i]]) return end_with(x->a, EVENT_INEXACT);
    return end_with(x->a, EVENT_FINISHED);
}

static enum step (*const STEPS[STEP_OVER])(const struct context *) = {
    [STEP_BEGIN] = begin,
    [STEP_GATHER] = gather_payloads,
    [STEP_AWAIT_HEAD] = await_head,
    [STEP_OPEN] = open_sum,
    [STEP_AGREE] = agree,
    [STEP_COUNT_ZEROS] = count_zeros,
    [STEP_SKIP_ZEROS] = skip_zeros,
    [STEP_MERGE] = merge_exponents,
    [STEP_TALLY] = tally,
    [STEP_KEEP_TALLIES] = keep_tallies,
    [STEP_STREAM] = stream_blocks,
    [STEP_JUDGE] = judge,
};

enum event attempt_run(struct requests *r, struct engine *e) {
    struct collective *c = r->current;
    struct attempt *a = &c->attempt;
    const struct context x = {r, e, c, a, &c->tensor};
    const uint64_t deadline = clock_now() + SLICE;
    while (a->step != STEP_OVER) {
        if (a->transferring && !engine_run(e, PROGRESS_BLOCKS, deadline)) {
            if (!a->gathering) requests_report(r);
            if (clock_now() >= deadline) return EVENT_WAITING;
            continue;
        }
        const bool mismatch = a->gathering && !digests_match(&x);
        a->transferring = a->gathering = false;
        if (mismatch)
            a->step = end_with(a, EVENT_MISMATCH);
        else if (a->needed && !requests_await_input(r, a->needed))
            return EVENT_WAITING;
        else
            a->step = STEPS[a->step](&x);
    }
    return a->outcome;
}

enum event attempt_all(struct requests *r, struct engine *e, bool whole) {
    for (enum event event;; requests_finish(r)) {
        if ((event = requests_take(r)) != EVENT_TAKEN || (!whole && r->current->tensor.count) ||
            (event = attempt_run(r, e)) != EVENT_FINISHED)
            return event;
    }
}

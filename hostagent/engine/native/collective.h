/* One collective, with those that have joined it: it plans the messages, and uses their totals.
 *
 * It knows nothing of sockets or faults. A message is planned only when a total has been used, and
 * only from totals, so every host plans the same messages, whatever the timing. */
#pragma once

#include "chunk.h"
#include "comparison.h"
#include "cuts.h"
#include "direct.h"
#include "ledger.h"
#include "requests.h"
#include "split.h"

/* One request. */
struct part {
    struct tensor tensor;
    uint64_t digest;
    uint32_t chunks; /* under way */
};

struct collective {
    struct requests *requests;
    struct ledger *ledger;
    struct chunk *spare;
    struct bench *bench;
    struct race race;
    struct comparison comparison;
    bool direct, next_direct; /* an opening has chunks already, so its wish is for the next */
    uint32_t root; /* of the next message on the ring */

    bool active;
    bool opened; /* the opening's total has come */
    struct shape shape;
    uint64_t salt;
    uint32_t parts, offered, answered;
    uint32_t wish;  /* of the first host, in the opening */
    uint64_t opened_at, received_before;
    uint64_t reported;
    struct cuts cuts;
    struct split split;
    bool sparse; /* the last chunk that looked for zeros was */
    struct chunk *oldest, *newest;
    uint32_t chunks;
    struct chunk *sections[JOURNAL_MESSAGES]; /* of each message; one with a bulk comes first */
    struct part part[MAX_PARTS];
};

/* Start on zeros. It becomes the ledger's author. False if there is no memory. */
bool collective_init(struct collective *c, struct requests *r, struct ledger *l);
void collective_free(struct collective *c);

/* Open the next collective, which every local rank has posted. */
void collective_begin(struct collective *c);
/* Use the ledger's next total, and plan what follows from it. */
void collective_advance(struct collective *c, const struct message *m);
/* Whether every total has been used. */
bool collective_complete(const struct collective *c);
/* Answer the ranks. */
void collective_finish(struct collective *c);

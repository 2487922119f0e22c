/* One collective, as one host's agent holds it. */
#pragma once

#include "tensor.h"

/* Why C hands the group's thread back to Python. */
enum event {
    EVENT_INTERRUPTED,  /* another thread asked it to; no collective is under way */
    EVENT_REFUSED,      /* a rank's request is faulty */
    EVENT_DISAGREEMENT, /* the local ranks' requests differ */
    EVENT_NO_MEMORY,
    EVENT_TAKEN,    /* there is a collective, and its attempt has not begun */
    EVENT_WAITING,  /* the attempt is still under way */
    EVENT_FINISHED, /* it has done all its blocks */
    EVENT_INEXACT,  /* it has ended, but for blocks that lanes cannot carry */
    EVENT_MISMATCH, /* the switch returned a sum that is not of this collective alone */
    EVENT_WORN,     /* the lease's round numbers are used up */
};

/* The next step of an attempt on the switch; attempt.c has a function for each. */
enum step {
    STEP_BEGIN, STEP_GATHER, STEP_AWAIT_HEAD, STEP_OPEN, STEP_AGREE, STEP_COUNT_ZEROS,
    STEP_SKIP_ZEROS, STEP_MERGE, STEP_TALLY, STEP_KEEP_TALLIES, STEP_STREAM, STEP_JUDGE, STEP_OVER
};

/* Memory that grows as needed, and serves one collective after another. */
struct scratch {
    void *start;
    uint64_t bytes;
};

/* What changes during one try at a collective. A failover starts another. */
struct attempt {
    uint32_t number;
    uint32_t count;        /* of `blocks` */
    struct scratch blocks; /* those that this try is to sum, in increasing order */
    bool may_join;         /* whether sums that wait behind this one may become parts of it */

    enum step step;
    enum event outcome; /* once the step is STEP_OVER */
    uint32_t needed;    /* blocks that the ranks must have written before that step */
    bool transferring;  /* whether the engine has to finish before it */
    bool gathering;     /* and that transfer is an all-gather, whose digests must match */
    uint64_t digest;
    uint32_t followers; /* that this host has offered */
    const uint32_t *sent; /* `blocks`, without those that are zero on every host */
    uint32_t sent_count;
    uint32_t round; /* of tallies */
};

struct collective {
    uint64_t number;
    struct request request;        /* the first part's; it never changes */
    uint64_t digests[MOST_PARTS];  /* of each part's request */
    uint32_t payload_bytes;        /* of one rank */
    struct scratch payloads;       /* the local ranks', one after the other */
    struct scratch gathered;       /* a digest for each host, then what the hosts gave */
    struct scratch done, tallies;  /* the tensor's */
    struct attempt attempt;
    struct tensor tensor; /* a barrier or a small tensor has one part, and no blocks */
};

/* Room for that many bytes, whose earlier contents are lost. NULL if there is no memory. */
void *scratch_reserve(struct scratch *s, uint64_t bytes);

/* Make the collective that of the first `parts` parts, with nothing done and every block in the
 * attempt. False if there is no memory. */
bool collective_take_parts(struct collective *c, uint32_t parts);
/* Start attempt `number`, at some of the blocks. */
void collective_retry(struct collective *c, uint32_t number, const uint32_t *blocks,
                      uint32_t count);
/* Zeros for `hosts` digests and `bytes` more, in whole blocks. Returns where those bytes start. */
uint8_t *collective_clear_gathered(struct collective *c, uint32_t hosts, uint64_t bytes);
uint8_t *collective_gathered(const struct collective *c, uint32_t hosts);
void collective_free(struct collective *c);

/* What hosts compare to see that they are in the same attempt at the same collective. */
uint64_t request_digest(const struct request *r);
uint64_t collective_digest(const struct collective *c);

/* The life of a journal's messages: planned, composed, added up by a transport, checked, used, and
 * kept until every host has used them too. All checking is done here, above the transports. */
#pragma once

#include "check.h"
#include "journal.h"

/* Who knows what the messages mean. */
struct author {
    void *context;
    /* Write this host's part, and narrow `first` and `end`, or set `own`. The public words and the
     * peaks are zeros. False if its ranks have yet to give their values. It may be called again. */
    bool (*compose)(void *context, struct message *m, const uint32_t **own);
    /* Write the words that stand for the total's bulk. */
    void (*fold)(void *context, const struct message *m);
    /* For a message that gathers: write the total's bulk, from a row for each host. */
    void (*sum_rows)(void *context, const struct message *m, const uint32_t *const *rows);
    /* The total has just been checked, and is still in the cache. Its turn may come much later.
     * Returns whether it will not be read again. */
    bool (*arrived)(void *context, const struct message *m);
};

struct ledger {
    struct journal *journal;
    struct author author;
    uint64_t digest; /* of the current collective's request */
    bool starved;    /* a message could not be composed */
    uint8_t *buffers;
    const uint32_t *own[JOURNAL_MESSAGES]; /* where this host's bulk of each message lies */
    struct checker checker;
};

static inline struct message *ledger_message(const struct ledger *l, uint64_t number) {
    return &l->journal->messages[number % JOURNAL_MESSAGES];
}

static inline uint32_t peak_words(const struct message *m) { return (m->peaks + 1) / 2; }

static inline uint32_t *message_bulk(const struct ledger *l, const struct message *m) {
    return (uint32_t *)(l->buffers + (uint64_t)m->buffer * MESSAGE_BYTES);
}

static inline const uint32_t *message_own(const struct ledger *l, const struct message *m) {
    return l->own[m->number % JOURNAL_MESSAGES];
}

static inline uint32_t *message_words(const struct ledger *l, const struct message *m) {
    return message_bulk(l, m) + m->bulk;
}

static inline uint16_t *message_peaks(const struct ledger *l, const struct message *m) {
    return (uint16_t *)(message_words(l, m) + m->words);
}

static inline uint32_t *message_folded(const struct ledger *l, const struct message *m) {
    return message_words(l, m) + m->words + peak_words(m);
}

void ledger_init(struct ledger *l, struct journal *j, struct author author);
/* Add the next message, as the draft describes it. Its salt is mixed with its number. */
struct message *ledger_plan(struct ledger *l, const struct message *draft);
/* Have this host's part and its check in the message, unless they are already. */
bool ledger_compose(struct ledger *l, struct message *m);
/* The message has a total, in the form that `whole` says. Returns whether it is the true one. */
bool ledger_check(struct ledger *l, struct message *m);
/* At the root of a message that gathers: a host's row has come. */
void ledger_take_row(struct ledger *l, struct message *m, const uint32_t *row);
/* All have. Returns whether they are the true ones; the message then has its total, checked. */
bool ledger_sum_rows(struct ledger *l, struct message *m, const uint32_t *const *rows);
/* Show the author a checked total, once it has been passed on. Returns what that does. */
bool ledger_arrived(struct ledger *l, const struct message *m);
/* Fold a checked message for the other hosts, and return the check of that form. */
uint64_t ledger_fold(struct ledger *l, const struct message *m);
/* The oldest message whose total has not been used, if that is checked. */
struct message *ledger_next(const struct ledger *l);
void ledger_use(struct ledger *l);

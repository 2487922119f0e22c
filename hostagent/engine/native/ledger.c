#include "ledger.h"

#include <string.h>

#include "wait.h"

enum { SALT_BULK, SALT_WORDS, SALT_FOLDED };

void ledger_init(struct ledger *l, struct journal *j, struct author author) {
    l->journal = j;
    l->author = author;
    l->buffers = (uint8_t *)j + journal_bytes(0);
    checker_init(&l->checker, j->roster.key, j->roster.host, j->roster.hosts);
}

struct message *ledger_plan(struct ledger *l, const struct message *draft) {
    struct journal *j = l->journal;
    struct message *m = ledger_message(l, j->planned);
    *m = *draft;
    m->number = j->planned++;
    m->floor = j->used;
    m->salt = stir(draft->salt, m->number);
    m->buffer = NO_BUFFER;
    m->state = MESSAGE_PLANNED;
    return m;
}

static uint64_t check_part(const struct ledger *l, const struct message *m, uint64_t part,
                           const uint32_t *words, uint32_t first, uint32_t end) {
    return check_words(&l->checker, stir(m->salt, part), words, first, end);
}

static uint64_t check_public(const struct ledger *l, const struct message *m, uint64_t factor) {
    return m->salt * factor + check_part(l, m, SALT_WORDS, message_words(l, m), 0, m->words);
}

static uint64_t check_total(const struct ledger *l, const struct message *m, bool whole) {
    return check_public(l, m, l->checker.all) +
           (whole ? check_part(l, m, SALT_BULK, message_bulk(l, m), 0, m->bulk)
                  : check_part(l, m, SALT_FOLDED, message_folded(l, m), 0, m->folded));
}

bool ledger_compose(struct ledger *l, struct message *m) {
    const struct roster *roster = &l->journal->roster;
    const uint32_t **own = &l->own[m->number % JOURNAL_MESSAGES];
    if (m->state != MESSAGE_PLANNED) return true;
    journal_take_buffer(l->journal, m);
    memset(message_words(l, m), 0, 4 * (m->words + peak_words(m)));
    *own = message_bulk(l, m);
    m->first = 0;
    m->end = m->gathers && m->root == roster->host ? 0 : m->bulk; /* the root's row goes nowhere */
    if (!l->author.compose(l->author.context, m, own)) return l->starved = true, false;
    m->whole = true;
    m->state = roster->hosts > 1 ? MESSAGE_COMPOSED : MESSAGE_CHECKED;
    if (m->state == MESSAGE_COMPOSED)
        m->check = check_public(l, m, l->checker.own) +
                   check_part(l, m, SALT_BULK, *own, m->first, m->end);
    return true;
}

static bool judge(struct ledger *l, struct message *m, bool good) {
    m->state = good ? MESSAGE_CHECKED : MESSAGE_PLANNED;
    if (!good) COUNT(l->journal->statistics.damaged, divide_up(m->bulk + m->words, BLOCK_WORDS));
    return good;
}

bool ledger_check(struct ledger *l, struct message *m) {
    return judge(l, m, m->check == check_total(l, m, m->whole));
}

void ledger_take_row(struct ledger *l, struct message *m, const uint32_t *row) {
    m->check -= check_part(l, m, SALT_BULK, row, 0, m->bulk);
}

bool ledger_sum_rows(struct ledger *l, struct message *m, const uint32_t *const *rows) {
    if (m->check != check_public(l, m, l->checker.all)) return judge(l, m, false);
    l->author.sum_rows(l->author.context, m, rows);
    m->check = check_total(l, m, true);
    return judge(l, m, !LOAD(l->journal->trouble));
}

bool ledger_arrived(struct ledger *l, const struct message *m) {
    return l->author.arrived(l->author.context, m);
}

uint64_t ledger_fold(struct ledger *l, const struct message *m) {
    if (m->folded) l->author.fold(l->author.context, m);
    return check_total(l, m, false);
}

struct message *ledger_next(const struct ledger *l) {
    const struct journal *j = l->journal;
    struct message *m = ledger_message(l, j->used);
    return j->used < j->planned && m->state == MESSAGE_CHECKED ? m : NULL;
}

void ledger_use(struct ledger *l) {
    struct journal *j = l->journal;
    for (const uint64_t floor = ledger_message(l, j->used++)->floor; j->released < floor;)
        journal_drop_buffer(j, ledger_message(l, j->released++));
}

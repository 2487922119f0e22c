/* Any datagrams into the transport through slots, in the middle of a transfer.
 *
 * Input: two bytes of set-up, then records of a 16-byte header, a length, a filling and a
 * sender. */
#include "slots.c"

#include "host.h"

enum { RECORD = 16 + 3 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    const uint8_t mode = data[0], seed = data[1];
    const uint32_t words = 32u << mode % 4, packets = BLOCK_WORDS / words;
    struct journal *j = fresh_journal(seed % 2, 2 + seed % 5, 1);
    j->route.trees[0] = (struct tree_spec){1, 3 * packets, words, {[12] = 127, [15] = 1}, 1};
    j->route.trees[1] = (struct tree_spec){2, 2, BLOCK_WORDS, {[12] = 127, [15] = 1}, 2};
    j->route.cells[1] = j->route.cells[3] = 1;
    j->route.tree_count = 2;
    j->route.cell_count = 4;
    j->route.apart = mode & 4;
    j->route.in_clear = mode < 128; /* or no total would ever pass its check */
    j->route.towards = mode / 8 % 3;
    struct ledger ledger;
    blank_ledger(&ledger, j);
    struct slots *s = slots_new(&ledger, -1); /* no socket */

    uint64_t now = 0;
    for (data += 2, size -= 2; size >= RECORD; data += RECORD, size -= RECORD) {
        while (ledger_next(&ledger)) ledger_use(&ledger);
        while (j->planned - j->used < WINDOW) slots_add(s, plan_any(&ledger, seed, false));
        slots_send(s, now += data[18] * 50 * MICROSECONDS, true);

        const struct tree *t = &s->trees[data[18] & 1];
        size_t length = data[16] ? data[16] * 8u - 8 + data[17] % 8 : 16 + t->payload;
        uint8_t *packet = malloc(length); /* of the exact size, so that any read past it shows */
        memset(packet, data[17], length);
        memcpy(packet, data, least(length, 16));
        take_datagram(s, &t->address, packet, length, now);
        free(packet);
        if (t->oldest > t->ended || t->ended > t->next || t->next > t->count) abort();
        if (j->trouble) break;
    }
    slots_free(s);
    return 0;
}

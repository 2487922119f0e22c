#include "journal.h"

#include <sys/eventfd.h>

#include "wait.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "hosts add each other's words as they lie");

#define HALTING (50 * MILLISECONDS)

uint64_t journal_bytes(uint32_t buffers) {
    return divide_up(sizeof(struct journal), 4096) * 4096 + (uint64_t)buffers * MESSAGE_BYTES;
}

void journal_take_buffer(struct journal *j, struct message *m) {
    if (m->buffer == NO_BUFFER)
        m->buffer = j->free_count ? j->free[--j->free_count % JOURNAL_MESSAGES] : j->untouched++;
}

void journal_drop_buffer(struct journal *j, struct message *m) {
    if (m->buffer != NO_BUFFER) j->free[j->free_count++] = (uint16_t)m->buffer;
    m->buffer = NO_BUFFER;
}

void journal_interrupt(struct journal *j) {
    STORE(j->interrupted, 1);
    bell_ring(&j->alarm);
}

void journal_trouble(struct journal *j, enum trouble trouble, uint32_t culprit) {
    if (LOAD(j->trouble)) return;
    j->culprit = culprit;
    STORE(j->trouble, trouble);
    journal_interrupt(j);
}

/* The engine sets `running` before it looks at the gate, so one of the two sees the other. */
bool journal_halt(struct journal *j, int poke) {
    const uint64_t deadline = clock_now() + HALTING;
    journal_resume(j, GATE_SHUT, poke);
    for (uint32_t rings; rings = LOAD(j->alarm.rings), LOAD(j->running);)
        if (!bell_wait(&j->alarm, rings, deadline)) return false;
    return true;
}

void journal_resume(struct journal *j, enum gate gate, int poke) {
    STORE(j->gate, gate);
    eventfd_write(poke, 1);
}

void journal_await(struct journal *j, double seconds) {
    const uint64_t deadline = deadline_in(seconds);
    for (uint32_t rings; rings = LOAD(j->alarm.rings), !EXCHANGE(j->interrupted, 0);)
        if (!bell_wait(&j->alarm, rings, deadline)) return;
}

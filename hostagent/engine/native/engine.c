#include "engine.h"

#include <fenv.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "collective.h"
#include "network.h"

#define LONGEST_WAIT (100 * MILLISECONDS) /* so that the agent sees that the engine lives */

struct engine {
    struct requests *requests;
    struct journal *journal;
    uint64_t added; /* messages that the network has been given */
    struct network network;
    struct ledger ledger;
    struct collective collective;
};

struct engine *engine_new(struct requests *r, int udp, int poke, const int *links) {
    /* Zeros that are aligned, and take no memory until they are used. */
    struct engine *e =
        mmap(NULL, sizeof *e, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (e == MAP_FAILED) return NULL;
    e->requests = r;
    e->journal = r->journal;
    if (collective_init(&e->collective, r, &e->ledger) &&
        network_init(&e->network, &e->ledger, udp, poke, links))
        return e;
    return engine_free(e), NULL;
}

void engine_free(struct engine *e) {
    network_free(&e->network);
    collective_free(&e->collective);
    munmap(e, sizeof *e);
}

static inline bool halted(const struct journal *j) {
    return LOAD(j->gate) != GATE_OPEN || LOAD(j->trouble);
}

static void add_planned(struct engine *e) {
    while (e->added < e->journal->planned)
        network_add(&e->network, ledger_message(&e->ledger, e->added++));
}

/* Returns whether it has come further, so that there may be more to do at once. */
static bool step(struct engine *e, uint64_t now) {
    struct collective *c = &e->collective;
    const struct message *m = ledger_next(&e->ledger);
    if (!m) network_work(&e->network, now);
    if (m || (m = ledger_next(&e->ledger))) {
        if (LOAD(e->journal->trouble)) return true;
        collective_advance(c, m);
        add_planned(e);
        if (!collective_complete(c)) return network_work(&e->network, clock_now()), true;
    }
    /* The rank may exit once it has its answer, and the others still need what it has queued. */
    if (!collective_complete(c) || !peers_flushed(e->network.peers)) return m;
    collective_finish(c);
    return true;
}

static enum event run(struct engine *e, uint64_t end, uint64_t deadline, const uint32_t *watched,
                      uint32_t calm) {
    struct journal *j = e->journal;
    for (;;) {
        if (!e->collective.active && (j->number >= end || requests_awaited(e->requests, j->number)))
            return EVENT_IDLE;
        const uint64_t now = clock_now();
        PUBLISH(j->statistics.alive_at, now);
        if (halted(j)) return EVENT_HALTED;
        if (now >= deadline || LOAD(*watched) != calm) return EVENT_INTERRUPTED;
        network_follow(&e->network);
        if (!e->collective.active) {
            collective_begin(&e->collective);
            add_planned(e);
        }
        if (LOAD(j->trouble) || step(e, now) || LOAD(j->trouble)) continue;
        if (!network_wait(&e->network, clock_now(), least(deadline, now + LONGEST_WAIT)))
            return EVENT_INTERRUPTED;
    }
}

enum event engine_run(struct engine *e, uint64_t end, uint64_t deadline, const uint32_t *watched,
                      uint32_t calm) {
    struct journal *j = e->journal;
    /* A script may have told its thread to flush tiny floats to zero, which would change bits. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    STORE(j->running, 1);
    const enum event event = run(e, end, deadline, watched, calm);
    STORE(j->running, 0);
    fesetenv(&callers);
    uint32_t guarded = GATE_GUARDED;
    if (event == EVENT_HALTED && __atomic_compare_exchange_n(&j->gate, &guarded, GATE_SHUT, false,
                                                             __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        journal_interrupt(j);
    else if (halted(j))
        bell_ring(&j->alarm);
    return event;
}

bool engine_await_poke(struct engine *e) {
    struct pollfd poke = {e->network.poke, POLLIN, 0};
    const int ready = poll(&poke, 1, LONGEST_WAIT / MILLISECONDS);
    if (ready > 0) eventfd_read(poke.fd, &(eventfd_t){0});
    return ready >= 0;
}

void engine_serve(struct engine *e, double seconds) {
    struct journal *j = e->journal;
    const uint64_t deadline = deadline_in(seconds);
    while (!LOAD(j->interrupted) && (deadline == NEVER || clock_now() < deadline)) {
        if (engine_run(e, NEVER, deadline, &j->interrupted, 0) == EVENT_HALTED)
            return journal_await(j, seconds);
        struct queue *queue = requests_awaited(e->requests, j->number);
        if (!queue) continue;
        const uint32_t rings = LOAD(queue->to_engine.rings);
        if (!LOAD(j->interrupted) && LOAD(queue->posted) <= j->number)
            bell_wait(&queue->to_engine, rings, deadline);
    }
    STORE(j->interrupted, 0);
}

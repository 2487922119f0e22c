/* Both transports of one group, behind one door: it gives each message to one of them, as the
 * journal's route says, and waits for both. */
#pragma once

#include "peers.h"
#include "slots.h"

struct network {
    struct ledger *ledger;
    int udp, poke;
    uint64_t epoch;
    struct slots *slots; /* NULL without a plan */
    struct peers *peers;
    bool more;   /* packets may be waiting */
    bool looked; /* that is fresh knowledge */
    bool shared; /* both transports have work */
    uint64_t resend_at;
    uint64_t starved_since; /* 0 unless the ranks' values are awaited */
    struct pollfd *polls;
};

/* Start on zeros. The descriptors stay the caller's. False if there is no memory. */
bool network_init(struct network *n, struct ledger *l, int udp, int poke, const int *links);
void network_free(struct network *n);

/* Follow the route, if Python has changed it: each message without a total starts again. */
void network_follow(struct network *n);
void network_add(struct network *n, struct message *m);
/* Do what needs no wait. */
void network_work(struct network *n, uint64_t now);
/* Wait until there is more to do, somebody pokes, or `deadline`. False if a signal came. */
bool network_wait(struct network *n, uint64_t now, uint64_t deadline);

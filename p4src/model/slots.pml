/*
 * The slot protocol at one position (two slots), on two levels of switches:
 *
 *          root
 *         /    \
 *      leaf    host 2
 *      /  \
 *  host 0  host 1
 *
 * Lease 1 runs three rounds, so that a slot is used again. Lease 2 runs two over the same slots.
 * The claim: a result that a host accepts holds each contribution of that lease and round exactly
 * once, and nothing else.
 *
 * Faults:
 * - A link is the set of all packets ever sent on it. Any of them may arrive at any time, any
 *   number of times or never. That is loss, duplication, reordering and retransmission.
 * - A switch may restart with empty slots, any number of times.
 * - Each host may move to lease 2 at any time.
 * - Both switches admit both leases throughout. A missing entry only drops a packet, which loss
 *   already does, so this covers every order of installing, revoking and writing back entries.
 * - A stranger sends contributions and results under any lease and round.
 *
 * -DFAULTLESS delivers each packet once, in any order, and checks that every run finishes.
 * -DWITHOUT=GUARD removes one of the guards below; each removal has to break the claim.
 */

#define CHILD_ONLY 1     /* admission.p4: contributions come from children */
#define PARENT_ONLY 2    /* admission.p4: results come from the parent */
#define HIGHER_LEASE 3   /* claim.p4: a higher lease takes the slot over */
#define LOWER_LEASE 4    /* claim.p4: a lower lease is dropped */
#define NEWER_ROUND 5    /* claim.p4: a newer round takes the slot over */
#define OLDER_ROUND 6    /* claim.p4: an older round is dropped */
#define CLEAR_BITMAP 7   /* bitmap.p4: taking over forgets who was heard */
#define FULL_BITMAP 8    /* bitmap.p4: only a complete slot answers a duplicate */
#define REPLACE_WORDS 9  /* sum.p4: taking over replaces the words */
#define ADD_ONCE 10      /* sum.p4: a duplicate is not added */
#define HOST_LEASE 11    /* a host checks a result's lease */
#define HOST_ROUND 12    /* a host checks a result's round */

#ifndef WITHOUT
#define WITHOUT 0
#endif
#define HAS(guard) (WITHOUT != guard)

#ifdef FAULTLESS
#define FAULTS false
#else
#define FAULTS true
#endif

/* A step numbers a (lease, round) pair: 0 to 2 are lease 1's rounds, 3 and 4 lease 2's. */
#define STEPS 5
#define SECOND_LEASE 3
#define LEASE(step) ((step) / SECOND_LEASE + 1)
#define ROUND(step) ((step) % SECOND_LEASE + 1)
#define PARITY(step) (ROUND(step) & 1)

/* Words are a set of hosts' contributions to one step, or SPOILED for any other sum. */
#define WORDS(step, hosts) ((step) << 3 | (hosts))
#define SPOILED 255
#define PLUS(a, b) (((a) >> 3 == (b) >> 3 && ((a) & (b) & 7) == 0) -> (a) | (b) : SPOILED)

/* Links, and the hosts whose contributions a packet on each should hold. */
#define FROM_HOST 0 /* to 2 */
#define LEAF_TO_ROOT 3
#define ROOT_TO_LEAF 4
#define TO_HOST 5 /* to 7 */
#define DUE(link) ((link) < LEAF_TO_ROOT -> 1 << (link) : ((link) == LEAF_TO_ROOT -> 3 : 7))

/* A packet is a step, and one bit that says whether its words differ from what is due. */
#define PACKET(link, step, words) (2 * (step) + ((words) != WORDS(step, DUE(link))))
#define SEND(link, step, words) links[link] = links[link] | 1 << PACKET(link, step, words)

#define LEAF 0
#define ROOT 1

typedef Slot { byte lease; byte round; byte heard; byte words }

Slot slots[4];   /* two on each switch */
short links[8];  /* sets of packets */
byte waiting[3]; /* the step whose result each host waits for, or STEPS when it is done */

/* Scratch, zero between steps so that it multiplies no states. */
byte at, fresh, seen, carried;
inline forget() { at = 0; fresh = 0; seen = 0; carried = 0 }

/* Each Arrival process stands for one packet, and delivers it on whichever link holds it. */
#define STEP (_pid / 2)
#define ON(link) (links[link] >> _pid & 1)

inline receive(link) {
    carried = (_pid % 2 -> SPOILED : WORDS(STEP, DUE(link)));
    links[link] = (FAULTS -> links[link] : links[link] & ~(1 << _pid))
}

inline relay() {
    SEND(TO_HOST + 0, STEP, carried);
    SEND(TO_HOST + 1, STEP, carried);
    forget()
}

inline deliver(switch, child) {
    if
    :: switch == LEAF -> SEND(LEAF_TO_ROOT, STEP, slots[at].words)
    :: else ->
        if
        :: !seen || child == 1 -> SEND(ROOT_TO_LEAF, STEP, slots[at].words)
        :: else
        fi;
        if
        :: !seen || child == 2 -> SEND(TO_HOST + 2, STEP, slots[at].words)
        :: else
        fi
    fi
}

#define ADDED PLUS(slots[at].words, carried)

inline aggregate(switch, child) {
    at = 2 * switch + PARITY(STEP);
    fresh = HAS(HIGHER_LEASE) && LEASE(STEP) > slots[at].lease || slots[at].lease == 0 ||
        HAS(NEWER_ROUND) && ROUND(STEP) > slots[at].round;
    if
    :: HAS(LOWER_LEASE) && LEASE(STEP) < slots[at].lease -> skip
    :: HAS(OLDER_ROUND) && !fresh && ROUND(STEP) < slots[at].round -> skip
    :: else ->
        if
        :: fresh ->
            carried = (HAS(REPLACE_WORDS) || slots[at].lease == 0 -> carried : ADDED);
            slots[at].words = carried;
            slots[at].lease = LEASE(STEP);
            slots[at].round = ROUND(STEP);
            slots[at].heard = (HAS(CLEAR_BITMAP) -> 0 : slots[at].heard)
        :: else
        fi;
        seen = slots[at].heard & child;
        slots[at].heard = slots[at].heard | child;
        if
        :: !fresh && !(HAS(ADD_ONCE) && seen) -> slots[at].words = ADDED
        :: else
        fi;
        if
        :: slots[at].heard == 3 || !HAS(FULL_BITMAP) && seen -> deliver(switch, child)
        :: else
        fi
    fi;
    forget()
}

inline start(host, step) {
    waiting[host] = step;
    if
    :: waiting[host] < STEPS ->
        SEND(FROM_HOST + host, waiting[host], WORDS(waiting[host], 1 << host))
    :: else
    fi
}

/* A host sends round r + 1 only after it has accepted round r. */
inline accept_result(host) {
    receive(TO_HOST + host);
    if
    :: waiting[host] < STEPS && PARITY(STEP) == PARITY(waiting[host]) &&
        (!HAS(HOST_LEASE) || LEASE(STEP) == LEASE(waiting[host])) &&
        (!HAS(HOST_ROUND) || ROUND(STEP) == ROUND(waiting[host])) ->
        assert(carried == WORDS(waiting[host], 7));
        start(host, waiting[host] + 1)
    :: else
    fi;
    forget()
}

inline restart(switch) {
    for (at : 2 * switch .. 2 * switch + 1) {
        slots[at].lease = 0;
        slots[at].round = 0;
        slots[at].heard = 0;
        slots[at].words = 0
    }
    forget()
}

active [2 * STEPS] proctype Arrival() {
end:
    do
    :: d_step { ON(FROM_HOST + 0) -> receive(FROM_HOST + 0); aggregate(LEAF, 1) }
    :: d_step { ON(FROM_HOST + 1) -> receive(FROM_HOST + 1); aggregate(LEAF, 2) }
    :: d_step { ON(LEAF_TO_ROOT) -> receive(LEAF_TO_ROOT); aggregate(ROOT, 1) }
    :: d_step { ON(FROM_HOST + 2) -> receive(FROM_HOST + 2); aggregate(ROOT, 2) }
    :: d_step { ON(ROOT_TO_LEAF) -> receive(ROOT_TO_LEAF); relay() }
    :: d_step { ON(TO_HOST + 0) -> accept_result(0) }
    :: d_step { ON(TO_HOST + 1) -> accept_result(1) }
    :: d_step { ON(TO_HOST + 2) -> accept_result(2) }
    /* The stranger. */
    :: d_step { FAULTS && !HAS(CHILD_ONLY) -> carried = SPOILED; aggregate(LEAF, 1) }
    :: d_step { FAULTS && !HAS(PARENT_ONLY) -> carried = SPOILED; relay() }
    od
}

active proctype Events() {
    d_step { start(0, 0); start(1, 0); start(2, 0) }
    do
    :: d_step { FAULTS -> restart(LEAF) }
    :: d_step { FAULTS -> restart(ROOT) }
    :: d_step { FAULTS && waiting[0] < SECOND_LEASE -> start(0, SECOND_LEASE) }
    :: d_step { FAULTS && waiting[1] < SECOND_LEASE -> start(1, SECOND_LEASE) }
    :: d_step { FAULTS && waiting[2] < SECOND_LEASE -> start(2, SECOND_LEASE) }
    :: timeout -> break
    od;
    assert(waiting[0] == STEPS && waiting[1] == STEPS && waiting[2] == STEPS)
}

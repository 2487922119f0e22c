#include "engine.h"

#include <endian.h>
#include <poll.h>
#include <stdlib.h>

#include "batch.h"
#include "window.h"

enum { MOST_PACKETS = 32, PREFETCH_ITEMS = 3 };
/* A window that grew at the start of a sum would overflow the queue of a server's link. */
enum { FILLING_INTERVALS = 2 };

#define REORDERING (300 * MICROSECONDS) /* how late an overtaken result may still come */
#define INPUT_POLL (200 * MICROSECONDS)

struct __attribute__((packed)) header {
    uint8_t version, kind;
    uint16_t slot;
    uint32_t lease, round;
    uint16_t exponent, reserved;
};
_Static_assert(sizeof(struct header) == HEADER_BYTES, "the header is not the protocol's");

/* A tree takes its items in their order, and counts them from 0: those are its turns. It has a
 * window of its own, so that a slow one holds no other up. */
struct tree {
    struct sockaddr_in address;
    uint32_t lease, positions;
    uint32_t payload, packets; /* bytes in a packet, packets in a block */
    uint32_t *rounds;          /* for each position: the last one sent */
    struct cell *cells;
    uint32_t cell_count;
    struct window window;
    uint64_t answered; /* the highest first serial among the cells with a result */
    uint64_t active;   /* when a result last came, or a new item left */
    uint32_t doubted;  /* how many more than the oldest item silence resends */

    /* Turns before `oldest` have ended; those from `next` on are unsent. */
    uint32_t count, oldest, next, ended;
    uint64_t blocks, busy; /* of all sums; `busy` leaves out the one that is under way */
};

struct cell {
    uint32_t index;    /* among the cells of all trees */
    uint32_t position; /* the first */
    uint32_t turn, item;
    uint32_t missing; /* a bit for each packet without a result; 0 if the cell is free */
    uint32_t tries;
    uint64_t first_serial, serial; /* numbers in the order of sending */
    uint64_t sent, deadline;
    uint8_t *lanes; /* where a block of several packets comes together */
};

struct engine {
    struct tree *trees;
    uint32_t tree_count, cell_count;
    enum route route;
    struct engine_stats *stats;
    uint64_t serial;

    /* The transfer. */
    const struct tensor *tensor; /* NULL for a raw one */
    const uint32_t *blocks;
    uint16_t *exponents;
    uint8_t *raw;
    uint64_t raw_bytes, began;
    uint32_t count, sent, ended, agreed;

    struct outbox out;
    struct inbox in;
};

#define FOR_EACH_TREE(t, e) for (struct tree *t = e->trees; t < e->trees + e->tree_count; t++)

static inline struct cell *cell_of(const struct tree *t, uint32_t turn) {
    return &t->cells[turn % t->cell_count];
}

static inline uint32_t item_of(const struct engine *e, const struct tree *t, uint32_t turn) {
    return turn / t->cell_count * e->cell_count + cell_of(t, turn)->index;
}

/* Whether the cell's packets carry the exponent of its next item. */
static inline bool announces(const struct engine *e, const struct cell *c) {
    return c->item + e->cell_count < e->count && c->item + e->cell_count >= e->agreed;
}

/* Blocks are read and written by turns, a window apart, which the processor does not foresee. */
static inline void prefetch(const struct engine *e, const struct tree *t, uint32_t turn) {
    if (turn + PREFETCH_ITEMS < t->count)
        block_prefetch(e->tensor, e->blocks[item_of(e, t, turn + PREFETCH_ITEMS)]);
}

/* ---- Sending ---- */

static uint8_t *packet_for(struct engine *e, struct tree *t, struct cell *c, uint32_t part,
                           uint16_t exponent) {
    uint32_t position = c->position + part, round = t->rounds[position];
    struct header h = {VERSION, CONTRIBUTION, htobe16((uint16_t)(2 * position + (round & 1))),
                       htobe32(t->lease), htobe32(round), htobe16(exponent), 0};
    uint8_t *packet = outbox_next(&e->out, &t->address, (uint32_t)sizeof h + t->payload);
    memcpy(packet, &h, sizeof h);
    e->stats->bytes += sizeof h + t->payload;
    return packet + sizeof h;
}

/* Send the cell's packets that have no result. Its input is intact until all of them have one. */
static void transmit(struct engine *e, struct tree *t, struct cell *c, uint64_t now) {
    uint8_t encoded[BLOCK_BYTES];
    const uint8_t *lanes = encoded;
    uint16_t coming = 0;
    c->serial = ++e->serial;
    c->sent = now;

    if (e->tensor) {
        prefetch(e, t, c->turn);
        if (announces(e, c)) coming = block_exponent(e->tensor, e->blocks[c->item + e->cell_count]);
        uint8_t *into = t->packets == 1 ? packet_for(e, t, c, 0, coming) : encoded;
        block_encode(e->tensor, e->blocks[c->item], e->exponents[c->item], false, into);
        if (t->packets == 1) return;
    } else {
        lanes = e->raw + (size_t)c->item * BLOCK_BYTES;
    }
    for (uint32_t part = 0; part < t->packets; part++)
        if (c->missing >> part & 1)
            memcpy(packet_for(e, t, c, part, coming), lanes + part * t->payload, t->payload);
}

static void send_first(struct engine *e, struct tree *t, uint32_t item, uint64_t now) {
    struct cell *c = cell_of(t, t->next);
    uint64_t bytes = e->tensor ? BLOCK_BYTES : e->raw_bytes - (uint64_t)item * BLOCK_BYTES;
    uint32_t parts = (uint32_t)least(t->packets, (bytes + t->payload - 1) / t->payload);
    for (uint32_t part = 0; part < parts; part++)
        if (++t->rounds[c->position + part] > e->stats->round) e->stats->round++;
    c->turn = t->next++;
    c->item = item;
    c->missing = (uint32_t)((1ull << parts) - 1);
    c->tries = 0;
    c->deadline = NEVER;
    transmit(e, t, c, now);
    c->first_serial = c->serial;
    t->active = now;
    e->sent++;
}

/* All hosts' batches queue for a server's one link, and it answers only when the last has come.
 * So they are short there, as far as the CPU allows. */
static uint32_t batch_of(const struct engine *e, const struct tree *t) {
    const uint32_t size = t->window.size, shortest = (t->window.fewest + 1) / 2;
    if (e->route == ROUTE_SWITCHES) return (uint32_t)least(BATCH_BLOCKS, size / 3 + 1);
    return (uint32_t)least(least(BATCH_BLOCKS, size), size / 8 > shortest ? size / 8 : shortest);
}

/* Send new items, in order, as far as the window, the cells and the ranks' input allow. Returns
 * whether the input was the limit. */
static bool send_new(struct engine *e, struct tree *t, uint64_t now) {
    uint32_t flying = t->next - t->ended, left = t->count - t->next;
    uint32_t room = t->window.size > flying ? t->window.size - flying : 0;
    const uint32_t batch = batch_of(e, t);
    if (room < left) {
        /* Whole batches only: a system call costs more than the blocks in it. */
        t->window.limiting = true;
        left = room - room % batch;
    }
    uint64_t filled = e->tensor && left ? tensor_filled(e->tensor) : 0;
    for (uint32_t sent = 1; sent <= left && !cell_of(t, t->next)->missing; sent++) {
        const uint32_t item = item_of(e, t, t->next);
        if (e->tensor && e->blocks[least(item + e->cell_count, e->count - 1)] >= filled)
            return true;
        send_first(e, t, item, now);
        if (e->route != ROUTE_SWITCHES && sent % batch == 0) outbox_flush(&e->out);
    }
    return false;
}

/* Resend what seems lost, and return when to look again.
 *
 * All hosts first send in order, so a tree's results come in order, and one that is overtaken was
 * lost on some host's link. With nothing left to overtake, silence resends the oldest item and
 * the newest, whose result then shows up the rest. Waiting for a slow rank sounds the
 * same, and so costs only those few packets. A host with a smaller window may not have sent the
 * newest yet; then silence resends more, for as long as only resent items get results. */
static uint64_t resend_lost(struct engine *e, struct tree *t, uint64_t now) {
    if (t->oldest == t->next) return NEVER;
    uint64_t silence = t->active + window_timeout(&t->window, 0), wake = NEVER;
    struct cell *c = cell_of(t, t->oldest), *const end = t->cells + t->cell_count;
    if (t->oldest == t->ended && !c->tries && c->deadline == NEVER && now < silence) return silence;
    for (uint32_t turn = t->oldest; turn < t->next; turn++, c = c + 1 < end ? c + 1 : t->cells) {
        if (!c->missing) continue;
        if (c->serial < t->answered) {
            uint64_t settled = c->tries ? c->sent + t->window.smoothed : 0;
            c->deadline = least(c->deadline, (settled > now ? settled : now) + REORDERING);
        }
        uint64_t due = c->deadline;
        if (!c->tries && (turn - t->oldest <= t->doubted || turn == t->next - 1))
            due = least(due, silence);
        if (due <= now) {
            transmit(e, t, c, now);
            due = c->deadline = now + window_timeout(&t->window, ++c->tries);
            e->stats->retransmits += (uint64_t)__builtin_popcount(c->missing);
        }
        wake = least(wake, due);
    }
    return wake;
}

/* ---- Receiving ---- */

static struct tree *tree_of(struct engine *e, const struct sockaddr_in *from, uint32_t lease) {
    FOR_EACH_TREE(t, e)
        if (t->lease == lease && t->address.sin_addr.s_addr == from->sin_addr.s_addr &&
            t->address.sin_port == from->sin_port)
            return t;
    return NULL;
}

static void end_item(struct engine *e, struct tree *t, struct cell *c, const uint8_t *lanes,
                     uint16_t coming, uint64_t now) {
    e->ended++;
    t->ended++;
    if (e->tensor) {
        prefetch(e, t, c->turn);
        block_decode(e->tensor, e->blocks[c->item], e->exponents[c->item], lanes);
        if (announces(e, c)) e->exponents[c->item + e->cell_count] = coming;
        window_count(&t->window, c->tries > 0);
        t->blocks++;
        if (t->ended == t->count) t->busy += now - e->began;
    }
    if (!c->tries) window_sample(&t->window, c->sent, now, e->tensor != NULL);
    t->doubted = c->tries ? (uint32_t)least(2 * t->doubted + 1, BATCH_BLOCKS) : 0;
    if (c->first_serial > t->answered) t->answered = c->first_serial;
    while (t->oldest < t->next && !cell_of(t, t->oldest)->missing) t->oldest++;
}

static bool accept_result(struct engine *e, const struct sockaddr_in *from, const uint8_t *packet,
                          size_t length, uint64_t now) {
    struct header h;
    if (length < sizeof h) return false;
    memcpy(&h, packet, sizeof h);
    struct tree *t = tree_of(e, from, be32toh(h.lease));
    uint32_t slot = be16toh(h.slot), position = slot / 2, round = be32toh(h.round);
    if (!t || h.version != VERSION || h.kind != RESULT || length != sizeof h + t->payload ||
        position >= t->cell_count * t->packets || round != t->rounds[position] ||
        (slot ^ round) & 1)
        return false;
    struct cell *c = &t->cells[position / t->packets];
    const uint32_t part = position - c->position;
    if (!(c->missing >> part & 1)) return false;

    const uint8_t *lanes = packet + sizeof h;
    if (!e->tensor) {
        memcpy(e->raw + (size_t)c->item * BLOCK_BYTES + part * t->payload, lanes, t->payload);
    } else if (t->packets > 1) {
        memcpy(c->lanes + part * t->payload, lanes, t->payload);
        lanes = c->lanes;
    }
    c->missing &= ~(1u << part);
    if (!c->missing) end_item(e, t, c, lanes, be16toh(h.exponent), now);
    e->stats->summed_at = t->active = now;
    return true;
}

static void take_datagram(struct engine *e, const struct sockaddr_in *from, const uint8_t *packet,
                          size_t length, uint64_t now) {
    if (accept_result(e, from, packet, length, now))
        e->stats->results++;
    else
        e->stats->ignored++;
}

/* Returns whether more may be waiting. */
static bool receive(struct engine *e) {
    int reads = inbox_fill(&e->in, e->out.socket);
    uint64_t now = clock_now();
    for (int i = 0; i < reads; i++) {
        size_t length = e->in.reads[i].msg_len, segment = inbox_segment(&e->in, i);
        for (size_t at = 0; at < length; at += segment)
            take_datagram(e, &e->in.from[i], e->in.data[i] + at, least(segment, length - at), now);
    }
    return reads == INBOX_READS;
}

/* ---- Transfers ---- */

static void start(struct engine *e, const struct tensor *tensor, uint32_t count) {
    e->tensor = tensor;
    e->count = count;
    e->sent = e->ended = 0;
    const uint32_t laps = count / e->cell_count, rest = count % e->cell_count;
    FOR_EACH_TREE(t, e) {
        uint32_t more = 0;
        while (more < t->cell_count && t->cells[more].index < rest) more++;
        t->count = laps * t->cell_count + more;
        t->oldest = t->next = t->ended = t->doubted = 0;
    }
}

void engine_start_raw(struct engine *e, uint8_t *data, uint64_t bytes) {
    start(e, NULL, (uint32_t)((bytes + BLOCK_BYTES - 1) / BLOCK_BYTES));
    e->raw = data;
    e->raw_bytes = bytes;
}

void engine_start_sum(struct engine *e, const struct tensor *tensor, const uint32_t *blocks,
                      uint32_t count, uint16_t *exponents, uint32_t agreed) {
    start(e, tensor, count);
    e->blocks = blocks;
    e->exponents = exponents;
    e->agreed = agreed;
    e->began = clock_now();
    FOR_EACH_TREE(t, e) t->window.filling = e->route == ROUTE_SWITCHES ? 0 : FILLING_INTERVALS;
}

bool engine_run(struct engine *e, uint32_t items, uint64_t stop) {
    uint64_t enough = (uint64_t)e->ended + items;
    /* What came while the caller had the thread must not pass for lost. */
    bool more = e->sent > e->ended && receive(e);
    while (e->ended < e->count) {
        const uint64_t now = clock_now();
        uint64_t wake = stop;
        FOR_EACH_TREE(t, e) {
            if (send_new(e, t, now)) wake = least(wake, now + INPUT_POLL);
            if (!more) wake = least(wake, resend_lost(e, t, now));
        }
        outbox_flush(&e->out);
        if (e->ended >= enough || now >= stop) break;
        if (!more) {
            struct pollfd readable = {e->out.socket, POLLIN, 0};
            const struct timespec timeout = duration(wake > now ? wake - now : 0);
            if (ppoll(&readable, 1, &timeout, NULL) <= 0) continue;
        }
        more = receive(e);
    }
    return e->ended == e->count;
}

struct tree_progress engine_progress(const struct engine *e, uint32_t tree) {
    const struct tree *t = &e->trees[tree];
    const bool summing = e->tensor && t->ended < t->count;
    return (struct tree_progress){t->blocks, t->busy + (summing ? clock_now() - e->began : 0),
                                  t->next > t->ended};
}

/* ---- Set-up ---- */

static bool add_tree(struct tree *t, const struct tree_spec *spec) {
    if (spec->words < BLOCK_WORDS / MOST_PACKETS || BLOCK_WORDS % spec->words ||
        !spec->positions || spec->positions > 1 << 15)
        return false;
    t->address = (struct sockaddr_in){.sin_family = AF_INET,
                                      .sin_port = htons((uint16_t)spec->port),
                                      .sin_addr = {htonl(spec->address)}};
    t->lease = spec->lease;
    t->positions = spec->positions;
    t->payload = 4 * spec->words;
    t->packets = BLOCK_WORDS / spec->words;
    t->rounds = calloc(t->positions, sizeof *t->rounds);
    t->cells = calloc(t->positions / t->packets + 1, sizeof *t->cells);
    return t->rounds && t->cells;
}

static bool add_cell(struct tree *t, uint32_t index) {
    if ((t->cell_count + 1) * t->packets > t->positions) return false;
    struct cell *c = &t->cells[t->cell_count];
    c->index = index;
    c->position = t->cell_count++ * t->packets;
    return t->packets == 1 || (c->lanes = malloc(BLOCK_BYTES));
}

struct engine *engine_new(int socket, const struct tree_spec *trees, uint32_t tree_count,
                          const uint32_t *cell_trees, uint32_t cells, enum route route,
                          struct engine_stats *stats) {
    struct engine *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    e->trees = calloc(tree_count, sizeof *e->trees);
    bool good = tree_count && cells && e->trees;
    for (; good && e->tree_count < tree_count; e->tree_count++)
        good = add_tree(&e->trees[e->tree_count], &trees[e->tree_count]);
    for (; good && e->cell_count < cells; e->cell_count++)
        good = cell_trees[e->cell_count] < tree_count &&
               add_cell(&e->trees[cell_trees[e->cell_count]], e->cell_count);
    if (!good) {
        engine_free(e);
        return NULL;
    }

    /* The windows' results must fit the socket, which charges about twice a packet's length. */
    int buffer = 0;
    getsockopt(socket, SOL_SOCKET, SO_RCVBUF, &buffer, &(socklen_t){sizeof buffer});
    const uint32_t fitting = (uint32_t)buffer / (2 * BLOCK_BYTES);
    FOR_EACH_TREE(t, e) window_init(&t->window, t->cell_count, cells, fitting, route);
    e->route = route;
    e->stats = stats;
    stats->round = 0;
    stats->error = 0;
    e->out.socket = socket;
    e->out.segments = BATCH_SEGMENTS;
    e->out.error = &stats->error;
    return e;
}

uint32_t engine_cells(const struct engine *e) { return e->cell_count; }

void engine_free(struct engine *e) {
    FOR_EACH_TREE(t, e) {
        for (uint32_t i = 0; i < t->cell_count; i++) free(t->cells[i].lanes);
        free(t->rounds);
        free(t->cells);
    }
    free(e->trees);
    free(e);
}

#include "engine.h"

#include <endian.h>
#include <poll.h>
#include <stdlib.h>

#include "batch.h"
#include "window.h"

enum { MOST_PACKETS = 32, PREFETCH_ITEMS = 3 };

#define REORDERING (300 * MICROSECONDS) /* how late an overtaken result may still come */
#define INPUT_POLL (200 * MICROSECONDS)

struct __attribute__((packed)) header {
    uint8_t version, kind;
    uint16_t slot;
    uint32_t lease, round;
    uint16_t exponent, reserved;
};
_Static_assert(sizeof(struct header) == HEADER_BYTES, "the header is not the protocol's");

struct tree {
    struct sockaddr_in address;
    uint32_t lease, positions;
    uint32_t payload, packets; /* bytes in a packet, packets in a block */
    uint32_t *rounds;          /* for each position: the last one sent */
    struct cell **cells;       /* for each position */
    struct cell *newest;       /* the last to be sent for the first time */
    uint64_t answered;         /* the highest first serial among the cells with a result */
};

struct cell {
    struct tree *tree;
    uint32_t position, item;
    uint32_t missing; /* a bit for each packet without a result; 0 if the cell is free */
    uint32_t tries;
    uint64_t first_serial, serial; /* numbers in the order of sending */
    uint64_t sent, deadline;
    uint8_t *lanes; /* where a block of several packets comes together */
};

struct engine {
    struct tree *trees;
    struct cell *cells;
    uint32_t tree_count, cell_count;
    struct window window;
    struct engine_stats *stats;
    uint64_t serial;
    uint64_t active; /* when a result last came, or a new item left */

    /* The transfer. Items before `oldest` have ended; those from `next` on are unsent. */
    const struct tensor *tensor; /* NULL for a raw one */
    const uint32_t *blocks;
    uint16_t *exponents;
    uint8_t *raw;
    uint64_t raw_bytes;
    uint32_t count, oldest, next, ended;

    struct outbox out;
    struct inbox in;
};

static inline struct cell *cell_of(struct engine *e, uint32_t item) {
    return &e->cells[item % e->cell_count];
}

/* Blocks are read and written by turns, a window apart, which the processor does not foresee. */
static inline void prefetch(const struct engine *e, uint32_t item) {
    if (item + PREFETCH_ITEMS < e->count)
        block_prefetch(e->tensor, e->blocks[item + PREFETCH_ITEMS]);
}

/* ---- Sending ---- */

static uint8_t *packet_for(struct engine *e, struct cell *c, uint32_t part, uint16_t exponent) {
    struct tree *t = c->tree;
    uint32_t position = c->position + part, round = t->rounds[position];
    struct header h = {VERSION, CONTRIBUTION, htobe16((uint16_t)(2 * position + (round & 1))),
                       htobe32(t->lease), htobe32(round), htobe16(exponent), 0};
    uint8_t *packet = outbox_next(&e->out, &t->address, (uint32_t)sizeof h + t->payload);
    memcpy(packet, &h, sizeof h);
    e->stats->bytes += sizeof h + t->payload;
    return packet + sizeof h;
}

/* Send the cell's packets that have no result. Its input is intact until all of them have one. */
static void transmit(struct engine *e, struct cell *c, uint64_t now) {
    const struct tree *t = c->tree;
    uint8_t encoded[BLOCK_BYTES];
    const uint8_t *lanes = encoded;
    uint16_t coming = 0;
    c->serial = ++e->serial;
    c->sent = now;

    if (e->tensor) {
        prefetch(e, c->item);
        if (c->item + e->cell_count < e->count)
            coming = block_exponent(e->tensor, e->blocks[c->item + e->cell_count]);
        uint8_t *into = t->packets == 1 ? packet_for(e, c, 0, coming) : encoded;
        block_encode(e->tensor, e->blocks[c->item], e->exponents[c->item], false, into);
        if (t->packets == 1) return;
    } else {
        lanes = e->raw + (size_t)c->item * BLOCK_BYTES;
    }
    for (uint32_t part = 0; part < t->packets; part++)
        if (c->missing >> part & 1)
            memcpy(packet_for(e, c, part, coming), lanes + part * t->payload, t->payload);
}

static void send_first(struct engine *e, uint64_t now) {
    struct cell *c = cell_of(e, e->next);
    struct tree *t = c->tree;
    uint64_t bytes = e->tensor ? BLOCK_BYTES : e->raw_bytes - (uint64_t)e->next * BLOCK_BYTES;
    uint32_t parts = (uint32_t)least(t->packets, (bytes + t->payload - 1) / t->payload);
    for (uint32_t part = 0; part < parts; part++)
        if (++t->rounds[c->position + part] > e->stats->round) e->stats->round++;
    c->item = e->next++;
    c->missing = (uint32_t)((1ull << parts) - 1);
    c->tries = 0;
    c->deadline = NEVER;
    transmit(e, c, now);
    c->first_serial = c->serial;
    t->newest = c;
    e->active = now;
}

/* Send new items, in order, as far as the window, the cells and the ranks' input allow. Returns
 * whether the input was the limit. */
static bool send_new(struct engine *e, uint64_t now) {
    uint32_t flying = e->next - e->ended, left = e->count - e->next;
    uint32_t room = e->window.size > flying ? e->window.size - flying : 0;
    if (room < left) {
        /* Whole batches only: a system call costs more than the blocks in it. */
        uint32_t batch = (uint32_t)least(BATCH_BLOCKS, e->window.size / 3 + 1);
        e->window.limiting = true;
        left = room - room % batch;
    }
    uint64_t filled = e->tensor && left ? tensor_filled(e->tensor) : 0;
    for (; left && !cell_of(e, e->next)->missing; left--) {
        if (e->tensor && e->blocks[least(e->next + e->cell_count, e->count - 1)] >= filled)
            return true;
        send_first(e, now);
    }
    return false;
}

/* Resend what seems lost, and return when to look again.
 *
 * All hosts first send in order, so a tree's results come in order, and one that is overtaken was
 * lost on some host's link. With nothing left to overtake, silence resends the oldest item and
 * each tree's newest, whose result then shows up the rest. Waiting for a slow rank sounds the
 * same, and so costs only those few packets. */
static uint64_t resend_lost(struct engine *e, uint64_t now) {
    uint64_t silence = e->active + window_timeout(&e->window, 0), wake = NEVER;
    uint32_t index = e->oldest % e->cell_count;
    if (e->oldest == e->next) return NEVER;
    if (e->oldest == e->ended && !e->cells[index].tries && e->cells[index].deadline == NEVER &&
        now < silence)
        return silence;
    for (uint32_t item = e->oldest; item < e->next; item++) {
        struct cell *c = &e->cells[index];
        index = index + 1 < e->cell_count ? index + 1 : 0;
        if (!c->missing) continue;
        if (c->serial < c->tree->answered) {
            uint64_t settled = c->tries ? c->sent + e->window.smoothed : 0;
            c->deadline = least(c->deadline, (settled > now ? settled : now) + REORDERING);
        }
        uint64_t due = c->deadline;
        if (!c->tries && (item == e->oldest || c == c->tree->newest)) due = least(due, silence);
        if (due <= now) {
            transmit(e, c, now);
            due = c->deadline = now + window_timeout(&e->window, ++c->tries);
            e->stats->retransmits += (uint64_t)__builtin_popcount(c->missing);
        }
        wake = least(wake, due);
    }
    return wake;
}

/* ---- Receiving ---- */

static struct tree *tree_of(struct engine *e, const struct sockaddr_in *from, uint32_t lease) {
    for (struct tree *t = e->trees; t < e->trees + e->tree_count; t++)
        if (t->lease == lease && t->address.sin_addr.s_addr == from->sin_addr.s_addr &&
            t->address.sin_port == from->sin_port)
            return t;
    return NULL;
}

static void end_item(struct engine *e, struct cell *c, const uint8_t *lanes, uint16_t coming,
                     uint64_t now) {
    if (e->tensor) {
        prefetch(e, c->item);
        block_decode(e->tensor, e->blocks[c->item], e->exponents[c->item], lanes);
        if (c->item + e->cell_count < e->count) e->exponents[c->item + e->cell_count] = coming;
        window_count(&e->window, c->tries > 0);
    }
    if (!c->tries) window_sample(&e->window, c->sent, now, e->tensor != NULL);
    if (c->first_serial > c->tree->answered) c->tree->answered = c->first_serial;
    e->ended++;
    while (e->oldest < e->next && !cell_of(e, e->oldest)->missing) e->oldest++;
}

static bool accept_result(struct engine *e, const struct sockaddr_in *from, const uint8_t *packet,
                          size_t length, uint64_t now) {
    struct header h;
    if (length < sizeof h) return false;
    memcpy(&h, packet, sizeof h);
    struct tree *t = tree_of(e, from, be32toh(h.lease));
    uint32_t slot = be16toh(h.slot), position = slot / 2, round = be32toh(h.round);
    if (!t || h.version != VERSION || h.kind != RESULT || length != sizeof h + t->payload ||
        position >= t->positions || round != t->rounds[position] || (slot ^ round) & 1)
        return false;
    struct cell *c = t->cells[position];
    if (!c || !(c->missing >> (position - c->position) & 1)) return false;

    uint32_t part = position - c->position;
    const uint8_t *lanes = packet + sizeof h;
    if (!e->tensor) {
        memcpy(e->raw + (size_t)c->item * BLOCK_BYTES + part * t->payload, lanes, t->payload);
    } else if (t->packets > 1) {
        memcpy(c->lanes + part * t->payload, lanes, t->payload);
        lanes = c->lanes;
    }
    c->missing &= ~(1u << part);
    if (!c->missing) end_item(e, c, lanes, be16toh(h.exponent), now);
    e->stats->summed_at = e->active = now;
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
    e->oldest = e->next = e->ended = 0;
}

void engine_start_raw(struct engine *e, uint8_t *data, uint64_t bytes) {
    start(e, NULL, (uint32_t)((bytes + BLOCK_BYTES - 1) / BLOCK_BYTES));
    e->raw = data;
    e->raw_bytes = bytes;
}

void engine_start_sum(struct engine *e, const struct tensor *tensor, const uint32_t *blocks,
                      uint32_t count, uint16_t *exponents) {
    start(e, tensor, count);
    e->blocks = blocks;
    e->exponents = exponents;
}

bool engine_run(struct engine *e, uint32_t items, uint64_t stop) {
    uint64_t enough = (uint64_t)e->ended + items;
    /* What came while the caller had the thread must not pass for lost. */
    bool more = e->next > e->ended && receive(e);
    while (e->ended < e->count) {
        const uint64_t now = clock_now();
        uint64_t wake = send_new(e, now) ? least(stop, now + INPUT_POLL) : stop;
        if (!more) wake = least(wake, resend_lost(e, now));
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
    t->cells = calloc(t->positions, sizeof *t->cells);
    return t->rounds && t->cells;
}

static bool add_cell(struct cell *c, struct tree *t) {
    c->tree = t;
    c->position = t->newest ? t->newest->position + t->packets : 0;
    if (c->position + t->packets > t->positions) return false;
    for (uint32_t part = 0; part < t->packets; part++) t->cells[c->position + part] = c;
    t->newest = c;
    return t->packets == 1 || (c->lanes = malloc(BLOCK_BYTES));
}

struct engine *engine_new(int socket, const struct tree_spec *trees, uint32_t tree_count,
                          const uint32_t *cell_trees, uint32_t cells, struct engine_stats *stats) {
    struct engine *e = calloc(1, sizeof *e);
    if (!e) return NULL;
    e->trees = calloc(tree_count, sizeof *e->trees);
    e->cells = calloc(cells, sizeof *e->cells);
    bool good = tree_count && cells && e->trees && e->cells;
    for (; good && e->tree_count < tree_count; e->tree_count++)
        good = add_tree(&e->trees[e->tree_count], &trees[e->tree_count]);
    for (; good && e->cell_count < cells; e->cell_count++)
        good = cell_trees[e->cell_count] < tree_count &&
               add_cell(&e->cells[e->cell_count], &e->trees[cell_trees[e->cell_count]]);
    if (!good) {
        engine_free(e);
        return NULL;
    }

    /* A window's results must fit the socket, which charges about twice a packet's length. */
    int buffer = 0;
    getsockopt(socket, SOL_SOCKET, SO_RCVBUF, &buffer, &(socklen_t){sizeof buffer});
    uint32_t fitting = (uint32_t)buffer / (2 * BLOCK_BYTES);
    fitting = fitting > WINDOW_LEAST ? fitting : WINDOW_LEAST;
    window_init(&e->window, (uint32_t)least(cells, fitting));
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
    for (uint32_t i = 0; i < e->tree_count; i++) {
        free(e->trees[i].rounds);
        free(e->trees[i].cells);
    }
    for (uint32_t i = 0; i < e->cell_count; i++) free(e->cells[i].lanes);
    free(e->trees);
    free(e->cells);
    free(e);
}

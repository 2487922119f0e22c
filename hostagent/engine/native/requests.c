#include "requests.h"

#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "kinds.h"
#include "reduce.h"
#include "wait.h"

enum { MOST_JOINED_BLOCKS = 1 << 20, FIRST_MAPPING_BYTES = 64 << 20 };

#define INPUT_WAIT (50 * MILLISECONDS)

/* ---- The ranks' memory ---- */

enum refusal member_locate(struct member *m, uint64_t offset, uint64_t bytes, void **start) {
    struct stat facts;
    const uint64_t end = offset + bytes;
    if (end > m->size && !fstat(m->memory, &facts)) m->size = (uint64_t)facts.st_size;
    if (offset < sizeof(struct queue) || end < offset || end > m->size)
        return REFUSAL_OUTSIDE_MEMORY;

    struct scratch *mapping = m->mapping_count ? &m->mappings[m->mapping_count - 1] : NULL;
    if (!mapping || end > mapping->bytes) {
        uint64_t size = mapping ? 4 * mapping->bytes : FIRST_MAPPING_BYTES;
        size = size > end ? size : end;
        void *fresh = m->mapping_count == MOST_MAPPINGS
                          ? MAP_FAILED
                          : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, m->memory, 0);
        if (fresh == MAP_FAILED) return REFUSAL_UNMAPPED;
        /* The pages keep their contents, but no longer count twice in the agent's size. */
        if (mapping) madvise(mapping->start, mapping->bytes, MADV_DONTNEED);
        mapping = &m->mappings[m->mapping_count++];
        *mapping = (struct scratch){fresh, size};
    }
    *start = (uint8_t *)mapping->start + offset;
    return REFUSAL_NONE;
}

int requests_add_rank(struct requests *r, uint32_t rank, int memory) {
    struct stat facts;
    if (r->local == MOST_LOCAL_RANKS || fstat(memory, &facts) ||
        (uint64_t)facts.st_size < sizeof(struct queue))
        return EINVAL;
    struct queue *queue =
        mmap(NULL, sizeof *queue, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, memory, 0);
    if (queue == MAP_FAILED) return errno;
    r->ranks[r->local] = rank;
    r->members[r->local++] = (struct member){.queue = queue, .memory = memory};
    return 0;
}

void requests_free(struct requests *r) {
    for (struct member *m = r->members; m < r->members + r->local; m++) {
        for (uint32_t i = 0; i < m->mapping_count; i++)
            munmap(m->mappings[i].start, m->mappings[i].bytes);
        munmap(m->queue, sizeof *m->queue);
        close(m->memory);
    }
    collective_free(&r->collectives[0]);
    collective_free(&r->collectives[1]);
    memset(r->collectives, 0, sizeof r->collectives);
    free(r->nonzero.start);
    free(r->exponents.start);
    r->nonzero = r->exponents = (struct scratch){0};
    r->current = r->last = NULL;
    r->local = 0;
}

/* ---- Taking requests ---- */

/* Make the members' requests for a collective part `index` of `c`. They are copied before they
 * are checked, since a rank can write to its queue at any time. */
static enum event read_part(struct requests *r, struct collective *c, uint32_t index,
                            struct request *first) {
    struct part *part = &c->tensor.part[index];
    part->first = part->end = index ? part[-1].end : 0;
    for (uint32_t i = 0; i < r->local; i++) {
        struct request other, *own = i ? &other : first;
        *own = member_slot(r, i, r->number + index)->request;
        r->refused = i;
        r->refusal = own->kind >= KINDS || own->described > DESCRIPTION_BYTES
                         ? REFUSAL_MALFORMED
                         : KIND_TABLE[own->kind].admit(r, own, i, r->number + index, part);
        if (r->refusal) return EVENT_REFUSED;
        if (i && (memcmp(own, first, offsetof(struct request, timeout)) ||
                  memcmp(own->description, first->description, own->described)))
            return EVENT_DISAGREEMENT;
    }
    c->digests[index] = request_digest(first);
    return EVENT_TAKEN;
}

static bool await_posts(struct requests *r) {
    for (uint32_t i = 0; i < r->local;) {
        struct queue *queue = r->members[i].queue;
        const uint32_t rings = LOAD(queue->to_agent.rings);
        if (__atomic_exchange_n(&r->interrupted, 0, __ATOMIC_SEQ_CST)) return false;
        if (LOAD(queue->posted) > r->number)
            i++;
        else
            bell_wait(&queue->to_agent, rings, NEVER);
    }
    return true;
}

enum event requests_take(struct requests *r) {
    if (!await_posts(r)) return EVENT_INTERRUPTED;
    struct collective *c = &r->collectives[r->last == r->collectives];
    const struct request *request = &c->request;
    const enum event event = read_part(r, c, 0, &c->request);
    if (event != EVENT_TAKEN) return event;

    struct tensor *t = &c->tensor;
    t->codec = request_codec(request, r->codec);
    t->source = request->kind == KIND_BROADCAST ? (uint32_t)request->root : EVERY_RANK;
    t->ranks = r->ranks;
    t->local = r->local;
    t->world = r->world;
    t->divisor = request->operation == OP_AVG ? r->world : 1;
    const uint32_t size = t->part[0].end ? 0 : reduced_size(request->type, request->operation);
    c->payload_bytes = (uint32_t)request->count * size;
    uint8_t *payloads = scratch_reserve(&c->payloads, r->local * c->payload_bytes);
    if (!payloads || !collective_take_parts(c, 1)) return EVENT_NO_MEMORY;
    for (uint32_t i = 0; i < r->local; i++, payloads += c->payload_bytes)
        memcpy(payloads, member_slot(r, i, r->number)->payload, c->payload_bytes);
    collective_retry(c, 0, c->attempt.blocks.start, t->count);
    c->attempt.may_join = true;
    r->finished = r->reported = 0;
    STORE(c->number, r->number);
    STORE(r->current, c);
    return EVENT_TAKEN;
}

uint32_t requests_find_followers(struct requests *r) {
    struct collective *c = r->current;
    for (uint32_t index = 1; index < MOST_PARTS; index++) {
        const struct part *part = &c->tensor.part[index];
        struct request request;
        bool joins = true;
        for (uint32_t i = 0; i < r->local; i++)
            joins &= LOAD(r->members[i].queue->posted) > r->number + index;
        joins = joins && read_part(r, c, index, &request) == EVENT_TAKEN &&
                request.kind == c->request.kind && request.operation == c->request.operation &&
                request.root == c->request.root && part->end <= MOST_JOINED_BLOCKS;
        for (uint32_t i = 0; joins && i < r->local; i++)
            joins = LOAD(part->buffers[i].header->filled) >= part->buffers[i].blocks;
        if (!joins) return index - 1;
    }
    return MOST_PARTS - 1;
}

/* ---- While a sum is under way ---- */

void requests_ask_for_input(struct requests *r) {
    if (tensor_filled(&r->current->tensor) == r->current->tensor.count) return;
    for (uint32_t i = 0; i < r->local; i++)
        if (!__atomic_exchange_n(&member_slot(r, i, r->number)->wanted, 1, __ATOMIC_SEQ_CST))
            bell_ring(&r->members[i].queue->to_rank);
}

bool requests_await_input(struct requests *r, uint32_t blocks) {
    const struct tensor *t = &r->current->tensor;
    uint64_t waited = 0;
    for (uint64_t pause = 50 * MICROSECONDS; tensor_filled(t) < blocks; pause += pause / 4) {
        if ((waited += pause) > INPUT_WAIT) return false;
        requests_ask_for_input(r);
        const struct timespec time = duration(pause);
        nanosleep(&time, NULL);
    }
    return true;
}

/* ---- Answering ---- */

static void answer_up_to(struct requests *r, uint64_t end) {
    const struct totals totals = {r->stats.bytes, r->peer_bytes, r->stats.retransmits, r->path};
    STORE(r->answered, end);
    for (struct member *m = r->members; m < r->members + r->local; m++) {
        m->queue->totals = totals;
        STORE(m->queue->answered, end);
        bell_ring(&m->queue->to_rank);
    }
}

/* The last part's answer is the collective's end. */
void requests_report(struct requests *r) {
    const struct tensor *t = &r->current->tensor;
    while (r->finished < t->count && __atomic_load_n(&t->done[r->finished], __ATOMIC_ACQUIRE))
        r->finished++;
    uint32_t index = (uint32_t)(r->answered - r->number);
    while (index + 1 < t->parts && r->finished >= t->part[index].end)
        r->reported = t->part[index++].end;
    if (r->number + index > r->answered) answer_up_to(r, r->number + index);
    if (r->finished < r->reported + PROGRESS_BLOCKS) return;
    r->reported = r->finished;
    for (uint32_t i = 0; i < r->local; i++) {
        STORE(member_slot(r, i, r->answered)->finished, r->finished - t->part[index].first);
        bell_ring(&r->members[i].queue->to_rank);
    }
}

static void release(struct requests *r, uint64_t end) {
    for (struct member *m = r->members; m < r->members + r->local; m++)
        for (uint64_t seen = LOAD(m->queue->released); seen < end;)
            if (__atomic_compare_exchange_n(&m->queue->released, &seen, end, false,
                                            __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
                break;
}

void requests_finish(struct requests *r) {
    struct collective *c = r->current;
    if (KIND_TABLE[c->request.kind].answer) KIND_TABLE[c->request.kind].answer(r);
    STORE(r->last, c);
    STORE(r->current, NULL);
    release(r, c->number); /* every host has taken part in this one, so it has the earlier ones */
    STORE(r->number, c->number + c->tensor.parts);
    answer_up_to(r, r->number);
}

/* ---- For other threads ---- */

void requests_interrupt(struct requests *r) {
    STORE(r->interrupted, 1);
    for (uint32_t i = 0; i < r->local; i++) bell_ring(&r->members[i].queue->to_agent);
}

struct collective *requests_kept(struct requests *r, uint64_t number) {
    /* In this order, a collective that has taken the last one's place does not pass for it. */
    if (LOAD(r->number) <= number) return NULL;
    struct collective *last = LOAD(r->last);
    return last && LOAD(last->number) == number ? last : NULL;
}

enum contribution requests_contribution(struct requests *r, uint32_t member) {
    const struct collective *c = LOAD(r->current);
    if (LOAD(r->members[member].queue->posted) <= LOAD(r->number)) return CONTRIBUTION_NONE;
    /* If the group's thread moves on meanwhile, this is an earlier buffer, which stays mapped. */
    const struct buffer *b = c && c->tensor.count ? &c->tensor.part[0].buffers[member] : NULL;
    return b && LOAD(b->header->filled) < b->blocks ? CONTRIBUTION_COPYING : CONTRIBUTION_WHOLE;
}

void requests_pulse(struct requests *r, uint64_t released) {
    release(r, released);
    for (uint32_t i = 0; i < r->local; i++)
        __atomic_add_fetch(&r->members[i].queue->pulses, 1, __ATOMIC_SEQ_CST);
}

void requests_notify(struct requests *r, uint32_t member) {
    __atomic_add_fetch(&r->members[member].queue->notices, 1, __ATOMIC_SEQ_CST);
    bell_ring(&r->members[member].queue->to_rank);
}

#include "client.h"

#include <math.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#include "reduce.h"
#include "wait.h"

#define LOOK_AROUND (100 * MILLISECONDS)
#define OPENING (20 * MILLISECONDS) /* at most, until the agent asks for the rest of a tensor */

struct client {
    const struct codec *codec;
    struct queue *queue;
    struct totals *totals;
    struct bell work; /* for the background thread */
    uint32_t notices; /* that callers have been told of */
    uint32_t reserving; /* threads that use the pool's descriptor without the lock */

    pthread_mutex_t lock; /* guards the rest, and the calls in the lists */
    bool stopped, closed;
    uint64_t submitted, posted, collected;
    /* The calls without an answer. Those from `unposted` on wait for a slot. */
    struct call *oldest, *unposted, *newest;
    struct call *oldest_background, *newest_background;
    struct pool pool;
};

static inline struct client *lock(struct client *c) { return pthread_mutex_lock(&c->lock), c; }
static inline void unlock(struct client **c) { pthread_mutex_unlock(&(*c)->lock); }
/* Holds the lock to the end of the block. */
#define LOCKED(c) __attribute__((cleanup(unlock), unused)) struct client *held = lock(c)

static inline struct slot *slot_of(struct client *c, const struct call *call) {
    return &c->queue->slots[call->number % QUEUE_SLOTS];
}

static inline size_t payload_bytes(const struct request *r) {
    return r->kind == KIND_EXACT ? least(r->count * reduced_size(r->type, r->operation),
                                         PAYLOAD_BYTES) : 0;
}

/* Take the answers out of their slots, whoever waits for them, and fill the slots again. */
static void exchange_slots(struct client *c) {
    if (c->stopped) return;
    const uint64_t answered = least(LOAD(c->queue->answered), c->posted), posted = c->posted;
    if (c->collected < answered) *c->totals = c->queue->totals;
    for (; c->collected < answered; c->collected++) {
        struct call *call = c->oldest;
        const size_t size = reduced_size(call->request->type, call->request->operation);
        const size_t start = call->first * size;
        const size_t end = least(call->end * size, payload_bytes(call->request));
        if (start < end) memcpy(call->result, slot_of(c, call)->payload + start, end - start);
        c->oldest = call->next;
        call->answered = true;
    }
    for (; c->unposted && c->posted < c->collected + QUEUE_SLOTS; c->posted++) {
        const struct call *call = c->unposted;
        const size_t bytes = payload_bytes(call->request);
        struct slot *slot = slot_of(c, call);
        slot->request = *call->request;
        if (call->timeout) slot->request.timeout = call->timeout;
        slot->buffer = call->stretch ? call->stretch->offset : 0;
        slot->first = call->first;
        slot->end = call->end;
        slot->finished = slot->wanted = 0;
        if (bytes) memcpy(slot->payload, call->values, bytes);
        c->unposted = call->next;
    }
    if (c->posted != posted) {
        STORE(c->queue->posted, c->posted);
        bell_ring(&c->queue->to_agent);
    }
}

/* Give back the buffers that are only kept for later tensors. Returns whether there were any. */
static bool discard_spare(struct client *c) {
    for (bool any = false;; any = true) {
        struct stretch *s;
        {
            LOCKED(c);
            s = pool_take_unused(&c->pool, NEVER, LOAD(c->queue->released));
        }
        if (!s) return any;
        client_discard(c, s);
    }
}

static enum outcome take_stretch(struct client *c, struct call *call) {
    const uint64_t bytes =
        buffer_bytes(request_codec(call->request, c->codec), request_values(call->request));
    struct stretch *s;
    {
        LOCKED(c);
        if (c->stopped) return OUTCOME_STOPPED;
        if (c->pool.taken >= MOST_TENSORS) return OUTCOME_TOO_MANY;
        if (!c->pool.first) bell_ring(&c->work); /* from now on there is something to expire */
        s = pool_take(&c->pool, bytes, LOAD(c->queue->released));
    }
    if ((call->error = !s ? ENOMEM : s->start ? 0 : stretch_map(s, &c->pool))) {
        LOCKED(c);
        if (s) pool_remove(&c->pool, s);
        return OUTCOME_NO_MEMORY;
    }
    call->stretch = s;
    return OUTCOME_DONE;
}

enum outcome client_reserve(struct client *c, struct call *call) {
    __atomic_add_fetch(&c->reserving, 1, __ATOMIC_SEQ_CST);
    enum outcome outcome = take_stretch(c, call);
    if (outcome == OUTCOME_NO_MEMORY && discard_spare(c)) outcome = take_stretch(c, call);
    __atomic_sub_fetch(&c->reserving, 1, __ATOMIC_SEQ_CST);
    if (outcome) return outcome;
    call->buffer = buffer_at(call->stretch->start, request_codec(call->request, c->codec),
                             request_values(call->request));
    *call->buffer.header = (struct buffer_header){0};
    return OUTCOME_DONE;
}

/* Number the call and queue it. `alone` says whether no other is ahead of it. */
static enum outcome enqueue(struct client *c, struct call *call, bool *alone) {
    LOCKED(c);
    if (c->stopped) return OUTCOME_STOPPED;
    call->number = c->submitted++;
    call->submitted = true;
    *alone = !c->oldest;
    c->newest = *(c->oldest ? &c->newest->next : &c->oldest) = call;
    if (!c->unposted) c->unposted = call;
    if (call->background) {
        c->newest_background = *(c->oldest_background ? &c->newest_background->next_background
                                                      : &c->oldest_background) = call;
        bell_ring(&c->work);
    }
    exchange_slots(c);
    return OUTCOME_DONE;
}

/* On a busy host, copying on at once would keep the agent from sending the first packets. */
static void await_opening(struct client *c, const struct call *call) {
    struct bell *bell = &c->queue->to_rank;
    const uint64_t deadline = clock_now() + OPENING;
    for (uint32_t rings; rings = LOAD(bell->rings), !LOAD(slot_of(c, call)->wanted);)
        if (!bell_wait(bell, rings, deadline)) return;
}

/* The bytes of what a large request counts. */
static inline uint64_t unit_of(const struct request *r) {
    return r->kind == KIND_BROADCAST ? 1 : sizeof(float);
}

static enum outcome submit_broadcast(struct client *c, struct call *call) {
    const struct buffer buffer = call->buffer;
    const uint8_t *bytes = call->values; /* only the root's are read */
    const uint64_t count = call->end ? 0 : call->request->count;
    const uint64_t head = least(count, HEAD_BLOCKS * BLOCK_BYTES);
    bool alone;
    if (!count) buffer.header->filled = buffer.blocks;
    buffer_fill_verbatim(&buffer, 0, bytes, head);
    const enum outcome outcome = enqueue(c, call, &alone);
    if (!outcome) buffer_fill_verbatim(&buffer, HEAD_BLOCKS, bytes + head, count - head);
    return outcome;
}

/* A tensor's head is copied before the agent hears of it, and the rest while packets flow. */
static enum outcome submit(struct client *c, struct call *call) {
    const float *values = call->request->kind >= KIND_SUM ? call->values : NULL;
    const uint64_t count = call->request->count;
    /* A codec with tallies needs all of it to begin. */
    const uint64_t head =
        c->codec->tally ? count : least(count, (uint64_t)HEAD_BLOCKS * c->codec->block_values);
    enum outcome outcome;
    bool alone;
    if (!values) return enqueue(c, call, &alone);

    if ((outcome = client_reserve(c, call))) return outcome;
    if (call->request->kind == KIND_BROADCAST) return submit_broadcast(c, call);
    const struct buffer buffer = call->buffer;
    buffer_look_for_zeros(&buffer, values, count, sizeof *values);
    buffer_fill(&buffer, 0, values, head, INFINITY);
    if ((outcome = enqueue(c, call, &alone)) || head == count) return outcome;
    if (alone && !call->background && c->totals->path == PATH_SWITCH) await_opening(c, call);
    buffer_fill(&buffer, HEAD_BLOCKS, values + head, count - head, INFINITY);
    return OUTCOME_DONE;
}

enum outcome client_submit(struct client *c, struct call *call) {
    call->background = true;
    return submit(c, call);
}

enum outcome client_run(struct client *c, struct call *call, const struct request *request,
                        uintptr_t values, uintptr_t result, uint64_t first, uint64_t end) {
    *call = (struct call){.request = request, .first = first, .end = end, .thread = pthread_self()};
    call->values = (void *)values;
    call->result = (void *)result;
    if (LOAD(c->oldest_background)) return OUTCOME_BUSY;
    const enum outcome outcome = submit(c, call);
    return outcome ? outcome : client_wait(c, call);
}

/* How far the call has come. OUTCOME_WAITING says that it has no answer yet. */
static enum outcome look(struct client *c, const struct call *call, uint32_t *finished) {
    LOCKED(c);
    exchange_slots(c);
    *finished = call->answered ? call->buffer.blocks : call->finished;
    if (call->answered) return OUTCOME_DONE;
    if (c->stopped) return OUTCOME_STOPPED;
    if (call->number < c->posted)
        *finished = (uint32_t)least(LOAD(slot_of(c, call)->finished), call->buffer.blocks);
    return OUTCOME_WAITING;
}

/* Copy what the call wants of the blocks that have ended since it last looked. */
static void read_result(const struct call *call, uint64_t finished) {
    const uint64_t unit = unit_of(call->request), size = call->buffer.block_values * sizeof(float);
    const uint64_t first = call->first * unit, read = call->finished * size;
    const uint64_t start = read > first ? read : first;
    const uint64_t end = least(finished * size, call->end * unit);
    if (start < end)
        buffer_read(&call->buffer, start, end, (uint8_t *)call->result + (start - first));
}

enum outcome client_wait(struct client *c, struct call *call) {
    struct bell *bell = &c->queue->to_rank;
    const uint64_t deadline = clock_now() + LOOK_AROUND;
    for (;;) {
        uint32_t rings = LOAD(bell->rings), finished;
        enum outcome outcome = look(c, call, &finished);
        const uint32_t notices = LOAD(c->queue->notices);
        if (__atomic_exchange_n(&c->notices, notices, __ATOMIC_SEQ_CST) != notices)
            return OUTCOME_WAITING;
        if (finished > call->finished) {
            if (call->values)
                read_result(call, finished);
            else if (outcome == OUTCOME_WAITING)
                outcome = OUTCOME_PROGRESS;
            if (LOAD(c->closed)) return OUTCOME_STOPPED; /* the buffer may have turned to zeros */
            call->finished = finished;
        }
        if (outcome == OUTCOME_DONE && !call->background) client_release(c, call);
        if (outcome != OUTCOME_WAITING || !bell_wait(bell, rings, deadline)) return outcome;
    }
}

void client_set_timeout(struct client *c, struct call *call, double timeout) {
    LOCKED(c);
    call->timeout = timeout;
    if (!call->answered && call->number < c->posted) slot_of(c, call)->request.timeout = timeout;
}

struct call *client_next(struct client *c, double idle) {
    const uint64_t expiry = clock_now() + (uint64_t)(idle * SECONDS);
    for (;;) {
        const uint32_t rings = LOAD(c->work.rings);
        uint64_t deadline;
        {
            LOCKED(c);
            if (c->oldest_background || c->stopped) return c->oldest_background;
            deadline = c->pool.first ? expiry : NEVER;
        }
        if (!bell_wait(&c->work, rings, deadline)) return NULL;
    }
}

void client_finish(struct client *c, struct call *call) {
    client_release(c, call);
    LOCKED(c);
    if (call == c->oldest_background) STORE(c->oldest_background, call->next_background);
}

void client_release(struct client *c, struct call *call) {
    LOCKED(c);
    if (call->stretch) pool_give_back(&c->pool, call->stretch, call->number + 1);
    call->stretch = NULL;
}

struct stretch *client_take_idle(struct client *c, double idle) {
    const uint64_t now = clock_now(), since = now - least(now, (uint64_t)(idle * SECONDS));
    LOCKED(c);
    return c->stopped ? NULL : pool_take_unused(&c->pool, since, LOAD(c->queue->released));
}

void client_discard(struct client *c, struct stretch *s) {
    stretch_unmap(s, c->pool.memory);
    LOCKED(c);
    pool_remove(&c->pool, s);
}

uint32_t client_pulses(struct client *c) { return LOAD(c->queue->pulses); }

struct client *client_new(int memory, const struct memory_limit *limit, const struct codec *codec,
                          struct totals *totals) {
    struct client *c = calloc(1, sizeof *c);
    if (!c) return NULL;
    c->queue = mmap(NULL, sizeof *c->queue, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                    memory, 0);
    if (c->queue == MAP_FAILED) return free(c), NULL;
    madvise(c->queue, sizeof *c->queue, MADV_DONTFORK);
    pthread_mutex_init(&c->lock, NULL);
    c->codec = codec;
    c->totals = totals;
    c->pool.memory = memory;
    c->pool.limit = *limit;
    return c;
}

void client_stop(struct client *c) {
    LOCKED(c);
    c->unposted = NULL;
    exchange_slots(c);
    c->stopped = true;
    bell_ring(&c->queue->to_rank);
    bell_ring(&c->work);
}

bool client_stopped(struct client *c) {
    LOCKED(c);
    return c->stopped && !c->oldest_background;
}

/* Other threads may still be copying, so private zeros take the place of the shared pages. The
 * agent keeps its own view of them, for a host that still lacks a result. */
static void detach(void *start, uint64_t bytes) {
    mmap(start, bytes, PROT_READ | PROT_WRITE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

void client_close(struct client *c) {
    client_stop(c);
    while (LOAD(c->reserving)) usleep(1000);
    LOCKED(c);
    if (c->closed) return;
    STORE(c->closed, true);
    detach(c->queue, sizeof *c->queue);
    for (struct stretch *s = c->pool.first; s; s = s->next)
        if (s->start) detach(s->start, s->bytes);
    const int memory = c->pool.memory;
    c->pool.memory = -1;
    close(memory);
}

void client_free(struct client *c) {
    client_close(c);
    for (struct stretch *s = c->pool.first, *next; s; s = next) {
        next = s->next;
        if (s->start) munmap(s->start, s->bytes);
        free(s);
    }
    munmap(c->queue, sizeof *c->queue);
    free(c);
}

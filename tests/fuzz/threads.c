/* A group of three hosts in one process, for the sanitizers. Two run the engine in their rank, and
 * the third has two ranks and an agent. Each rank calls from several threads, one more thread
 * regroups the hosts all the time, and in the end the ranks are stopped in the middle of calls. */
#undef mmap
#undef munmap

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "client.h"
#include "engine.h"
#include "wait.h"

#define REQUIRE(fact) \
    ((fact) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #fact), abort()))

enum { HOSTS = 3, WORLD = 4, CALLERS = 3, CALLS = 12, WINDOW = 6, MAPPED_BYTES = 1 << 28 };

/* ThreadSanitizer knows memory by its address, so the engine is built with these in place of mmap
 * and munmap: all who map a file get the same addresses, and keep them. */
void *map_once(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct { ino_t inode; uint8_t *start; } known[HOSTS + WORLD], *k;
    struct stat facts;
    if (flags & MAP_FIXED) return address;
    if (flags & MAP_ANONYMOUS) return mmap(address, bytes, protection, flags, file, offset);
    REQUIRE(!fstat(file, &facts) && offset + bytes <= MAPPED_BYTES);
    pthread_mutex_lock(&lock);
    for (k = known; k->start && k->inode != facts.st_ino;) k++;
    if (!k->start) k->start = mmap(NULL, MAPPED_BYTES, protection, MAP_SHARED, file, 0);
    k->inode = facts.st_ino;
    uint8_t *start = k->start;
    pthread_mutex_unlock(&lock);
    return start + offset;
}

int keep_mapped(void *address, size_t bytes) { return 0; }

static struct host {
    struct journal *journal;
    struct requests requests;
    int memory, poke, links[HOSTS][ROUTES];
} hosts[HOSTS];

static struct rank {
    struct client *client;
    struct totals totals;
    pthread_t background;
} ranks[WORLD];

static uint32_t over, results, epochs, copies, stopped;

static void count(uint32_t *counter) { __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED); }
static uint32_t peek(uint32_t *counter) { return __atomic_load_n(counter, __ATOMIC_RELAXED); }

static pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, work, argument));
    return thread;
}

/* ---- Ranks. A phase has one request, so its calls may pair up in any order. ---- */

static const struct request PHASES[] = {
    {KIND_BARRIER},
    {KIND_EXACT, OP_SUM, TYPE_FLOAT32, .count = 300},
    {KIND_SUM, OP_SUM, TYPE_FLOAT32, .count = 3000},
    {KIND_SCATTER, OP_SUM, TYPE_FLOAT32, .count = 40000},
    {KIND_BROADCAST, .count = 200000, .root = 2},
    {KIND_SUM, OP_SUM, TYPE_FLOAT32, .count = 120000},
    {KIND_SUM, OP_SUM, TYPE_FLOAT32, .count = 20000}, /* until the ranks are stopped */
};
enum { LAST_PHASE = sizeof PHASES / sizeof *PHASES - 1 };

struct job {
    struct call call;
    uint32_t holders;
    float values[];
};

/* With runs of zeros, and small values beside large ones. */
static float value_at(uint64_t i) { return i / 4096 % 3 == 1 ? 0 : i % 999 ? i % 7 : 0x1p26f; }

static void let_go(struct job *job, uint32_t holders) {
    if (!__atomic_sub_fetch(&job->holders, holders, __ATOMIC_ACQ_REL)) free(job);
}

static void finish(struct client *client, struct job *job, enum outcome outcome) {
    const struct call *call = &job->call;
    while (outcome == OUTCOME_WAITING) outcome = client_wait(client, &job->call);
    if (outcome == OUTCOME_STOPPED) return count(&stopped);
    REQUIRE(outcome == OUTCOME_DONE);
    const bool bytes = call->request->kind == KIND_BROADCAST;
    const float factor = bytes ? call->request->root + 1 : WORLD * (WORLD + 1) / 2;
    for (uint64_t i = call->first; i < call->end / (bytes ? 4 : 1); i++)
        REQUIRE(job->values[i] == factor * value_at(i));
    count(&results);
}

static void *finish_in_background(void *client) {
    while (!client_stopped(client)) {
        struct job *job = (struct job *)client_next(client, 0.002);
        for (struct stretch *s; (s = client_take_idle(client, 0.002));) client_discard(client, s);
        if (!job) continue;
        finish(client, job, OUTCOME_WAITING);
        client_finish(client, &job->call);
        let_go(job, 1);
    }
    return NULL;
}

struct caller {
    uint32_t rank, phase, seed;
    pthread_t thread;
};

static void *make_calls(void *argument) {
    struct caller *self = argument;
    struct client *client = ranks[self->rank].client;
    const struct request *r = &PHASES[self->phase];
    const uint64_t values = r->count / (r->kind == KIND_BROADCAST ? 4 : 1);
    uint64_t first = 0, end = r->kind == KIND_BROADCAST && r->root == self->rank ? 0 : r->count;
    if (r->kind == KIND_SCATTER) first = end / WORLD * self->rank, end = first + end / WORLD;
    for (int n = 0; n < (self->phase == LAST_PHASE ? 10 * CALLS : CALLS); n++) {
        struct job *job = calloc(1, sizeof *job + 4 * values);
        for (uint64_t i = 0; i < values; i++) job->values[i] = (self->rank + 1) * value_at(i);
        job->holders = 2;
        enum outcome outcome = OUTCOME_BUSY;
        if (rand_r(&self->seed) % 8)
            outcome = client_run(client, &job->call, r, (uintptr_t)job->values,
                                 (uintptr_t)(job->values + first), first, end);
        if (outcome == OUTCOME_BUSY) {
            job->call = (struct call){r, job->values, job->values + first, first, end};
            outcome = client_submit(client, &job->call);
            REQUIRE(outcome == OUTCOME_DONE || outcome == OUTCOME_STOPPED);
            if (!outcome) client_set_timeout(client, &job->call, 9);
            let_go(job, outcome ? 2 : 1);
            usleep(rand_r(&self->seed) % (2000 + values / 2));
        } else {
            finish(client, job, outcome);
            let_go(job, 2);
        }
    }
    return NULL;
}

/* ---- Agents ---- */

static void copy_totals(const struct journal *from, struct journal *to) {
    for (uint64_t n = greatest(from->released, to->used); n < least(from->planned, to->planned);
         n++) {
        const struct message *has = &from->messages[n % JOURNAL_MESSAGES];
        struct message *lacks = &to->messages[n % JOURNAL_MESSAGES];
        if (has->state < MESSAGE_COPIED || has->buffer == NO_BUFFER) continue;
        if (lacks->state >= MESSAGE_COPIED) continue;
        journal_take_buffer(to, lacks);
        memcpy((char *)to + journal_bytes(lacks->buffer), (char *)from + journal_bytes(has->buffer),
               4 * (has->bulk + has->words + (has->peaks + 1) / 2 + has->folded));
        lacks->check = has->check;
        lacks->whole = has->whole;
        lacks->state = MESSAGE_COPIED;
        count(&copies);
    }
}

/* As collectives/regroup.py does. */
static void *regroup(void *unused) {
    for (unsigned seed = 1; !peek(&over); usleep(rand_r(&seed) % 30000)) {
        for (struct host *h = hosts; h < hosts + HOSTS; h++)
            while (!journal_halt(h->journal, h->poke)) continue;
        count(&epochs);
        for (int to = 0; to < HOSTS; to++) {
            struct journal *j = hosts[to].journal;
            REQUIRE(!LOAD(j->trouble) && !j->statistics.damaged);
            for (int from = 0; from < HOSTS; from++) {
                copy_totals(hosts[from].journal, j);
                j->route.stale[from][0] = hosts[from].journal->written[to][0];
            }
            j->route.epoch = peek(&epochs);
        }
        for (struct host *h = hosts; h < hosts + HOSTS; h++)
            journal_resume(h->journal, GATE_OPEN, h->poke);
    }
    return NULL;
}

/* As the failure detector does. */
static void *beat(void *unused) {
    for (; !peek(&over); usleep(7000))
        for (struct host *h = hosts; h < hosts + HOSTS; h++) {
            requests_contribution(&h->requests, 0);
            requests_pulse(&h->requests);
            requests_notify(&h->requests, 0, h->poke);
            requests_interrupt(&h->requests, h->poke);
        }
    return NULL;
}

static void *serve(void *engine) {
    while (!peek(&over)) engine_serve(engine, 0.05);
    return NULL;
}

static void *close_clients(void *unused) {
    for (int rank = WORLD; rank--;) client_close(ranks[rank].client);
    return NULL;
}

/* ---- The group ---- */

static int memory_of(uint64_t bytes) {
    const int memory = memfd_create("threads", 0);
    REQUIRE(!ftruncate(memory, (off_t)bytes));
    return memory;
}

static void set_up_host(uint32_t index) {
    struct host *h = &hosts[index];
    h->memory = memory_of(journal_bytes(2 * WINDOW));
    h->poke = eventfd(0, EFD_NONBLOCK);
    h->journal = map_once(NULL, 0, PROT_READ | PROT_WRITE, MAP_SHARED, h->memory, 0);
    h->journal->roster =
        (struct roster){1, 32, index, HOSTS, index == 2 ? 2 : 1, WORLD, {index, 3}, {0, 1, 2, 2}};
    h->journal->route.later = (struct shape){WINDOW, 64};
    h->requests = (struct requests){h->journal, codec_of(32)};
    for (uint32_t other = 0; other < index; other++) {
        int ends[2];
        REQUIRE(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
        h->links[other][0] = ends[0];
        hosts[other].links[index][0] = ends[1];
    }
}

static void set_up_rank(struct rank *rank, struct host *h) {
    const int memory = memory_of(sizeof(struct queue));
    REQUIRE(!requests_add_rank(&h->requests, dup(memory)));
    REQUIRE(rank->client = client_new(memory, &(struct memory_limit){0}, &rank->totals));
    if (h->journal->roster.local == 1)
        REQUIRE(
            !client_adopt_engine(rank->client, h->memory, -1, h->poke, *h->links, HOSTS * ROUTES));
    rank->background = start(finish_in_background, rank->client);
}

int main(void) {
    for (uint32_t host = 0; host < HOSTS; host++) set_up_host(host);
    for (int rank = 0; rank < WORLD; rank++) set_up_rank(&ranks[rank], &hosts[least(rank, 2)]);
    struct engine *engine = engine_new(&hosts[2].requests, -1, hosts[2].poke, *hosts[2].links);
    const pthread_t agents[] = {start(serve, engine), start(regroup, NULL), start(beat, NULL)};

    for (uint32_t phase = 0; phase <= LAST_PHASE; phase++) {
        struct caller callers[WORLD * CALLERS];
        for (uint32_t i = 0; i < WORLD * CALLERS; i++) {
            callers[i] = (struct caller){i % WORLD, phase, 100 * phase + i};
            callers[i].thread = start(make_calls, &callers[i]);
        }
        const uint32_t due = WORLD * CALLERS * CALLS * (phase + 1);
        while (peek(&results) < due) usleep(1000);
        if (phase == LAST_PHASE) {
            const pthread_t closer = start(close_clients, NULL);
            for (int rank = 0; rank < WORLD; rank++) client_stop(ranks[rank].client);
            pthread_join(closer, NULL);
        }
        for (uint32_t i = 0; i < WORLD * CALLERS; i++) pthread_join(callers[i].thread, NULL);
    }

    count(&over);
    for (int i = 0; i < 3; i++) pthread_join(agents[i], NULL);
    for (struct rank *rank = ranks; rank < ranks + WORLD; rank++) {
        pthread_join(rank->background, NULL);
        client_free(rank->client);
    }
    engine_free(engine);
    printf("%u results, %u epochs, %u copies, %u stopped\n", results, epochs, copies, stopped);
    return 0;
}

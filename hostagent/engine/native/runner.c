#include "runner.h"

#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "engine.h"
#include "wait.h"

#define IDLE (1000 * MILLISECONDS) /* after which the thread ends */

struct runner {
    struct queue *queue;
    uint64_t journal_bytes;
    int poke;
    uint32_t stopped;
    struct bell work;

    pthread_mutex_t driving; /* guards the engine */
    struct engine *engine;

    pthread_mutex_t starting; /* guards these two */
    bool started;
    pthread_t thread;

    struct requests requests;
};

static inline bool has_work(struct runner *r) {
    return LOAD(r->queue->posted) > LOAD(r->queue->answered) && !LOAD(r->stopped);
}

/* With `driving` held. Returns whether it has come to the end. */
static bool drive(struct runner *r, uint64_t end, uint64_t deadline, const uint32_t *watched,
                  uint32_t calm) {
    while (!LOAD(r->stopped)) {
        const enum event event = engine_run(r->engine, end, deadline, watched, calm);
        if (event != EVENT_HALTED) return event == EVENT_IDLE;
        if (LOAD(*watched) != calm || clock_now() >= deadline || !engine_await_poke(r->engine))
            break;
    }
    return false;
}

/* Whoever holds the lock is about to wake this thread, or to join it. */
static bool retire(struct runner *r) {
    if (pthread_mutex_trylock(&r->starting)) return false;
    const bool idle = !has_work(r) && !LOAD(r->stopped);
    if (idle) pthread_detach(r->thread), r->started = false;
    pthread_mutex_unlock(&r->starting);
    return idle;
}

static void *serve(void *runner) {
    struct runner *r = runner;
    for (uint32_t rings; rings = LOAD(r->work.rings), !LOAD(r->stopped);) {
        if (!has_work(r)) {
            if (!bell_wait(&r->work, rings, clock_now() + IDLE) && retire(r)) break;
            continue;
        }
        pthread_mutex_lock(&r->driving);
        drive(r, NEVER, NEVER, &r->stopped, 0);
        pthread_mutex_unlock(&r->driving);
    }
    return NULL;
}

bool runner_wake(struct runner *r) {
    if (!has_work(r)) return true;
    pthread_mutex_lock(&r->starting);
    if (!r->started && !LOAD(r->stopped)) {
        sigset_t all, before; /* signals are for the script's threads */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        if ((r->started = !pthread_create(&r->thread, NULL, serve, r)))
            pthread_setname_np(r->thread, "switchsum-sums");
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    const bool started = r->started;
    pthread_mutex_unlock(&r->starting);
    bell_ring(&r->work);
    return started;
}

bool runner_drive(struct runner *r, uint64_t end, uint64_t deadline, uint32_t notices,
                  bool *interrupted) {
    if (pthread_mutex_trylock(&r->driving)) return false;
    *interrupted = !drive(r, end, deadline, &r->queue->notices, notices);
    pthread_mutex_unlock(&r->driving);
    runner_wake(r);
    return true;
}

void runner_stop(struct runner *r) {
    STORE(r->stopped, 1);
    bell_ring(&r->work);
    pthread_mutex_lock(&r->starting);
    if (r->engine) {
        __atomic_add_fetch(&r->queue->notices, 1, __ATOMIC_SEQ_CST); /* which a caller watches */
        eventfd_write(r->poke, 1);
        if (r->started) pthread_join(r->thread, NULL);
        r->started = false;
        pthread_mutex_lock(&r->driving);
        engine_free(r->engine);
        r->engine = NULL;
        munmap(r->requests.journal, r->journal_bytes);
        pthread_mutex_unlock(&r->driving);
    }
    pthread_mutex_unlock(&r->starting);
}

void runner_free(struct runner *r) {
    runner_stop(r);
    free(r);
}

struct runner *runner_new(struct queue *queue, int journal, int udp, int poke, const int *links,
                          uint32_t link_count) {
    struct stat facts;
    if (fstat(journal, &facts)) return NULL;
    const uint64_t bytes = (uint64_t)facts.st_size;
    struct journal *j = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, journal, 0);
    if (j == MAP_FAILED) return NULL;
    madvise(j, bytes, MADV_DONTFORK);
    struct runner *r = link_count == j->roster.hosts * ROUTES ? calloc(1, sizeof *r) : NULL;
    if (r) {
        r->queue = r->requests.members->queue = queue;
        r->journal_bytes = bytes;
        r->poke = poke;
        pthread_mutex_init(&r->driving, NULL);
        pthread_mutex_init(&r->starting, NULL);
        r->requests.journal = j;
        r->requests.codec = codec_of(j->roster.precision);
        r->requests.in_rank = true;
        r->requests.local = 1;
        if ((r->engine = engine_new(&r->requests, udp, poke, links))) return r;
    }
    free(r);
    munmap(j, bytes);
    return errno = ENOMEM, NULL;
}

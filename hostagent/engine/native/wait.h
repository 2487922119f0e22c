/* Clocks, and waiting for the other process. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "queue.h"

#define MICROSECONDS 1000ull
#define MILLISECONDS (1000 * MICROSECONDS)
#define SECONDS (1000 * MILLISECONDS)
#define NEVER UINT64_MAX

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define STORE(field, value) __atomic_store_n(&(field), value, __ATOMIC_SEQ_CST)
#define EXCHANGE(field, value) __atomic_exchange_n(&(field), value, __ATOMIC_SEQ_CST)
/* For counters that one thread writes and others only show. */
#define PUBLISH(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELAXED)
#define COUNT(field, more) PUBLISH(field, __atomic_load_n(&(field), __ATOMIC_RELAXED) + (more))

static inline uint64_t greatest(uint64_t a, uint64_t b) { return a > b ? a : b; }
static inline uint64_t divide_up(uint64_t a, uint64_t b) { return a / b + (a % b != 0); }
static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

static inline uint64_t clock_now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (uint64_t)t.tv_sec * SECONDS + (uint64_t)t.tv_nsec;
}

/* Negative seconds never end. */
static inline uint64_t deadline_in(double seconds) {
    return seconds < 0 ? NEVER : clock_now() + (uint64_t)(seconds * SECONDS);
}

static inline struct timespec duration(uint64_t nanoseconds) {
    return (struct timespec){(time_t)(nanoseconds / SECONDS), (long)(nanoseconds % SECONDS)};
}

static inline void bell_ring(struct bell *b) {
    __atomic_add_fetch(&b->rings, 1, __ATOMIC_SEQ_CST);
    if (LOAD(b->sleepers)) syscall(SYS_futex, &b->rings, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

/* Wait for a ring after the one that the caller saw, as `rings`, before it last looked for news.
 * Returns false if `deadline` or a signal came first. Polling instead is slower wherever threads
 * outnumber cores. */
static inline bool bell_wait(struct bell *b, uint32_t rings, uint64_t deadline) {
    const uint64_t now = deadline == NEVER ? 0 : clock_now();
    if (now >= deadline) return false;
    struct timespec timeout = duration(deadline - now);
    __atomic_add_fetch(&b->sleepers, 1, __ATOMIC_SEQ_CST);
    bool rung = !syscall(SYS_futex, &b->rings, FUTEX_WAIT, rings,
                         deadline == NEVER ? NULL : &timeout, NULL, 0) || errno == EAGAIN;
    __atomic_sub_fetch(&b->sleepers, 1, __ATOMIC_SEQ_CST);
    return rung;
}

/* A rank's buffers: stretches of its shared memory, which are used again because new pages cost
 * more than a sum does. The client's lock guards a pool. */
#pragma once

#include "queue.h"

struct stretch {
    struct stretch *next; /* in the order of their offsets */
    uint64_t offset, bytes;
    void *start; /* in this process; NULL until it is mapped */
    bool taken;
    bool pinned; /* for a GPU; whoever set that has to undo it before the stretch is unmapped */
    uint64_t used_at;
};

/* A cgroup's limit on memory, and the path of its memory.stat. */
struct memory_limit {
    uint64_t bytes; /* 0: none */
    char statistics[1024];
};

struct pool {
    int memory; /* the descriptor */
    struct memory_limit limit;
    uint32_t taken;
    struct stretch *first;
};

/* Take a free stretch that fits, or else a new one that the caller has to map. NULL, with errno,
 * if there is no memory. */
struct stretch *pool_take(struct pool *p, uint64_t bytes);
void pool_give_back(struct pool *p, struct stretch *s);
/* Take a free stretch that has not been used since then and is not pinned, or NULL. */
struct stretch *pool_take_unused(struct pool *p, uint64_t since);
/* Forget a taken stretch that is not mapped. */
void pool_remove(struct pool *p, struct stretch *s);

/* These take long, and need no lock. `stretch_map` returns 0 or an errno. */
int stretch_map(struct stretch *s, const struct pool *p);
void stretch_unmap(struct stretch *s, int memory);

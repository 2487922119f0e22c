#include "pool.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "wait.h"

enum {
    SLACK_BYTES = 4 << 20,     /* by which a stretch may exceed twice its tensor */
    ALLOCATED_BYTES = 4 << 20, /* in one call, all of which a signal undoes */
    POPULATE_WRITE = 23,       /* for madvise, since Linux 5.14 */
};

static uint64_t whole_pages(uint64_t bytes) {
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    return (bytes + page - 1) / page * page;
}

static struct stretch *mark_taken(struct pool *p, struct stretch *s) {
    s->taken = true;
    p->taken++;
    return s;
}

/* In the first gap that is wide enough. */
static struct stretch *add_stretch(struct pool *p, uint64_t bytes) {
    struct stretch **link = &p->first, *added = calloc(1, sizeof *added);
    if (!added) return NULL;
    added->offset = whole_pages(sizeof(struct queue));
    added->bytes = bytes;
    for (; *link && (*link)->offset < added->offset + bytes; link = &(*link)->next)
        added->offset = (*link)->offset + (*link)->bytes;
    added->next = *link;
    return *link = added;
}

struct stretch *pool_take(struct pool *p, uint64_t bytes) {
    struct stretch *best = NULL, *outgrown = NULL;
    for (struct stretch *s = p->first; s; s = s->next) {
        if (s->taken || s->bytes > 2 * bytes + SLACK_BYTES) continue;
        if (s->bytes >= bytes && (!best || s->bytes < best->bytes)) best = s;
        if (s->bytes < bytes && !s->pinned && (!outgrown || s->bytes > outgrown->bytes))
            outgrown = s;
    }
    if (!best && outgrown) { /* sizes that keep growing must not pile up */
        stretch_unmap(mark_taken(p, outgrown), p->memory);
        pool_remove(p, outgrown);
    }
    best = best ? best : add_stretch(p, whole_pages(bytes));
    return best ? mark_taken(p, best) : NULL;
}

void pool_give_back(struct pool *p, struct stretch *s) {
    s->taken = false;
    s->used_at = clock_now();
    p->taken--;
}

struct stretch *pool_take_unused(struct pool *p, uint64_t since) {
    for (struct stretch *s = p->first; s; s = s->next)
        if (!s->taken && s->used_at <= since && !s->pinned) return mark_taken(p, s);
    return NULL;
}

void pool_remove(struct pool *p, struct stretch *s) {
    struct stretch **link = &p->first;
    while (*link != s) link = &(*link)->next;
    *link = s->next;
    p->taken--;
    free(s);
}

/* The sum of the numbers that follow these words, at the start of a file's lines. */
static uint64_t add_up(const char *path, const char *const *words) {
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    uint64_t total = 0;
    for (char line[128]; fgets(line, sizeof line, file);)
        for (const char *const *word = words; *word; word++)
            if (!strncmp(line, *word, strlen(*word)))
                total += strtoull(line + strlen(*word), NULL, 10);
    fclose(file);
    return total;
}

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The kernel would not refuse more than this, but kill some process. */
static uint64_t available_bytes(const struct memory_limit *limit) {
    const uint64_t unused = add_up("/proc/meminfo", WORDS("MemAvailable:")) << 10;
    uint64_t room = unused ? unused : UINT64_MAX / 2;
    if (limit->bytes) {
        /* What cannot be reclaimed, in the words of cgroup v1 or else of v2. */
        uint64_t used = add_up(limit->statistics, WORDS("total_rss ", "total_shmem "));
        used = used ? used : add_up(limit->statistics, WORDS("anon ", "shmem "));
        room = least(room, limit->bytes - least(used, limit->bytes));
    }
    return room + (add_up("/proc/meminfo", WORDS("SwapFree:")) << 10);
}

int stretch_map(struct stretch *s, const struct pool *p) {
    const int memory = p->memory;
    if (s->bytes > available_bytes(&p->limit)) return ENOMEM;
    void *start =
        mmap(NULL, s->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory, (off_t)s->offset);
    if (start == MAP_FAILED) return errno;
    s->start = start;
    madvise(start, s->bytes, MADV_DONTFORK); /* or DataLoader workers would keep it alive */
    /* Pages that were first touched later could only fail with SIGBUS. */
    for (uint64_t at = 0; at < s->bytes;) {
        const uint64_t step = least(ALLOCATED_BYTES, s->bytes - at);
        if (!fallocate(memory, 0, (off_t)(s->offset + at), (off_t)step)) {
            madvise((uint8_t *)start + at, step, POPULATE_WRITE);
            at += step;
        } else if (errno != EINTR) {
            const int error = errno;
            stretch_unmap(s, memory);
            return error;
        }
    }
    return 0;
}

void stretch_unmap(struct stretch *s, int memory) {
    munmap(s->start, s->bytes);
    s->start = NULL;
    fallocate(memory, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)s->offset,
              (off_t)s->bytes);
}

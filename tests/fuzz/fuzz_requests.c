/* Any requests in a rank's queue, which the agent takes, reads and answers.
 *
 * Input: a byte of set-up, then records of a request's first 16 bytes and its buffer's offset. */
#include <sys/mman.h>

#include "engine.c"
#include "requests.h"

enum { RECORD = 16 + 8, MEMORY_BYTES = (1 << 20) + (1 << 17) };

/* Read and write the first and the last block, as a sum would. */
static void touch(const struct tensor *t) {
    uint8_t lanes[BLOCK_BYTES];
    const uint32_t blocks[] = {0, t->count - 1};
    for (int i = 0; t->count && i < 2; i++) {
        block_encode(t, blocks[i], EXPONENT_REDO, false, lanes);
        memset(t->tallies, 0, t->codec->tally ? t->count * TALLY_ROUNDS * TALLIES * 2 : 0);
        block_decode(t, blocks[i], block_exponent(t, blocks[i]), lanes);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static int memory;
    if (!memory && ftruncate(memory = memfd_create("fuzz", 0), MEMORY_BYTES)) abort();
    if (!size) return 0;
    struct requests *r = calloc(1, sizeof *r);
    r->codec = codec_at((data[0] >> 1) % 3);
    r->hosts = 1;
    r->world = 1 + (data[0] & 1);
    for (uint32_t rank = 0; rank < r->world; rank++) /* both have the same memory */
        if (requests_add_rank(r, rank, dup(memory))) abort();

    struct queue *queue = r->members[0].queue;
    queue->posted = least((size - 1) / RECORD, QUEUE_SLOTS);
    for (uint64_t i = 0; i < queue->posted; i++) {
        memcpy(&queue->slots[i].request, data + 1 + i * RECORD, 16);
        memcpy(&queue->slots[i].buffer, data + 1 + i * RECORD + 16, 8);
        queue->slots[i].first = queue->slots[i].request.root = data[0] >> 6;
        queue->slots[i].end = queue->slots[i].request.count >> (data[0] >> 5 & 1);
    }
    while (r->number < queue->posted && requests_take(r) == EVENT_TAKEN) {
        struct collective *c = r->current;
        const uint32_t followers = c->tensor.count ? requests_find_followers(r) : 0;
        if (!collective_take_parts(c, 1 + followers) ||
            !collective_clear_gathered(c, r->hosts, r->world * c->payload_bytes))
            abort();
        touch(&c->tensor);
        if (c->tensor.count) requests_report(r);
        requests_finish(r);
        if (queue->answered != r->number || r->number > queue->posted) abort();
    }
    requests_free(r);
    free(r);
    return 0;
}

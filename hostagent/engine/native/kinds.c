#include "kinds.h"

#include <string.h>

#include "reduce.h"
#include "wait.h"

static enum refusal admit_barrier(struct requests *r, const struct request *request,
                                  uint32_t member, uint64_t number, struct part *part) {
    (void)r, (void)member, (void)number, (void)part;
    return request->count ? REFUSAL_MALFORMED : REFUSAL_NONE;
}

static enum refusal admit_exact(struct requests *r, const struct request *request, uint32_t member,
                                uint64_t number, struct part *part) {
    (void)r, (void)member, (void)number, (void)part;
    const uint32_t size = reduced_size(request->type, request->operation);
    if (!size) return REFUSAL_UNKNOWN_OPERATION;
    return request->count > PAYLOAD_BYTES / size ? REFUSAL_LARGE_PAYLOAD : REFUSAL_NONE;
}

static void answer_exact(struct requests *r) {
    const struct collective *c = r->current;
    _Alignas(64) uint8_t result[PAYLOAD_BYTES];
    reduce_rows(collective_gathered(c, r->hosts), r->world, c->request.count, c->request.type,
                c->request.operation, result);
    for (uint32_t i = 0; i < r->local; i++)
        memcpy(member_slot(r, i, c->number)->payload, result, c->payload_bytes);
}

static enum refusal admit_buffer(struct requests *r, const struct request *request,
                                 uint32_t member, uint64_t number, struct part *part) {
    const struct codec *codec = request_codec(request, r->codec);
    const uint64_t offset = LOAD(member_slot(r, member, number)->buffer);
    const uint64_t values = request_values(request), blocks = buffer_blocks(codec, values);
    if (blocks > MOST_BLOCKS) return REFUSAL_LARGE_TENSOR;
    if (!blocks || offset % sizeof(struct buffer_header)) return REFUSAL_MALFORMED;
    void *start;
    const enum refusal refusal =
        member_locate(&r->members[member], offset, buffer_bytes(codec, values), &start);
    if (refusal) return refusal;
    part->buffers[member] = buffer_at(start, codec, values);
    part->end = part->first + (uint32_t)blocks;
    return REFUSAL_NONE;
}

static enum refusal admit_sum(struct requests *r, const struct request *request, uint32_t member,
                              uint64_t number, struct part *part) {
    if (request->type != TYPE_FLOAT32 || request->operation > OP_AVG)
        return REFUSAL_UNKNOWN_OPERATION;
    return admit_buffer(r, request, member, number, part);
}

static enum refusal admit_scatter(struct requests *r, const struct request *request,
                                  uint32_t member, uint64_t number, struct part *part) {
    const struct slot *slot = member_slot(r, member, number);
    const uint64_t first = LOAD(slot->first), end = LOAD(slot->end);
    if (first > end || end > request->count) return REFUSAL_MALFORMED;
    const uint32_t from = part->first + (uint32_t)(first / r->codec->block_values);
    const uint32_t to = part->first + (uint32_t)buffer_blocks(r->codec, end);
    part->wanted[member] = (struct span){from, first < end ? to : from};
    return admit_sum(r, request, member, number, part);
}

static enum refusal admit_broadcast(struct requests *r, const struct request *request,
                                    uint32_t member, uint64_t number, struct part *part) {
    if (request->root >= r->world) return REFUSAL_MALFORMED;
    return admit_buffer(r, request, member, number, part);
}

const struct kind_entry KIND_TABLE[KINDS] = {
    [KIND_BARRIER] = {admit_barrier, STEP_GATHER, NULL},
    [KIND_EXACT] = {admit_exact, STEP_GATHER, answer_exact},
    [KIND_SUM] = {admit_sum, STEP_AWAIT_HEAD, NULL},
    [KIND_SCATTER] = {admit_scatter, STEP_AWAIT_HEAD, NULL},
    [KIND_BROADCAST] = {admit_broadcast, STEP_AWAIT_HEAD, NULL},
};

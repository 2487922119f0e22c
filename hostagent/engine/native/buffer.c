#include "buffer.h"

#include <string.h>

#include "reduce.h"
#include "stream.h"
#include "wait.h"

enum { PUBLISHED_BYTES = 256 << 10 };

uint64_t request_unit(const struct request *r) {
    return r->kind == KIND_EXACT ? reduced_size(r->type, r->operation)
                                 : r->kind == KIND_BROADCAST ? 1 : sizeof(float);
}

bool request_in_slot(const struct request *r) {
    return r->kind <= KIND_EXACT || (r->kind == KIND_BROADCAST && r->count <= SMALL_BYTES);
}

uint64_t buffer_bytes(const struct request *r) {
    return sizeof(struct buffer_header) + r->count * request_unit(r);
}

uint8_t *buffer_values(struct buffer_header *b) { return (uint8_t *)(b + 1); }

void buffer_publish(struct buffer_header *b, uint64_t bytes) { STORE(b->filled, bytes); }

static void copy(void *to, const void *from, size_t bytes, uint64_t size) {
    if (size <= CACHED_BYTES) return (void)memcpy(to, from, bytes);
    stream_copy(to, from, bytes);
    stream_end();
}

void buffer_fill(struct buffer_header *b, const void *tensor, uint64_t size, uint64_t start,
                 uint64_t end) {
    for (uint64_t length; start < end; start += length) {
        length = least(PUBLISHED_BYTES, end - start);
        copy(buffer_values(b) + start, (const uint8_t *)tensor + start, length, size);
        buffer_publish(b, start + length);
    }
}

void buffer_read(struct buffer_header *b, void *to, uint64_t size, uint64_t start, uint64_t end) {
    copy(to, buffer_values(b) + start, end - start, size);
}

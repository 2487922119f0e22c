#include "buffer.h"

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "reduce.h"
#include "wait.h"

enum {
    LINE_BYTES = 64,
    PUBLISHED_BYTES = 256 << 10,
    CACHED_BYTES = 5 << 20, /* a larger tensor has left the cache by the time that it is read */
};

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

/* Of a large tensor, without reading the target's memory into the cache first. */
static void copy(uint8_t *to, const uint8_t *from, size_t bytes, uint64_t size) {
#ifdef __SSE2__
    if (size > CACHED_BYTES) {
        const size_t head = least(-(uintptr_t)to % LINE_BYTES, bytes);
        memcpy(to, from, head);
        to += head, from += head, bytes -= head;
        for (; bytes >= LINE_BYTES; to += LINE_BYTES, from += LINE_BYTES, bytes -= LINE_BYTES)
            for (int i = 0; i < LINE_BYTES / 16; i++)
                _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
        _mm_sfence();
    }
#endif
    (void)size;
    memcpy(to, from, bytes);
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

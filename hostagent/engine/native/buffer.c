#include "buffer.h"

#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "vector.h"
#include "wait.h"

enum {
    INFINITY_BITS = 0x7f800000,
    LINE_BYTES = 64,
    PUBLISHED_BLOCKS = 64,
    /* Leaving blocks out costs two round trips and a byte a block, which fewer would not repay. */
    LEAST_ZERO_BLOCKS = 8,
    LEAST_ZERO_PART = 256,
};

const struct codec *request_codec(const struct request *r, const struct codec *group) {
    return r->kind == KIND_BROADCAST ? codec_verbatim() : group;
}

uint64_t request_values(const struct request *r) {
    return r->kind == KIND_BROADCAST ? r->count / 4 + (r->count % 4 != 0) : r->count;
}

uint64_t buffer_blocks(const struct codec *codec, uint64_t count) {
    return count / codec->block_values + (count % codec->block_values != 0);
}

uint64_t buffer_bytes(const struct codec *codec, uint64_t count) {
    return sizeof(struct buffer_header) +
           buffer_blocks(codec, count) * (codec->block_values * sizeof(float) + sizeof(uint32_t));
}

struct buffer buffer_at(void *start, const struct codec *codec, uint64_t count) {
    struct buffer_header *header = start;
    float *values = (float *)(header + 1);
    const uint64_t blocks = buffer_blocks(codec, count);
    return (struct buffer){header, values, (uint32_t *)(values + blocks * codec->block_values),
                           (uint32_t)blocks, codec->block_values, codec->safe_part};
}

/* A tensor this large has left the cache by the time that its copy is read. */
static inline bool outgrows_cache(const struct buffer *b) { return b->blocks > 2 * HEAD_BLOCKS; }

/* Copy without reading the target's memory into the cache first. `end_streaming` must follow. */
static inline void stream(uint8_t *to, const uint8_t *from, size_t bytes) {
#ifdef __SSE2__
    const size_t head = least(-(uintptr_t)to % LINE_BYTES, bytes);
    if (head) memcpy(to, from, head);
    to += head, from += head, bytes -= head;
    for (; bytes >= LINE_BYTES; to += LINE_BYTES, from += LINE_BYTES, bytes -= LINE_BYTES)
        for (int i = 0; i < LINE_BYTES / 16; i++)
            _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
#endif
    if (bytes) memcpy(to, from, bytes);
}

static inline void end_streaming(void) {
#ifdef __SSE2__
    _mm_sfence();
#endif
}

/* With the top bit set if none is zero. */
VECTORIZED static uint32_t largest_magnitude(const word *values, uint32_t count) {
    uint32_t largest = 0, smallest = UINT32_MAX;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t magnitude = values[i] & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
        smallest = magnitude < smallest ? magnitude : smallest;
    }
    return smallest ? largest | ~(uint32_t)LARGEST_BITS : largest;
}

void buffer_fill(const struct buffer *b, uint64_t first, const float *from, uint64_t count,
                 float ceiling) {
    const union { float value; uint32_t bits; } limit = {ceiling};
    const uint64_t size = b->block_values;
    const bool streaming = outgrows_cache(b);
    for (uint64_t at = 0, block = first; at < count; at += size) {
        float *to = b->values + block * size;
        const uint32_t length = (uint32_t)least(size, count - at);
        /* Finding this here, while the block passes through the cache, saves the agent a pass. */
        const uint32_t largest = largest_magnitude((const word *)(from + at), length);
        /* A block that is left out is its own result, which must not be -0 on some ranks. */
        const uint32_t copied = largest ? length : 0;
        if (to != from + at && streaming)
            stream((uint8_t *)to, (const uint8_t *)(from + at), copied * sizeof *to);
        else if (to != from + at)
            memcpy(to, from + at, copied * sizeof *to);
        if (copied < size) memset(to + copied, 0, (size - copied) * sizeof *to);
        b->largest[block] = (largest & LARGEST_BITS) < limit.bits ? largest : INFINITY_BITS;
        if (++block % PUBLISHED_BLOCKS == 0 || count - at <= size) {
            end_streaming();
            STORE(b->header->filled, block);
        }
        /* On a busy host, what is copied can then leave while the rest is. */
        if (block * size % (PROGRESS_BLOCKS * BLOCK_WORDS) == 0) sched_yield();
    }
}

static void copy(const struct buffer *b, void *to, const void *from, size_t bytes) {
    if (outgrows_cache(b)) {
        stream(to, from, bytes);
        end_streaming();
    } else {
        memcpy(to, from, bytes);
    }
}

void buffer_fill_verbatim(const struct buffer *b, uint64_t first, const void *from, uint64_t bytes) {
    uint8_t *to = (uint8_t *)b->values + first * BLOCK_BYTES;
    for (uint64_t at = 0, length; at < bytes; at += length) {
        length = least(PUBLISHED_BLOCKS * BLOCK_BYTES, bytes - at);
        copy(b, to + at, (const uint8_t *)from + at, length);
        memset(to + at + length, 0, -length % BLOCK_BYTES);
        STORE(b->header->filled, first + (at + length + BLOCK_BYTES - 1) / BLOCK_BYTES);
    }
}

void buffer_read(const struct buffer *b, uint64_t start, uint64_t end, void *to) {
    copy(b, to, (const uint8_t *)b->values + start, end - start);
}

uint32_t buffer_enough_zeros(const struct buffer *b) {
    const uint32_t part = b->blocks / LEAST_ZERO_PART;
    return part > LEAST_ZERO_BLOCKS ? part : LEAST_ZERO_BLOCKS;
}

void buffer_look_for_zeros(const struct buffer *b, const void *values, uint64_t count,
                           uint32_t size) {
    const uint32_t words = b->block_values * size / 4, mask = size == 4 ? 0x7fffffff : 0x7fff7fff;
    uint32_t lacking = buffer_enough_zeros(b);
    uint64_t left = count / b->block_values;
    for (const word *block = values; lacking && left--; block += words) {
        uint32_t bits = 0;
        if (block[0] & mask) continue;
        for (uint32_t i = 0; i < words; i++) bits |= block[i];
        lacking -= !(bits & mask);
    }
    b->header->sparse = !lacking;
}

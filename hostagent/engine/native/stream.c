#include "stream.h"

#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "wait.h"

enum { LINE_BYTES = 64 };

#ifdef __x86_64__
__attribute__((target("avx512f"))) static void stream_512(uint8_t *to, const uint8_t *from,
                                                          size_t lines) {
    for (size_t i = 0; i < lines; i++)
        _mm512_stream_si512((__m512i *)to + i, _mm512_loadu_si512(from + i * LINE_BYTES));
}

static void stream_128(uint8_t *to, const uint8_t *from, size_t lines) {
    for (size_t i = 0; i < lines * (LINE_BYTES / 16); i++)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
}

void stream_copy(void *to, const void *from, size_t bytes) {
    const size_t head = least(-(uintptr_t)to % LINE_BYTES, bytes),
                 lines = (bytes - head) / LINE_BYTES;
    const size_t tail = head + lines * LINE_BYTES;
    if (head) memcpy(to, from, head);
    (__builtin_cpu_supports("avx512f") ? stream_512 : stream_128)(
        (uint8_t *)to + head, (const uint8_t *)from + head, lines);
    if (tail < bytes) memcpy((uint8_t *)to + tail, (const uint8_t *)from + tail, bytes - tail);
}

void stream_end(void) { _mm_sfence(); }
#else
void stream_copy(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); }
void stream_end(void) {}
#endif

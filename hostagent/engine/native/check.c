#include "check.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "wait.h"

void checker_init(struct checker *c, uint64_t key, uint32_t host, uint32_t hosts) {
    for (uint32_t i = 0; i < BLOCK_WORDS; i++) c->weights[i % 2][i / 2] = stir(key, i) >> 32 | 1;
    c->own = stir(key, BLOCK_WORDS + host);
    c->all = 0;
    for (uint32_t each = 0; each < hosts; each++) c->all += stir(key, BLOCK_WORDS + each);
}

static uint64_t weigh(const struct checker *c, const uint32_t *block, uint32_t first,
                      uint32_t end) {
    uint64_t sum = 0;
    for (uint32_t i = first; i < end; i++)
        sum += (uint32_t)c->weights[i % 2][i / 2] * (uint64_t)block[i];
    return sum;
}

static inline uint64_t block_weight(uint64_t salt, uint32_t start) { return stir(salt, start) | 1; }

/* These weigh the whole blocks from word `first` to word `end`. Compilers would multiply all 64
 * bits, at a third of the speed. */
#ifdef __x86_64__
/* In four places by turns: memory delivers more that way. */
#define FOR_EACH_BLOCK(start, first, end)                                                     \
    for (uint32_t each = (uint32_t)divide_up(end - first, 4 * BLOCK_WORDS) * BLOCK_WORDS,     \
                  step = 0; step < each; step += BLOCK_WORDS)                                 \
        for (uint32_t start = first + step; start < end; start += each)

__attribute__((target("avx512f,avx512dq"))) static uint64_t weigh_512(
    const struct checker *c, uint64_t salt, const uint32_t *words, uint32_t first, uint32_t end) {
    __m512i total = _mm512_setzero_si512();
    FOR_EACH_BLOCK(start, first, end) {
        __m512i even = _mm512_setzero_si512(), odd = even;
        _Pragma("GCC unroll 16") for (int i = 0; i < BLOCK_WORDS / 16; i++) {
            const __m512i some = _mm512_loadu_si512(words + start + 16 * i);
            const __m512i low = _mm512_loadu_si512(c->weights[0] + 8 * i);
            const __m512i high = _mm512_loadu_si512(c->weights[1] + 8 * i);
            even = _mm512_add_epi64(even, _mm512_mul_epu32(some, low));
            odd = _mm512_add_epi64(odd, _mm512_mul_epu32(_mm512_shuffle_epi32(some, 0xf5), high));
        }
        const __m512i weight = _mm512_set1_epi64((long long)block_weight(salt, start));
        total = _mm512_add_epi64(total, _mm512_mullo_epi64(_mm512_add_epi64(even, odd), weight));
    }
    uint64_t sums[8], sum = 0;
    _mm512_storeu_si512(sums, total);
    for (int i = 0; i < 8; i++) sum += sums[i];
    return sum;
}

__attribute__((target("avx2"))) static uint64_t weigh_256(
    const struct checker *c, uint64_t salt, const uint32_t *words, uint32_t first, uint32_t end) {
    uint64_t total = 0, sums[4];
    FOR_EACH_BLOCK(start, first, end) {
        __m256i even = _mm256_setzero_si256(), odd = even;
        _Pragma("GCC unroll 8") for (int i = 0; i < BLOCK_WORDS / 8; i++) {
            const __m256i some = _mm256_loadu_si256((const __m256i *)(words + start) + i);
            const __m256i low = _mm256_loadu_si256((const __m256i *)c->weights[0] + i);
            const __m256i high = _mm256_loadu_si256((const __m256i *)c->weights[1] + i);
            even = _mm256_add_epi64(even, _mm256_mul_epu32(some, low));
            odd = _mm256_add_epi64(odd, _mm256_mul_epu32(_mm256_shuffle_epi32(some, 0xf5), high));
        }
        _mm256_storeu_si256((__m256i *)sums, _mm256_add_epi64(even, odd));
        total += (sums[0] + sums[1] + sums[2] + sums[3]) * block_weight(salt, start);
    }
    return total;
}
#endif

static uint64_t weigh_any(const struct checker *c, uint64_t salt, const uint32_t *words,
                          uint32_t first, uint32_t end) {
    uint64_t total = 0;
    for (uint32_t start = first - first % BLOCK_WORDS; start < end; start += BLOCK_WORDS)
        total += weigh(c, words + start, (uint32_t)greatest(start, first) - start,
                       (uint32_t)least(BLOCK_WORDS, end - start)) * block_weight(salt, start);
    return total;
}

uint64_t check_words(const struct checker *c, uint64_t salt, const uint32_t *words, uint32_t first,
                     uint32_t end) {
#ifdef __x86_64__
    const uint32_t start = (uint32_t)divide_up(first, BLOCK_WORDS) * BLOCK_WORDS;
    const uint32_t stop = end - end % BLOCK_WORDS;
    if (start < stop && __builtin_cpu_supports("avx2"))
        return weigh_any(c, salt, words, first, start) + weigh_any(c, salt, words, stop, end) +
               (__builtin_cpu_supports("avx512dq") ? weigh_512 : weigh_256)(c, salt, words, start,
                                                                            stop);
#endif
    return weigh_any(c, salt, words, first, end);
}

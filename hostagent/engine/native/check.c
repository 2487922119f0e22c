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

static uint64_t weigh(const struct checker *c, const uint32_t *block, uint32_t first, uint32_t end) {
    uint64_t sum = 0;
    for (uint32_t i = first; i < end; i++) sum += (uint32_t)c->weights[i % 2][i / 2] * (uint64_t)block[i];
    return sum;
}

#ifdef __x86_64__
/* Compilers multiply all 64 bits here, at a third of the speed. */
__attribute__((target("avx2"))) static uint64_t weigh_avx2(const struct checker *c,
                                                           const uint32_t *block) {
    __m256i even = _mm256_setzero_si256(), odd = even;
    _Pragma("GCC unroll 8") for (int i = 0; i < BLOCK_WORDS / 8; i++) {
        const __m256i words = _mm256_loadu_si256((const __m256i *)block + i);
        const __m256i low = _mm256_loadu_si256((const __m256i *)c->weights[0] + i);
        const __m256i high = _mm256_loadu_si256((const __m256i *)c->weights[1] + i);
        even = _mm256_add_epi64(even, _mm256_mul_epu32(words, low));
        odd = _mm256_add_epi64(odd, _mm256_mul_epu32(_mm256_shuffle_epi32(words, 0xf5), high));
    }
    const __m256i sums = _mm256_add_epi64(even, odd);
    return (uint64_t)sums[0] + (uint64_t)sums[1] + (uint64_t)sums[2] + (uint64_t)sums[3];
}
#endif

static inline uint64_t weigh_whole(const struct checker *c, const uint32_t *block) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) return weigh_avx2(c, block);
#endif
    return weigh(c, block, 0, BLOCK_WORDS);
}

uint64_t check_words(const struct checker *c, uint64_t salt, const uint32_t *words, uint32_t first,
                     uint32_t end) {
    uint64_t check = 0;
    for (uint32_t start = first - first % BLOCK_WORDS; start < end; start += BLOCK_WORDS) {
        const uint32_t from = (uint32_t)greatest(start, first) - start;
        const uint32_t to = (uint32_t)least(BLOCK_WORDS, end - start);
        const uint64_t sum = to - from == BLOCK_WORDS ? weigh_whole(c, words + start)
                                                      : weigh(c, words + start, from, to);
        check += sum * (stir(salt, start) | 1);
    }
    return check;
}

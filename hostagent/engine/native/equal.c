#include "equal.h"

#include "check.h"

static struct checker weights; /* the same in every group, so that a sum's bits are */

__attribute__((constructor)) static void draw_weights(void) { checker_init(&weights, 1, 0, 0); }

/* 64 ranks' add up without a carry. */
static inline uint32_t half_of(uint64_t print, int i) { return (uint32_t)(print >> 32 * i) >> 6; }

uint64_t equal_put(const struct tensor *t, uint64_t block, uint32_t *words) {
    uint64_t print = 0;
    for (uint32_t member = t->roster->local; member--;) {
        const uint8_t *values = t->operands[member].input + block * block_bytes(t);
        print = check_words(&weights, 0, (const uint32_t *)values, 0, block_length(t, block));
        print = stir(stir(print, 0), 1);
        for (int i = 0; i < EQUAL_WORDS; i++) words[i] += half_of(print, i);
    }
    return print;
}

bool equal_take(const struct tensor *t, uint64_t block, uint64_t print, const uint32_t *words) {
    for (int i = 0; i < EQUAL_WORDS; i++)
        if (words[i] != t->roster->world * half_of(print, i)) return false;
    float result[MAX_BLOCK_VALUES];
    const float *values = block_input(t, 0, block, result);
    const float copies = (float)(t->roster->world / tensor_divisor(t));
    for (uint32_t i = 0; i < t->codec->block_values; i++) result[i] = values[i] * copies + 0.0f;
    tensor_store(t, block * block_bytes(t), block_bytes(t), result);
    return true;
}

/* Prints a digest of each kind of arithmetic that hosts must agree on. The inputs are made from
 * integers alone, so they are the same on every processor. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "check.h"
#include "cipher.h"
#include "reduce.h"

enum { RANKS = 9, COUNT = 301 };

static uint64_t digest;

static uint32_t draw(void) {
    static uint64_t counter;
    return (uint32_t)stir(++counter, 7);
}

static void note(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) digest = stir(digest, ((const uint8_t *)data)[i]);
}

static void report(const char *kind, uint32_t number) {
    printf("%s-%u %016" PRIx64 "\n", kind, number, digest);
    digest = 0;
}

/* A float's bits, with an exponent field up to `top`. Short mantissas make ties in rounding. */
static uint32_t draw_float(uint32_t top, uint32_t spread, bool sparse, bool is_short) {
    const uint32_t below = draw() % spread, bits = draw() & (is_short ? 0x807f0000 : 0x807fffff);
    return sparse && draw() % 3 ? bits & 0x80000000 : bits | (top > below ? top - below : 0) << 23;
}

static void sum_block(const struct codec *codec, uint32_t block) {
    static float values[RANKS][MAX_BLOCK_VALUES], result[MAX_BLOCK_VALUES];
    uint16_t tallies[TALLY_ROUNDS][TALLIES] = {0};
    uint8_t lanes[BLOCK_BYTES];
    const uint32_t world = 2 + draw() % (RANKS - 1), spread = 1 + draw() % 40;
    const bool sparse = draw() % 2, is_short = draw() % 2;
    struct scale s = {.world = world, .divisor = draw() % 2 ? world : 1, .block = block};
    uint32_t largest = 0;
    for (uint32_t rank = 0; rank < world; rank++) {
        bool dense = true;
        for (uint32_t i = 0; i < codec->block_values; i++) {
            uint32_t bits = draw_float(block % 240, spread, sparse, is_short);
            memcpy(&values[rank][i], &bits, sizeof bits);
            bits &= 0x7fffffff;
            largest = bits > largest ? bits : largest, dense &= bits != 0;
        }
        s.dense |= dense && codec->tally;
    }
    s.exponent = codec->exponent(largest, world), s.tallies = tallies[0];
    for (uint32_t round = 0; codec->tally && round < (s.dense ? 1 : TALLY_ROUNDS); round++) {
        uint16_t sums[TALLIES] = {0};
        for (uint32_t rank = 0; rank < world; rank++) codec->tally(&s, round, values[rank], sums);
        memcpy(tallies[round], sums, sizeof sums);
    }
    for (uint32_t rank = 0; rank < world; rank++)
        codec->encode(&s, rank, values[rank], rank > 0, lanes);
    codec->decode(&s, lanes, result);
    note(&s.exponent, sizeof s.exponent), note(tallies, sizeof tallies);
    note(lanes, sizeof lanes), note(result, codec->block_values * sizeof *result);
}

static void reduce(uint32_t type, uint32_t operation) {
    /* Zeros, a denormal, infinities and NaNs; as the halves of a float64 they make the like. */
    static const uint32_t odd[] = {0, 0x80000000, 1, 0x7f800000, 0xff800000, 0x7ff00000, 0xffc00001};
    static uint64_t rows[RANKS * COUNT], result[COUNT];
    for (size_t at = 0; at < sizeof rows; at += 4) {
        uint32_t bits = draw() % 16 ? draw_float(140, 30, false, false) : odd[draw() % 7];
        if (type == TYPE_BOOL) bits &= 0x01010101;
        memcpy((uint8_t *)rows + at, &bits, sizeof bits);
    }
    for (uint32_t ranks = 2; ranks <= RANKS; ranks++) {
        reduce_rows(rows, ranks, COUNT, type, operation, result);
        note(result, COUNT * reduced_size(type, operation));
    }
}

static void check(uint32_t round) {
    static struct checker checker;
    uint32_t words[BLOCK_WORDS] = {0};
    const uint32_t first = draw() % BLOCK_WORDS, end = first + 1 + draw() % (BLOCK_WORDS - first);
    for (uint32_t i = first; i < end; i++) words[i] = draw();
    checker_init(&checker, draw(), round % RANKS, RANKS);
    note(&(uint64_t){check_words(&checker, draw(), words, first, end)}, 8);
    note(&checker.own, 8), note(&checker.all, 8);
}

static void hide(uint32_t round) {
    const struct cipher cipher = {.epoch = round, .host = round % 3, .last = round % 3 == 2};
    const uint32_t count = round % 5 ? BLOCK_WORDS : 1 + draw() % BLOCK_WORDS;
    const struct secret s = {.message = draw(), .item = round % 7, .words = count, .wide = round % 2};
    uint32_t words[BLOCK_WORDS], hidden[BLOCK_WORDS], shown[BLOCK_WORDS];
    for (uint32_t i = 0; i < BLOCK_WORDS; i++) words[i] = draw() % 4 ? draw() : UINT32_MAX;
    cipher_hide(&cipher, s, words, hidden);
    cipher_reveal(&cipher, s, hidden, shown);
    note(hidden, sizeof hidden), note(shown, sizeof shown);
}

int main(void) {
    for (uint32_t index = 0; codec_at(index); index++) {
        for (uint32_t block = 0; block < 720; block++) sum_block(codec_at(index), block);
        report("codec", codec_at(index)->precision);
    }
    for (uint32_t type = 0; type < TYPES; type++) {
        for (uint32_t operation = 0; operation < OPERATIONS; operation++)
            if (reduced_size(type, operation)) reduce(type, operation);
        report("reduce", type);
    }
    for (uint32_t round = 0; round < 500; round++) check(round);
    report("check", 0);
    for (uint32_t round = 0; round < 500; round++) hide(round);
    report("cipher", 0);
}

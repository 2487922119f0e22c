/* One host's side of a sum in lanes: its ranks' buffers, and which blocks hold their result. */
#pragma once

#include "buffer.h"

enum { MOST_PARTS = 32, EVERY_RANK = MOST_RANKS };

struct span {
    uint32_t first, end;
};

/* The memory of one request. */
struct part {
    uint32_t first, end; /* its blocks, in the whole tensor */
    struct buffer buffers[MOST_LOCAL_RANKS];
    struct span wanted[MOST_LOCAL_RANKS]; /* of a scatter: each rank's blocks, in the whole tensor */
};

/* The blocks of one part, or of several in a row. */
struct tensor {
    const struct codec *codec;
    const uint32_t *ranks; /* those on this host */
    uint32_t local, world; /* how many are on this host, and in the group */
    uint32_t divisor;      /* 1 for a sum, `world` for an average */
    uint32_t source;       /* the rank that gives the values, or EVERY_RANK */
    uint32_t count;        /* blocks */
    uint16_t *tallies;     /* for each block and round, if the codec has any */
    uint8_t *done;         /* for each block: 1 if it holds the result, 0 if still the input */
    uint32_t parts;
    struct part part[MOST_PARTS];
};

/* How many leading blocks every local rank has written. */
uint32_t tensor_filled(const struct tensor *t);
/* Whether enough blocks may be zero to look for those that are on every rank. */
bool tensor_sparse(const struct tensor *t);

/* One block. One whose exponent is EXPONENT_REDO adds nothing to the lanes, and stays as it is. */
void block_prefetch(const struct tensor *t, uint32_t block);
uint16_t block_exponent(const struct tensor *t, uint32_t block);
void block_encode(const struct tensor *t, uint32_t block, uint16_t exponent, bool add,
                  uint8_t *lanes);
void block_decode(const struct tensor *t, uint32_t block, uint16_t exponent, const uint8_t *lanes);

/* The same over lists of blocks. */
void tensor_exponents(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                      uint16_t *exponents);
void tensor_encode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                   const uint16_t *exponents, bool add, uint8_t *lanes);
void tensor_decode(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                   const uint16_t *exponents, const uint8_t *lanes);

/* The bytes of a round's tallies, for blocks with these agreed exponents. */
uint64_t tensor_tally_bytes(const struct tensor *t, uint32_t round, uint32_t count,
                            const uint16_t *exponents);
/* Add this host's to `tallies`. */
void tensor_tally(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                  const uint16_t *exponents, uint32_t round, uint16_t *tallies);
/* Keep the sums of all hosts'. */
void tensor_keep_tallies(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                         const uint16_t *exponents, uint32_t round, const uint16_t *tallies);

/* Read the blocks of the local rank with that index, as they stand; or give all ranks results. */
void tensor_load(const struct tensor *t, const uint32_t *blocks, uint32_t count, uint32_t index,
                 float *values);
void tensor_store(const struct tensor *t, const uint32_t *blocks, uint32_t count,
                  const float *values);

/* Second sums, for the elements that one scale for a whole block serves too coarsely.
 *
 * An element has to be within 2^-14 of the sum of the ranks' magnitudes there. Each rank rounds by
 * half a step at most, so with n ranks that holds if any of these does:
 *   - no rank has a *coarse* value in the block: one that is not zero, and below 2^13 steps;
 *   - some rank *vouches* for the block: all its values there are above n 2^13 steps;
 *   - the element's sum is above that.
 * The other elements are *doubted*. For them the ranks add up what rounding has dropped, in steps
 * that are finer by about 23 bits, level after level, until the sum is large enough in those steps
 * or no rank's value is coarse in them. A sum of 0 is mostly a sum of zeros, so one word first asks
 * for all those of a block whether any rank has a value there.
 *
 * A block that lanes cannot carry starts from nothing: a count of its infinities and NaNs, and then
 * levels until nothing is dropped. None of this depends on the path, or on where the ranks are. */
#pragma once

#include "chunk.h"

extern const struct stage_entry DOUBT_COUNT_STAGE, DOUBT_LIST_STAGE, SECOND_SUM_STAGE;

bool refine_has_coarse_value(const struct survey *own, const struct scale *s);
bool refine_vouches(const struct survey *own, const struct scale *s);

/* The chunk's lanes have come, and nothing is doubted yet. */
void refine_begin(struct chunk *c);
/* Doubt every element of a block. */
void refine_whole_block(struct chunk *c, uint32_t block);
/* List the doubted elements of these 32-bit lanes, and mark them in `doubted`. False if none. */
bool refine_find(struct chunk *c, uint32_t block, const uint32_t *lanes, uint8_t *doubted);
/* The list is whole. Returns the chunk's next stage. */
enum stage refine_read_list(struct chunk *c);
void refine_free(struct doubts *d);

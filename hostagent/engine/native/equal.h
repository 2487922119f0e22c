/* Narrow lanes would round a block that is the same on every rank, such as a frozen layer's when a
 * script averages its weights. So the ranks add up a print of each block, and where the total shows
 * that all gave the same, they take the result from their own values. */
#pragma once

#include "tensor.h"

enum { EQUAL_WORDS = 2 }; /* for each block */

/* Add the local ranks' prints of the block to the words, and return the first rank's. */
uint64_t equal_put(const struct tensor *t, uint64_t block, uint32_t *words);
/* If the words' totals show that every rank had that print, store the result and return true. */
bool equal_take(const struct tensor *t, uint64_t block, uint64_t print, const uint32_t *words);

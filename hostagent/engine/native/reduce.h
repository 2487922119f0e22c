/* Reduces the ranks' exact values in rank order, for small tensors. Floats are combined in float64
 * and rounded once. */
#pragma once

#include "queue.h"

/* The bytes of a value, or 0 unless both are known and the operation applies to the type. */
uint32_t reduced_size(uint32_t type, uint32_t operation);

/* `rows` holds `count` values from each of `ranks` ranks. */
void reduce_rows(const void *rows, uint32_t ranks, uint64_t count, uint32_t type,
                 uint32_t operation, void *result);

/* Where a request's values lie: in its slot, in a buffer, or for a rank's own engine in the tensor.
 * queue.h has the layout. */
#pragma once

#include "queue.h"

/* The bytes of what a request counts; 0 if its type or operation is unknown. */
uint64_t request_unit(const struct request *r);
bool request_in_slot(const struct request *r);

uint64_t buffer_bytes(const struct request *r);
uint8_t *buffer_values(struct buffer_header *b);
/* Let the engine have that many leading bytes. */
void buffer_publish(struct buffer_header *b, uint64_t bytes);
/* Copy bytes `start` to `end` of a tensor of `size` bytes in, and publish them on the way. */
void buffer_fill(struct buffer_header *b, const void *tensor, uint64_t size, uint64_t start,
                 uint64_t end);
/* Copy those bytes of the result out. */
void buffer_read(struct buffer_header *b, void *to, uint64_t size, uint64_t start, uint64_t end);

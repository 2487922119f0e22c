/* Copies for a tensor that is too large for the caches. They write without reading the target's
 * memory first, which takes half the time. */
#pragma once

#include <stddef.h>

/* A larger tensor has left the cache by the time that it is read. */
enum { CACHED_BYTES = 5 << 20 };

void stream_copy(void *to, const void *from, size_t bytes);
/* Before another thread may read what was copied. */
void stream_end(void);

/* What a rank does last, once its exit status is known. Python never learns that status. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* At exit, send the message on a copy of the socket, and wait for the other end to hang up, for
 * so many seconds unless they are negative. With `always`, a failing exit does that too, and the
 * message goes only after the waits that were registered later. Returns false if that cannot be
 * arranged. */
bool linger_at_exit(int socket, const char *message, uint32_t bytes, double seconds, bool always);
/* Do all that now, for a process that will skip the C library's exit handlers. */
void linger_now(int status);

/* The switch path: takes a collective from its opening to its end. */
#pragma once

#include "requests.h"

/* Work on the current collective's attempt for a short while at most. After EVENT_WAITING it goes
 * on where it was; any other event is final, and comes again. */
enum event attempt_run(struct requests *r, struct engine *e);

/* Take, run and answer one collective after another, until one needs Python or the thread is
 * interrupted. Without `whole`, the plan has room for only a share of a tensor's blocks, so sums
 * come back as EVENT_TAKEN. */
enum event attempt_all(struct requests *r, struct engine *e, bool whole);

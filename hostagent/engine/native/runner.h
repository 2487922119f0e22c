/* Runs the engine inside a host's only rank. A caller that waits for its collective runs it on its
 * own thread, which wakes nobody. For everything else a thread starts when it is needed. */
#pragma once

#include "queue.h"

struct runner;

/* `journal` is the descriptor of one; the other arguments are as for `engine_new`, and must stay
 * open until the runner has stopped. NULL with errno. */
struct runner *runner_new(struct queue *queue, int journal, int udp, int poke, const int *links,
                          uint32_t link_count);
/* Once it returns, nothing touches a tensor any more. Any thread may call it, and again. */
void runner_stop(struct runner *r);
void runner_free(struct runner *r);

/* Run the engine on this thread until the collectives before `end` have ended, the deadline or a
 * signal comes, or the queue's notices are no longer `notices`. Returns at once, with false, if
 * another thread runs it. `interrupted` says whether it stopped short. */
bool runner_drive(struct runner *r, uint64_t end, uint64_t deadline, uint32_t notices,
                  bool *interrupted);
/* Have the runner's thread go on with what is posted. False if there can be no such thread. */
bool runner_wake(struct runner *r);

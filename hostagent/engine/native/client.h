/* A rank's end of its queue. Any thread may call any function at any time.
 *
 * Python runs signal handlers and finalizers between these calls and never inside one. All the
 * state that collectives share is here, so one may be called in the middle of another. */
#pragma once

#include "buffer.h"
#include "pool.h"

enum outcome {
    OUTCOME_DONE,
    OUTCOME_PROGRESS,  /* `finished` has grown */
    OUTCOME_WAITING,   /* nothing for a while, or a signal came: look around, and wait again */
    OUTCOME_STOPPED,   /* the client has */
    OUTCOME_BUSY,      /* background calls are under way; this one was not submitted */
    OUTCOME_TOO_MANY,  /* tensors are in flight; nor was it then */
    OUTCOME_NO_MEMORY, /* nor then; `error` has the errno */
};

/* One collective. It must start as zeros, and stay until it is done or the client has stopped. */
struct call {
    /* From the caller. */
    const struct request *request;
    void *values; /* NULL if the caller copies to and from the buffer in `stretch` */
    /* Where the result goes, and which stretch of it, as the request counts. The root of a
     * broadcast is the rank that wants none of it. */
    void *result;
    uint64_t first, end;
    /* From the client. */
    struct stretch *stretch;
    uint64_t number;
    uint64_t thread; /* that runs it, unless it is in the background */
    double timeout;  /* in place of the request's, if not 0 */
    uint64_t finished; /* leading bytes of the buffer that hold their result */
    int32_t error;
    bool submitted, answered, background;
    struct call *next, *next_background;
};

struct client;

/* `memory` has room for a queue, and is now the client's. It keeps `totals` up to date. Returns
 * NULL with errno. */
struct client *client_new(int memory, const struct memory_limit *limit, struct totals *totals);
/* Before the first call, for a host's only rank: run the engine here, as `runner_new` says. From a
 * call's start to its answer, that works on its `values` and `result`. Returns 0 or an errno. */
int client_adopt_engine(struct client *c, int journal, int udp, int poke, const int *links,
                        uint32_t link_count);
/* Give up on the calls that have no answer yet, and refuse new ones. Their memory is not
 * touched again, but by a thread that is waiting for them. */
void client_stop(struct client *c);
/* Whether it has, and no background call is left to finish. */
bool client_stopped(struct client *c);
/* Stop, and let go of the shared memory. */
void client_close(struct client *c);
void client_free(struct client *c);

/* Start `call` afresh with these, submit it, and wait for it as `client_wait` does. */
enum outcome client_run(struct client *c, struct call *call, const struct request *request,
                        uintptr_t values, uintptr_t result, uint64_t first, uint64_t end);
/* Wait for a short while at most. */
enum outcome client_wait(struct client *c, struct call *call);
/* Replace the request's timeout, for a call that has been submitted. */
void client_set_timeout(struct client *c, struct call *call, double timeout);

/* Give a sum its buffer now, for a caller that fills it. */
enum outcome client_reserve(struct client *c, struct call *call);
/* Submit a call for the background thread to wait for. It never waits for the agent. */
enum outcome client_submit(struct client *c, struct call *call);
/* The oldest background call that has not been finished. It waits for one; NULL says that the
 * client has stopped, or that buffers have been idle for that many seconds. */
struct call *client_next(struct client *c, double idle);
/* The caller is done with the call's buffer. */
void client_release(struct client *c, struct call *call);
/* And with the whole call that `client_next` gave. */
void client_finish(struct client *c, struct call *call);

/* A buffer that has been idle for that many seconds, or NULL. It is to be discarded. */
struct stretch *client_take_idle(struct client *c, double idle);
void client_discard(struct client *c, struct stretch *s);

/* Changes for as long as the agent lives. */
uint32_t client_pulses(struct client *c);

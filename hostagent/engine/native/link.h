/* The stream of frames to and from one other host. Nothing here waits. */
#pragma once

#include <sys/uio.h>

#include "journal.h"
#include "wait.h"

enum frame_kind { FRAME_PART, FRAME_TOTAL, FRAME_FOLDED };

/* It is followed by the bulk from `first` to `end`, the public words, the peaks, and in a folded
 * frame the words that stand for the bulk. */
struct frame {
    uint64_t number, check;
    uint64_t digest; /* of the sender's request */
    uint32_t first, end;
    uint32_t collective; /* as `begun` counts */
    uint32_t kind;
    uint64_t seal; /* over the rest of this */
};

struct outgoing {
    struct outgoing *next;
    struct frame frame;
    struct iovec parts[3]; /* what is left of it */
};

struct link {
    int sockets[ROUTES], socket;
    uint32_t route;
    struct statistics *statistics;
    bool readable, writable; /* as far as is known */
    bool broken;

    uint64_t *written;
    struct outgoing *oldest, *newest;

    uint64_t taken[ROUTES]; /* bytes, from each socket */
    uint64_t stale;         /* those before this belong to earlier epochs */
    uint8_t *inbox;
    uint32_t start, end; /* of its unread bytes */
    uint32_t expected;   /* frames */
    struct frame frame;  /* the one that is being read, if `framed` */
    bool framed, admitted;
    uint32_t progress; /* bytes of it that have been used */
};

/* Drop what was queued or half read, and go on over that route. */
void link_reset(struct link *k, uint32_t route, uint64_t stale, uint64_t *written);
void link_free(struct link *k);

/* Queue a frame, whose words must not change until they have left. False if there is no memory. */
bool link_post(struct link *k, const struct frame *f, const uint32_t *bulk, uint32_t *tail,
               uint32_t tail_words);
void link_flush(struct link *k);

/* These read what they need, and return whether it has come. */
bool link_read_frame(struct link *k);
/* At least `bytes` in the inbox, of the `due` that the frame still has. */
bool link_await(struct link *k, uint32_t bytes, uint32_t due);
/* The frame's first `bytes`, at `to`. */
bool link_copy(struct link *k, uint8_t *to, uint32_t bytes);

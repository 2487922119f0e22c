/* The table of the kinds of collective: what C does for each. */
#pragma once

#include "requests.h"

struct kind_entry {
    /* Check a member's request, which is a private copy, and note where its input lies. */
    enum refusal (*admit)(struct requests *r, const struct request *request, uint32_t member,
                          uint64_t number, struct part *part);
    enum step first_step; /* on the switch */
    /* Write the result into the members' slots, unless it is in their buffers. May be NULL. */
    void (*answer)(struct requests *r);
};

extern const struct kind_entry KIND_TABLE[KINDS];

static inline struct slot *member_slot(struct requests *r, uint32_t member, uint64_t number) {
    return &r->members[member].queue->slots[number % QUEUE_SLOTS];
}

/* Where those bytes of a member's memory lie in this process. */
enum refusal member_locate(struct member *m, uint64_t offset, uint64_t bytes, void **start);

/* Pairs the real, outer addresses of a UDP port's senders with the inner ones that the program
 * sees. Each address is in one pair at most. */
#pragma once

#include "bytes.h"

/* An address and then a port, big-endian. An outer address is IPv6, with IPv4 as ::ffff:a.b.c.d. */
enum { OUTER_SIZE = 18, INNER_SIZE = 6, MAX_BINDINGS = 1 << 14 };

#define BINDING_MARK "\377bnd" /* starts each message about a binding; as in p4src/binding.py */

struct binding {
    uint8_t outer[OUTER_SIZE], inner[INNER_SIZE];
};

/* Sorted, so that no choice of addresses makes a search slow. */
struct address_map {
    uint32_t count;
    struct binding by_outer[MAX_BINDINGS], by_inner[MAX_BINDINGS];
};

/* NULL if there is none. */
const struct binding *find_outer(const struct address_map *map, const uint8_t *outer);
const struct binding *find_inner(const struct address_map *map, const uint8_t *inner);

/* Ends the bindings that either address had. False if the map is full. */
bool address_map_add(struct address_map *map, const struct binding *binding);
void address_map_remove(struct address_map *map, const uint8_t *inner);

/* The transport among the hosts, over TCP: they add up a message as a switch would.
 *
 * Parts go up a tree to the message's root, and each host adds those of its children to its own.
 * The root checks the total and sends it down a tree, where each host checks it again. For a large
 * message both trees are the ring, so a host sends it twice at most, and only to the next host.
 * With roots that take turns, that makes 2(n - 1)/n copies of a tensor on every link. */
#pragma once

#include <poll.h>

#include "ledger.h"

struct peers;

/* `sockets` has ROUTES descriptors for each host, or -1. They stay the caller's. */
struct peers *peers_new(struct ledger *l, const int *sockets);
void peers_free(struct peers *p);
/* Begin the journal's epoch: forget all that was under way. */
void peers_reset(struct peers *p);

/* Carry this message. All hosts must add the same ones. */
void peers_add(struct peers *p, const struct message *m);
/* Whether all that this host owes the others so far is in the kernel's hands. */
bool peers_flushed(const struct peers *p);
/* Have the kernel send no more than so many bytes a second round the ring; 0 lifts that. */
void peers_pace(struct peers *p, uint64_t rate);
/* Do what needs no wait. */
void peers_work(struct peers *p);
/* List what to wait for, one entry a host at most, and return how many. Then take the answers. */
uint32_t peers_interests(struct peers *p, struct pollfd *into);
void peers_events(struct peers *p, const struct pollfd *events, uint32_t count);

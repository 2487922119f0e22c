/* The library's interface, for Python and for test harnesses in C.
 *
 * One thread may be in datapath_run while others make any call but datapath_free. Calls that
 * return an int return 0 or an errno value. */
#pragma once

#include "port.h"
#include "program.h"

struct datapath;

/* A program that passes every frame from port 0 to port 1, and back. */
EXPORT extern const struct program cable_program;

EXPORT struct datapath *datapath_new(void);
EXPORT void datapath_free(struct datapath *datapath);

/* The socket stays the caller's. */
EXPORT int datapath_add_port(struct datapath *datapath, const struct port_config *config);
EXPORT int datapath_port_counts(struct datapath *datapath, uint32_t port, struct port_counts *to);

/* From now on the program sees only the bound senders of this UDP port, by their inner addresses,
 * and the port itself as `own`. Other datagrams, and those that start with BINDING_MARK, are
 * described on the socket `diverted`, which stays the caller's. */
EXPORT int datapath_guard_port(struct datapath *datapath, uint32_t port, const uint8_t *own,
                               int32_t diverted);
/* See address_map.h. */
EXPORT int datapath_bind(struct datapath *datapath, uint32_t port, const struct binding *binding);
EXPORT int datapath_unbind(struct datapath *datapath, uint32_t port, const uint8_t *inner);

/* Replaces the program, with all state fresh. Until the first, every frame is dropped. */
EXPORT int datapath_load(struct datapath *datapath, const struct program *program);

/* See machine.h. A call must name one of the table's actions and hold all its parameters. */
EXPORT int datapath_set_entry(struct datapath *datapath, uint32_t table,
                              const struct match *matches, int64_t rank, const uint64_t *call,
                              uint32_t call_size);
EXPORT int datapath_set_default(struct datapath *datapath, uint32_t table, const uint64_t *call,
                                uint32_t call_size);
EXPORT int datapath_set_group(struct datapath *datapath, uint16_t id,
                              const struct replica *replicas, uint32_t count);
EXPORT int datapath_read(struct datapath *datapath, uint64_t offset, uint8_t *to, uint64_t size);
EXPORT int datapath_write(struct datapath *datapath, uint64_t offset, const uint8_t *from,
                          uint64_t size);

/* Forwards frames until datapath_stop. */
EXPORT int datapath_run(struct datapath *datapath);
EXPORT void datapath_stop(struct datapath *datapath);

/* Handles any bytes as a frame that arrived on `port`, and sends what follows from it. */
EXPORT int datapath_inject(struct datapath *datapath, uint32_t port,
                           const struct virtio_net_hdr *offload, const uint8_t *data,
                           uint32_t size);
/* Takes the oldest frame sent on a memory port, into MAX_FRAME bytes. Returns its size, or -1. */
EXPORT int32_t datapath_collect(struct datapath *datapath, uint32_t *port,
                                struct virtio_net_hdr *offload, uint8_t *data);

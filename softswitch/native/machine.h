/* The state of a loaded program, as the control plane changes it. */
#pragma once

#include "program.h"

/* Those that allocate return NULL or false when memory runs out. */
struct machine *machine_new(const struct program *program);
void machine_free(struct machine *machine);

/* Adds, replaces or (with no call) removes the entry with these matches and this rank. */
bool machine_set_entry(struct machine *machine, uint32_t table, const struct match *matches,
                       int64_t rank, const uint64_t *call, uint32_t call_size);
/* With no call, goes back to the program's own default. */
bool machine_set_default(struct machine *machine, uint32_t table, const uint64_t *call,
                         uint32_t call_size);
bool machine_set_group(struct machine *machine, uint16_t id, const struct replica *replicas,
                       uint32_t count);

#include "machine.h"

#include <stdlib.h>
#include <sys/mman.h>

struct machine *machine_new(const struct program *program)
{
    struct machine *machine = calloc(1, sizeof *machine);
    if (!machine)
        return NULL;
    machine->program = program;
    machine->memory = mmap(NULL, program->memory_size, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    machine->tables = calloc(program->table_count + 1, sizeof *machine->tables);
    bool complete = machine->memory != MAP_FAILED && machine->tables;
    for (uint32_t i = 0; complete && i < program->table_count; i++) {
        machine->tables[i].buckets = calloc(program->shapes[i].buckets, sizeof(struct entry *));
        complete = machine->tables[i].buckets;
    }
    if (!complete) {
        machine_free(machine);
        return NULL;
    }
    madvise(machine->memory, program->memory_size, MADV_HUGEPAGE);
    return machine;
}

static void table_free(struct table *table, struct table_shape shape)
{
    for (uint32_t i = 0; table->buckets && i < shape.buckets; i++)
        for (struct entry *entry = table->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            free(entry);
        }
    free(table->buckets);
    free(table->default_call);
}

void machine_free(struct machine *machine)
{
    if (!machine)
        return;
    for (uint32_t i = 0; machine->tables && i < machine->program->table_count; i++)
        table_free(&machine->tables[i], machine->program->shapes[i]);
    for (uint32_t i = 0; i < GROUPS; i++)
        free(machine->groups[i]);
    if (machine->memory != MAP_FAILED)
        munmap(machine->memory, machine->program->memory_size);
    free(machine->tables);
    free(machine);
}

bool machine_set_entry(struct machine *machine, uint32_t table, const struct match *matches,
                       int64_t rank, const uint64_t *call, uint32_t call_size)
{
    struct table_shape shape = machine->program->shapes[table];
    size_t key_size = shape.key_words * sizeof *matches;
    struct entry *fresh = NULL;
    if (call) {
        if (!(fresh = malloc(sizeof *fresh + key_size + call_size)))
            return false;
        fresh->rank = rank;
        memcpy(fresh->matches, matches, key_size);
        memcpy(fresh->matches + shape.key_words, call, call_size);
    }

    uint64_t key[MAX_KEY_WORDS];
    for (uint32_t i = 0; i < shape.key_words; i++)
        key[i] = matches[i].low;
    struct entry **link = table_chain(&machine->tables[table], shape, key);
    for (; *link && (*link)->rank >= rank; link = &(*link)->next)
        if ((*link)->rank == rank && !memcmp((*link)->matches, matches, key_size)) {
            struct entry *old = *link;
            *link = old->next;
            free(old);
            break;
        }
    if (fresh) {
        fresh->next = *link;
        *link = fresh;
    }
    machine->tables[table].cached = false;
    return true;
}

bool machine_set_default(struct machine *machine, uint32_t table, const uint64_t *call,
                         uint32_t call_size)
{
    uint64_t *fresh = NULL;
    if (call) {
        if (!(fresh = malloc(call_size)))
            return false;
        memcpy(fresh, call, call_size);
    }
    free(machine->tables[table].default_call);
    machine->tables[table].default_call = fresh;
    return true;
}

bool machine_set_group(struct machine *machine, uint16_t id, const struct replica *replicas,
                       uint32_t count)
{
    struct group *fresh = NULL;
    if (count) {
        if (!(fresh = malloc(sizeof *fresh + count * sizeof *replicas)))
            return false;
        fresh->count = count;
        memcpy(fresh->replicas, replicas, count * sizeof *replicas);
    }
    free(machine->groups[id]);
    machine->groups[id] = fresh;
    return true;
}

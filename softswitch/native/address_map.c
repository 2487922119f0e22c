#include "address_map.h"

struct key {
    size_t offset, size;
};

static const struct key OUTER = {offsetof(struct binding, outer), OUTER_SIZE};
static const struct key INNER = {offsetof(struct binding, inner), INNER_SIZE};

INLINE int compare(const struct binding *row, struct key key, const uint8_t *value)
{
    return memcmp((const uint8_t *)row + key.offset, value, key.size);
}

/* The number of rows whose key is below `value`. */
INLINE uint32_t place(const struct binding *rows, uint32_t count, struct key key,
                      const uint8_t *value)
{
    uint32_t low = 0;
    for (uint32_t high = count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (compare(&rows[middle], key, value) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

INLINE const struct binding *find(const struct binding *rows, uint32_t count, struct key key,
                                  const uint8_t *value)
{
    uint32_t at = place(rows, count, key, value);
    return at < count && !compare(&rows[at], key, value) ? &rows[at] : NULL;
}

const struct binding *find_outer(const struct address_map *map, const uint8_t *outer)
{
    return find(map->by_outer, map->count, OUTER, outer);
}

const struct binding *find_inner(const struct address_map *map, const uint8_t *inner)
{
    return find(map->by_inner, map->count, INNER, inner);
}

static void take_out(struct binding *rows, uint32_t count, uint32_t at)
{
    memmove(rows + at, rows + at + 1, (count - at - 1) * sizeof *rows);
}

static void put_in(struct binding *rows, uint32_t count, uint32_t at, const struct binding *row)
{
    memmove(rows + at + 1, rows + at, (count - at) * sizeof *rows);
    rows[at] = *row;
}

static void forget(struct address_map *map, const struct binding *found)
{
    if (!found)
        return;
    const struct binding old = *found;
    take_out(map->by_outer, map->count, place(map->by_outer, map->count, OUTER, old.outer));
    take_out(map->by_inner, map->count, place(map->by_inner, map->count, INNER, old.inner));
    map->count--;
}

bool address_map_add(struct address_map *map, const struct binding *new)
{
    forget(map, find_outer(map, new->outer));
    forget(map, find_inner(map, new->inner));
    if (map->count == MAX_BINDINGS)
        return false;
    put_in(map->by_outer, map->count, place(map->by_outer, map->count, OUTER, new->outer), new);
    put_in(map->by_inner, map->count, place(map->by_inner, map->count, INNER, new->inner), new);
    map->count++;
    return true;
}

void address_map_remove(struct address_map *map, const uint8_t *inner)
{
    forget(map, find_inner(map, inner));
}

/* Takes what a program emits, and joins the UDP packets of each flow into batches again. */
#pragma once

#include "port.h"
#include "program.h"

enum { MAX_BATCHES = 128, ARENA_SIZE = 512 << 10 };

struct batch {
    struct port *port;
    bool open;
    bool partial; /* the first packet's checksum is left to the kernel */
    uint32_t packets, segment_size, size, part_count;
    uint8_t headers[UDP_PAYLOAD];
    struct iovec parts[1 + MAX_SEGMENTS];
};

struct output {
    const struct frame *input; /* the packet in the pipeline */

    /* The last payload that this input caused, for its other replicas to share. */
    uint8_t *shared;
    uint32_t shared_count;
    struct piece shared_pieces[MAX_PIECES];

    uint32_t batch_count, arena_used;
    struct batch batches[MAX_BATCHES];
    _Alignas(64) uint8_t arena[ARENA_SIZE]; /* the batches' payloads */
};

INLINE void output_begin(struct output *output, const struct frame *input)
{
    output->input = input;
    output->shared = NULL;
}

void output_packet(struct output *output, struct port *port, struct piece *pieces, uint32_t count);
void output_flush(struct output *output);

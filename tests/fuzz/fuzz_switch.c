/* Any frames, with any offloads, into the native switch and our pipeline, with leases installed.
 *
 * Input: a port, a struct virtio_net_hdr, then the frame. */
#include <stdlib.h>

#include "datapath.h"

extern const struct program translated_program;

static struct datapath *set_up(void) {
    struct datapath *datapath = datapath_new();
#include "tables.inc" /* written by the test */
    return datapath;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static struct datapath *datapath;
    static uint8_t output[MAX_FRAME];
    struct virtio_net_hdr offload;
    const size_t head = 1 + sizeof offload;
    if (!datapath) datapath = set_up();
    if (size < head) return 0;
    memcpy(&offload, data + 1, sizeof offload);
    datapath_inject(datapath, data[0] % 4, &offload, data + head, (uint32_t)(size - head));
    uint32_t port;
    while (datapath_collect(datapath, &port, &offload, output) >= 0)
        if (port > 3) abort();
    return 0;
}

/* Any datagrams into a guarded UDP port on loopback, between any changes of its bindings. A plain
 * array says what the program must see.
 *
 * Input: steps of three bytes (what to do, who sends, a number), each datagram's after its step. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "datapath.h"

enum { SENDERS = 4, SEGMENT_OPTION = 103, GRO_OPTION = 104 };

static int senders[SENDERS], diverted[2];
static struct binding ends[SENDERS];
static int bound[SENDERS]; /* the last byte of each sender's inner address, or -1 */

static int open_socket(struct sockaddr_in *address) {
    int made = socket(AF_INET, SOCK_DGRAM, 0);
    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (bind(made, (void *)address, sizeof *address) ||
        getsockname(made, (void *)address, &(socklen_t){sizeof *address}))
        abort();
    return made;
}

static struct port port = {.config.kind = PORT_UDP};
static struct address_map map;

static void set_up(void) {
    struct sockaddr_in own, other;
    port.config.socket = open_socket(&own);
    setsockopt(port.config.socket, IPPROTO_UDP, GRO_OPTION, &(int){1}, sizeof(int));
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, diverted)) abort();
    port_identify(&port);
    port.senders = &map;
    port.diverted = diverted[0];
    for (int i = 0; i < SENDERS; i++) {
        senders[i] = open_socket(&other);
        if (connect(senders[i], (void *)&own, sizeof own)) abort();
        ends[i] = (struct binding){.outer = {[10] = 0xff, 0xff, 127, 0, 0, 1}};
        memcpy(ends[i].outer + 16, &other.sin_port, 2);
    }
}

static void change(int who, uint8_t number, bool add) {
    struct binding binding = ends[who];
    binding.inner[INNER_SIZE - 1] = number;
    for (int i = 0; i < SENDERS; i++)
        if (bound[i] == number) bound[i] = -1;
    if (add) bound[who] = number, address_map_add(&map, &binding);
    else address_map_remove(&map, binding.inner);
    for (int i = 0; i < SENDERS; i++) {
        const struct binding *found = find_outer(&map, ends[i].outer);
        if ((found ? found->inner[INNER_SIZE - 1] : -1) != bound[i]) abort();
        if (found && memcmp(find_inner(&map, found->inner), found, sizeof *found)) abort();
    }
}

static void deliver(int who, const uint8_t *data, size_t size, int segment) {
    static struct receive_buffers buffers;
    uint8_t record[256];
    setsockopt(senders[who], IPPROTO_UDP, SEGMENT_OPTION, &segment, sizeof segment);
    send(senders[who], data, size, 0);
    for (uint32_t i = port_receive(&port, &buffers); i--;) {
        const struct frame *frame = &buffers.frames[i];
        if (frame->size > UDP_PAYLOAD + 255) abort();
        if (frame->data[UDP_SOURCE + 1] != bound[who]) abort();
    }
    while (recv(diverted[1], record, sizeof record, MSG_DONTWAIT) > 0)
        if (memcmp(record, ends[who].outer, OUTER_SIZE) || load(record + OUTER_SIZE, 4) > size)
            abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!port.senders) set_up();
    map.count = 0;
    memset(bound, -1, sizeof bound);
    for (const uint8_t *end = data + size; end - data >= 3;) {
        const uint8_t what = data[0], who = data[1] % SENDERS, number = data[2];
        data += 3;
        if (what < 2) {
            change(who, number % 8, what);
        } else if (number <= end - data) {
            deliver(who, data, number, what < 8 ? 0 : what);
            data += number;
        }
    }
    return 0;
}

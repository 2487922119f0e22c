#include "frame.h"

enum { TCP_SEQUENCE = 4, TCP_OFFSET = 12, TCP_FLAGS = 13, FIN = 0x01, PSH = 0x08, CWR = 0x80 };

/* A batch's own headers, which splitting overwrites. */
struct layout {
    uint32_t transport, payload, packets;
    bool udp;
    uint8_t headers[IPV4 + 60 + 60];
};

void set_udp_payload_size(uint8_t *headers, uint32_t size)
{
    store(headers + IPV4_LENGTH, 2, 28 + size);
    store(headers + UDP_LENGTH, 2, 8 + size);
    store(headers + IPV4_CHECKSUM, 2, 0);
    store(headers + IPV4_CHECKSUM, 2, ~ipv4_header_sum(headers));
}

static bool read_layout(const struct frame *frame, struct layout *layout)
{
    uint8_t type = frame->offload.gso_type & ~VIRTIO_NET_HDR_GSO_ECN;
    if ((type != GSO_UDP && type != VIRTIO_NET_HDR_GSO_TCPV4) || !frame->offload.gso_size)
        return false;
    bool udp = type == GSO_UDP;
    uint32_t transport = transport_offset(frame->data, frame->size), least = udp ? 8 : 20;
    if (!transport || transport + least > frame->size ||
        frame->data[IPV4_PROTOCOL] != (udp ? UDP : TCP))
        return false;
    uint32_t payload = transport + (udp ? 8 : 4 * (frame->data[transport + TCP_OFFSET] >> 4));
    if (payload < transport + least || payload >= frame->size)
        return false;
    layout->udp = udp;
    layout->transport = transport;
    layout->payload = payload;
    layout->packets = (frame->size - payload - 1) / frame->offload.gso_size + 1;
    memcpy(layout->headers, frame->data, payload);
    return true;
}

/* Makes a frame of `count` packets, from packet `first` on. */
INLINE struct frame cut(const struct frame *whole, const struct layout *layout, uint32_t first,
                        uint32_t count)
{
    const uint8_t *headers = layout->headers;
    uint32_t skipped = first * whole->offload.gso_size;
    bool last = first + count == layout->packets;
    uint32_t size =
        last ? whole->size - skipped : layout->payload + count * whole->offload.gso_size;
    uint8_t *data = whole->data + skipped, *transport = data + layout->transport;
    if (likely(layout->payload == UDP_PAYLOAD))
        memcpy(data, headers, UDP_PAYLOAD);
    else
        memcpy(data, headers, layout->payload);

    /* The checksum is adjusted, so that a wrong one stays wrong. */
    uint64_t before = load(headers + IPV4_LENGTH, 4);
    uint32_t after = (size - IPV4) << 16 | (uint16_t)(before + first);
    uint64_t sum = (load(headers + IPV4_CHECKSUM, 2) ^ 0xffff) + (before ^ 0xffffffff) + after;
    store(data + IPV4_LENGTH, 4, after);
    store(data + IPV4_CHECKSUM, 2, ~fold(sum));

    struct frame part = {whole->offload, data, size};
    if (layout->udp) {
        store(transport + 4, 2, size - layout->transport);
    } else {
        store(transport + TCP_SEQUENCE, 4, load(transport + TCP_SEQUENCE, 4) + skipped);
        transport[TCP_FLAGS] &= ~((last ? 0 : FIN | PSH) | (first ? CWR : 0));
    }
    part.offload.flags = VIRTIO_NET_HDR_F_NEEDS_CSUM;
    part.offload.hdr_len = layout->payload;
    part.offload.csum_start = layout->transport;
    part.offload.csum_offset = layout->udp ? 6 : 16;
    store(transport + part.offload.csum_offset, 2,
          pseudo_header_sum(headers, size - layout->transport));
    if (count == 1)
        part.offload.gso_type = part.offload.gso_size = 0;
    return part;
}

void frame_split(struct frame *frame, uint32_t run, struct loss *loss, frame_sink *sink,
                 void *context)
{
    struct layout layout;
    if (!read_layout(frame, &layout)) {
        if (!lost(loss))
            sink(context, frame);
        return;
    }
    for (uint32_t first = 0; first < layout.packets;) {
        uint32_t count = 0;
        bool dropped = false;
        while (count < run && first + count < layout.packets && !(dropped = lost(loss)))
            count++;
        if (count) {
            struct frame part = cut(frame, &layout, first, count);
            sink(context, &part);
        }
        first += count + dropped;
    }
}

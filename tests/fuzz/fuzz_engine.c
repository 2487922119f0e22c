/* Any datagrams into the agent's engine, in the middle of a transfer.
 *
 * Input: two bytes of set-up, then records of a 16-byte header, a length and a sender. */
#include "engine.c"

enum { BLOCKS = 24, RAW_BYTES = 5000, RECORD = 16 + 3 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    const uint32_t words = 32u << data[0] % 4, packets = BLOCK_WORDS / words;
    const struct codec *codec = codec_at(data[0] & 128 ? 2 : data[0] >> 3 & 1);
    const uint32_t rank = 0, count = BLOCKS * codec->block_values;
    const struct tree_spec trees[] = {{1, 3 * packets, words, INADDR_LOOPBACK, 1},
                                      {2, 2, BLOCK_WORDS, INADDR_LOOPBACK, 2}};
    const uint32_t cells[] = {0, 1, 0, 1};
    struct engine_stats stats = {0};
    struct engine *e = engine_new(-1, trees, 2, cells, 4, data[0] / 16 % 3, &stats); /* no socket */

    void *memory = calloc(1, buffer_bytes(codec, count));
    uint8_t *raw = calloc(5, BLOCK_BYTES), *done = calloc(BLOCKS, 1);
    uint16_t *exponents = calloc(BLOCKS, sizeof *exponents);
    uint32_t blocks[BLOCKS];
    const struct buffer buffer = buffer_at(memory, codec, count);
    buffer.header->filled = BLOCKS;
    memcpy(buffer.largest, (uint32_t[]){1, 0x3f800000, 0x7f800000}, 3 * sizeof(uint32_t));
    const uint32_t world = 2 + data[1] * 4u % (codec->most_ranks - 1);
    uint16_t tallies[BLOCKS * TALLY_ROUNDS * TALLIES];
    memset(tallies, data[1], sizeof tallies);
    const struct tensor tensor = {codec, &rank, 1, world, 1, EVERY_RANK, BLOCKS, tallies, done, 1,
                                  {{0, BLOCKS, {buffer}, {{0, 0}}}}};
    for (uint32_t i = 0; i < BLOCKS; i++) blocks[i] = i;
    if (data[0] & 4)
        engine_start_raw(e, raw, RAW_BYTES);
    else
        engine_start_sum(e, &tensor, blocks, BLOCKS, exponents, 4);

    uint64_t now = 0;
    for (data += 2, size -= 2; size >= RECORD; data += RECORD, size -= RECORD) {
        now += data[18] * 50 * MICROSECONDS;
        FOR_EACH_TREE(each, e) {
            send_new(e, each, now);
            resend_lost(e, each, now);
        }
        outbox_flush(&e->out);

        const struct tree *t = &e->trees[data[18] & 1];
        size_t length = data[16] ? data[16] * 8u - 8 + data[17] % 8 : 16 + t->payload;
        uint8_t *packet = malloc(length); /* of the exact size, so that any read past it shows */
        memset(packet, data[17], length);
        memcpy(packet, data, length < 16 ? length : 16);
        take_datagram(e, &t->address, packet, length, now);
        free(packet);
        if (t->oldest > t->ended || t->ended > t->next || t->next > t->count) abort();
        if (e->ended > e->sent || e->sent > e->count) abort();
    }
    engine_free(e);
    free(memory), free(raw), free(done), free(exponents);
    return 0;
}

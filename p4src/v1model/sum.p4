// Keeps each slot's words and exponent, and leaves them in the packet.

#define DECLARE_REGISTER(n) register<field_t>(SLOTS) slot_field_##n;
#define STORE_FIELD(n) slot_field_##n.write(meta.index, hdr.words.field_##n);
#define LOAD_FIELD(n) slot_field_##n.read(hdr.words.field_##n, meta.index);
#define ADD_FIELD(n) \
    slot_field_##n.read(field, meta.index); \
    hdr.words.field_##n = hdr.words.field_##n + field; \
    STORE_FIELD(n)

control Sum(inout headers_t hdr, inout metadata_t meta) {
    register<exponent_t>(SLOTS) slot_exponent;
    FOR_EACH_FIELD(DECLARE_REGISTER)

    exponent_t exponent;
    field_t field;

    action store() {
        slot_exponent.write(meta.index, hdr.switchsum.exponent);
        FOR_EACH_FIELD(STORE_FIELD)
    }

    action add() {
        slot_exponent.write(meta.index, hdr.switchsum.exponent);
        FOR_EACH_FIELD(ADD_FIELD)
    }

    action load() {
        slot_exponent.read(hdr.switchsum.exponent, meta.index);
        FOR_EACH_FIELD(LOAD_FIELD)
    }

    // This does not wait for the `progress` table: on Tofino that would cost a stage of words.
    apply {
        if (meta.fresh == 1) {
            store();
        } else if (meta.seen == 0) {
            slot_exponent.read(exponent, meta.index);
            if (exponent > hdr.switchsum.exponent) {
                hdr.switchsum.exponent = exponent;
            }
            add();
        } else {
            load();
        }
    }
}

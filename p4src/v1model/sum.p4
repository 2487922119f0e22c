// Keeps each slot's words and exponent, and leaves them in the packet.

#define DECLARE_REGISTER(n) register<field_t>(SLOTS) slot_field_##n;
#define STORE_FIELD(n) slot_field_##n.write(INDEX, hdr.words.field_##n);
#define LOAD_FIELD(n) slot_field_##n.read(hdr.words.field_##n, INDEX);
#define ADD_FIELD(n) \
    slot_field_##n.read(field, INDEX); \
    hdr.words.field_##n = hdr.words.field_##n + field; \
    STORE_FIELD(n)

control Sum(inout headers_t hdr, inout metadata_t meta) {
    register<exponent_t>(SLOTS) slot_exponent;
    FOR_EACH_FIELD(DECLARE_REGISTER)

    exponent_t exponent;
    field_t field;

    action store() {
        slot_exponent.write(INDEX, hdr.switchsum.exponent);
        FOR_EACH_FIELD(STORE_FIELD)
    }

    action add() {
        slot_exponent.write(INDEX, hdr.switchsum.exponent);
        FOR_EACH_FIELD(ADD_FIELD)
    }

    action load() {
        slot_exponent.read(hdr.switchsum.exponent, INDEX);
        FOR_EACH_FIELD(LOAD_FIELD)
    }

    apply {
        if (meta.heard == 0) {
            store();
        } else if (meta.heard & meta.child == 0) {
            slot_exponent.read(exponent, INDEX);
            if (exponent > hdr.switchsum.exponent) {
                hdr.switchsum.exponent = exponent;
            }
            add();
        } else {
            load();
        }
    }
}

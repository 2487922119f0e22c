// Keeps each slot's words and exponent, and leaves them in the packet.

control Word(inout field_t word, in metadata_t meta) {
    Register<field_t, slot_t>(SLOTS) slot_field;

    RegisterAction<field_t, slot_t, field_t>(slot_field) store_word = {
        void apply(inout field_t kept) {
            kept = word;
        }
    };

    RegisterAction<field_t, slot_t, field_t>(slot_field) add_word = {
        void apply(inout field_t kept, out field_t sum) {
            kept = kept + word;
            sum = kept;
        }
    };

    RegisterAction<field_t, slot_t, field_t>(slot_field) load_word = {
        void apply(inout field_t kept, out field_t sum) {
            sum = kept;
        }
    };

    action store() {
        store_word.execute(meta.index);
    }

    action add() {
        word = add_word.execute(meta.index);
    }

    action load() {
        word = load_word.execute(meta.index);
    }

    table treat {
        key = { meta.treatment : ternary @name("treatment"); }
        actions = { store; add; load; @defaultonly NoAction; }
        const entries = {
            Treatment.STORE : store();
            Treatment.ADD : add();
            Treatment.LOAD : load();
        }
        const default_action = NoAction();
        size = 3;
    }

    apply {
        treat.apply();
    }
}

#define DECLARE_WORD(n) Word() word_##n;
#define APPLY_WORD(n) word_##n.apply(hdr.words.field_##n, meta);

// Applied outside every branch, so that other tables can share its stages.
control Words(inout headers_t hdr, in metadata_t meta) {
    FOR_EACH_FIELD(DECLARE_WORD)

    apply {
        FOR_EACH_FIELD(APPLY_WORD)
    }
}

// One row for each child: its bit is set both in `heard` and in `child`.
#define HEARD(n) (32w1 << (n) &&& 32w1 << (n), 32w1 << (n) &&& 32w1 << (n)) : load();
#define FOUR_HEARD(n) HEARD(n) HEARD(n + 1) HEARD(n + 2) HEARD(n + 3)
#define SIXTEEN_HEARD(n) FOUR_HEARD(n) FOUR_HEARD(n + 4) FOUR_HEARD(n + 8) FOUR_HEARD(n + 12)

// Treats the exponent, and says how `Words` is to treat the rest.
control Sum(inout headers_t hdr, inout metadata_t meta) {
    Register<exponent_t, slot_t>(SLOTS) slot_exponent;

    RegisterAction<exponent_t, slot_t, exponent_t>(slot_exponent) store_exponent = {
        void apply(inout exponent_t kept) {
            kept = hdr.switchsum.exponent;
        }
    };

    RegisterAction<exponent_t, slot_t, exponent_t>(slot_exponent) raise_exponent = {
        void apply(inout exponent_t kept, out exponent_t largest) {
            kept = max(kept, hdr.switchsum.exponent);
            largest = kept;
        }
    };

    RegisterAction<exponent_t, slot_t, exponent_t>(slot_exponent) load_exponent = {
        void apply(inout exponent_t kept, out exponent_t largest) {
            largest = kept;
        }
    };

    action store() {
        store_exponent.execute(meta.index);
        meta.treatment = Treatment.STORE;
    }

    action add() {
        hdr.switchsum.exponent = raise_exponent.execute(meta.index);
        meta.treatment = Treatment.ADD;
    }

    action load() {
        hdr.switchsum.exponent = load_exponent.execute(meta.index);
        meta.treatment = Treatment.LOAD;
    }

    // Matching both bitmaps saves the stage in which their intersection would be worked out.
    table treatments {
        key = {
            meta.heard : ternary @name("heard");
            meta.child : ternary @name("child");
        }
        actions = { store; add; load; @defaultonly NoAction; }
        const entries = {
            // The first of its round.
            (0, _) : store();
            // A duplicate.
            SIXTEEN_HEARD(0)
            SIXTEEN_HEARD(16)
            // A new child.
            (_, _) : add();
        }
        const default_action = NoAction();
        size = 34;
    }

    apply {
        treatments.apply();
    }
}

// Lets in the packets of a lease's children and parent, and names what is wrong with the rest.

control Admission(inout headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    action well_formed() {}

    action malformed(DropReason reason) {
        meta.drop_reason = reason;
    }

    table format {
        key = {
            hdr.words.isValid() : ternary @name("whole");
            hdr.switchsum.version : ternary @name("version");
            hdr.switchsum.kind : ternary @name("kind");
        }
        actions = { well_formed; malformed; }
        const entries = {
            // The two kinds of packet.
            (true, VERSION, CONTRIBUTION) : well_formed();
            (true, VERSION, RESULT) : well_formed();
            // Our version has no others.
            (true, VERSION, _) : malformed(DropReason.WRONG_KIND);
            // Another version's header means nothing to us.
            (true, _, _) : malformed(DropReason.WRONG_VERSION);
        }
        const default_action = malformed(DropReason.WRONG_LENGTH);
    }

    action admit_child(slot_t base, bitmap_t child, bitmap_t siblings, bit<1> root) {
        meta.index = (bit<32>)(base + hdr.switchsum.slot);
        meta.child = child;
        meta.siblings = siblings;
        meta.root = root;
    }

    action admit_parent() {
        meta.outcome = Outcome.RELAYED;
    }

    // One entry for each child's contributions, and one for the parent's results.
    table senders {
        key = {
            hdr.switchsum.lease : exact @name("lease");
            hdr.switchsum.kind : exact @name("kind");
            std.ingress_port : exact @name("port");
            hdr.ipv4.src : exact @name("address");
            hdr.udp.src : exact @name("udp_port");
            hdr.switchsum.slot : range @name("slot");
        }
        actions = { admit_child; admit_parent; @defaultonly NoAction; }
        const default_action = NoAction();
        size = SENDERS;
    }

    action foreign_sender() {
        meta.drop_reason = DropReason.FOREIGN_SENDER;
    }

    action slot_out_of_range() {
        meta.drop_reason = DropReason.SLOT_OUT_OF_RANGE;
    }

    action ended_lease() {
        meta.drop_reason = DropReason.ENDED_LEASE;
    }

    // Why `senders` missed. Two entries for each lease: within its slots, and beyond them.
    table refusals {
        key = {
            hdr.switchsum.lease : exact @name("lease");
            hdr.switchsum.slot : range @name("slot");
        }
        actions = { foreign_sender; slot_out_of_range; @defaultonly ended_lease; }
        const default_action = ended_lease();
        size = 2 * LEASES;
    }

    apply {
        switch (format.apply().action_run) {
            well_formed: {
                if (!senders.apply().hit) {
                    refusals.apply();
                }
            }
        }
    }
}

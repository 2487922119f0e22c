// Lets in the packets of a lease's children and parent, and names what is wrong with the rest.

control Admission(inout headers_t hdr, inout metadata_t meta, in port_t ingress_port,
                  in bit<16> parser_error) {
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
        size = 4;
    }

    action admit_child(slot_t slots, slot_t base, bitmap_t child, bitmap_t siblings, bit<1> root) {
        meta.room = slots |-| hdr.switchsum.slot;
        meta.index = base + hdr.switchsum.slot;
        meta.sender = Sender.CHILD;
        meta.child = child;
        meta.siblings = siblings;
        meta.root = root;
    }

    action admit_parent(slot_t slots) {
        meta.room = slots |-| hdr.switchsum.slot;
        meta.sender = Sender.PARENT;
    }

    // One entry for each child's contributions, and one for the parent's results. The range of
    // slots is checked by subtraction: as a key, it would take this table past one Tofino stage.
    table senders {
        key = {
            hdr.switchsum.lease : exact @name("lease");
            hdr.switchsum.kind : exact @name("kind");
            ingress_port : exact @name("port");
            hdr.ipv4.src : exact @name("address");
            hdr.udp.src : exact @name("udp_port");
        }
        actions = { admit_child; admit_parent; @defaultonly NoAction; }
        const default_action = NoAction();
        size = SENDERS;
    }

    apply {
        if (parser_error != 0) {
            malformed(DropReason.WRONG_LENGTH);
        } else {
            switch (format.apply().action_run) {
                well_formed: { senders.apply(); }
            }
        }
    }
}

// Says why a well-formed packet was not admitted.
control Refusal(in headers_t hdr, inout metadata_t meta) {
    action foreign_sender() {
        meta.drop_reason = DropReason.FOREIGN_SENDER;
    }

    action ended_lease() {
        meta.drop_reason = DropReason.ENDED_LEASE;
    }

    table leases {
        key = { hdr.switchsum.lease : exact @name("lease"); }
        actions = { foreign_sender; @defaultonly ended_lease; }
        const default_action = ended_lease();
        size = LEASES;
    }

    apply {
        if (meta.sender != Sender.NONE) {
            meta.drop_reason = DropReason.SLOT_OUT_OF_RANGE;
        } else if (meta.drop_reason == DropReason.NONE) {
            leases.apply();
        }
    }
}

// Compares the packet's lease and round with its slot's. A later pair takes the slot over and an
// earlier one is dropped, so nobody ever has to clear a slot. Marks the sender as heard.

#define INDEX (bit<32>)meta.index

control Claim(inout headers_t hdr, inout metadata_t meta) {
    register<lease_t>(SLOTS) slot_lease;
    register<round_t>(SLOTS) slot_round;
    register<bitmap_t>(SLOTS) slot_heard;

    lease_t lease;
    round_t round;

    action open_round() {
        slot_round.write(INDEX, hdr.switchsum.round);
        slot_heard.write(INDEX, meta.child);
    }

    action mark() {
        slot_heard.read(meta.heard, INDEX);
        slot_heard.write(INDEX, meta.heard | meta.child);
    }

    action refuse(DropReason reason) {
        meta.stale = true;
        meta.drop_reason = reason;
    }

    apply {
        slot_lease.read(lease, INDEX);
        if (hdr.switchsum.lease == lease) {
            slot_round.read(round, INDEX);
            if (hdr.switchsum.round == round) {
                mark();
            } else if (hdr.switchsum.round > round) {
                open_round();
            } else {
                refuse(DropReason.STALE_ROUND);
            }
        } else if (hdr.switchsum.lease > lease) {
            slot_lease.write(INDEX, hdr.switchsum.lease);
            open_round();
        } else {
            refuse(DropReason.SLOT_TAKEN);
        }
    }
}

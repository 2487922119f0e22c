// Compares the packet's lease and round with its slot's. A later pair takes the slot over and an
// earlier one is dropped, so nobody ever has to clear a slot.

control Claim(inout headers_t hdr, inout metadata_t meta) {
    register<lease_t>(SLOTS) slot_lease;
    register<round_t>(SLOTS) slot_round;

    lease_t lease;
    round_t round;

    action take_round() {
        slot_round.write(meta.index, hdr.switchsum.round);
        meta.fresh = 1;
    }

    apply {
        slot_lease.read(lease, meta.index);
        if (hdr.switchsum.lease == lease) {
            slot_round.read(round, meta.index);
            if (hdr.switchsum.round > round) {
                take_round();
            } else if (hdr.switchsum.round < round) {
                meta.drop_reason = DropReason.STALE_ROUND;
            }
        } else if (hdr.switchsum.lease > lease) {
            slot_lease.write(meta.index, hdr.switchsum.lease);
            take_round();
        } else {
            meta.drop_reason = DropReason.SLOT_TAKEN;
        }
    }
}

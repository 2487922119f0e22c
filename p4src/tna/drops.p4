// The only place that drops a packet, so that each drop is counted under its reason.

control Drops(in metadata_t meta, inout bit<3> drop_control) {
    Counter<bit<64>, bit<8>>(DROP_REASONS, CounterType_t.PACKETS) by_reason;

    action drop() {
        by_reason.count((bit<8>)meta.drop_reason);
        drop_control = 1;
    }

    apply {
        if (meta.drop_reason != DropReason.NONE) {
            drop();
        }
    }
}

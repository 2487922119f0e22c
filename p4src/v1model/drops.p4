// The only place that drops a packet, so that each drop is counted under its reason.

control Drops(inout metadata_t meta, inout standard_metadata_t std) {
    counter(DROP_REASONS, CounterType.packets) by_reason;

    apply {
        if (meta.drop_reason != DropReason.NONE) {
            by_reason.count((bit<32>)(bit<8>)meta.drop_reason);
            mark_to_drop(std);
        }
    }
}

// Records which children a slot has heard, and decides from that whether the packet goes on.

control Bitmap(inout metadata_t meta) {
    register<bitmap_t>(SLOTS) slot_heard;

    bitmap_t heard;

    action send(Outcome outcome) {
        meta.outcome = outcome;
    }

    action hold(DropReason reason) {
        meta.drop_reason = reason;
    }

    table progress {
        key = {
            meta.seen : ternary @name("seen");
            meta.missing : ternary @name("missing");
        }
        actions = { send; hold; }
        const entries = {
            // The last child.
            (0, 0) : send(Outcome.COMPLETED);
            // A new child, with others still to come.
            (0, _) : hold(DropReason.ABSORBED);
            // A duplicate of a complete slot: the sum may have been lost on its way.
            (_, 0) : send(Outcome.REPEATED);
        }
        // A duplicate of an incomplete slot: there is nothing to tell yet.
        const default_action = hold(DropReason.DUPLICATE);
    }

    apply {
        if (meta.fresh == 1) {
            heard = 0;
        } else {
            slot_heard.read(heard, meta.index);
        }
        slot_heard.write(meta.index, heard | meta.child);
        meta.seen = heard & meta.child;
        meta.missing = ~heard & meta.siblings;
        progress.apply();
    }
}

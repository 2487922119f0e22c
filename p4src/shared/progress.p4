// Decides from the children that a slot has heard whether a contribution goes on.

control Progress(inout metadata_t meta) {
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
        size = 3;
    }

    action compare() {
        meta.seen = meta.heard & meta.child;
        meta.missing = ~meta.heard & meta.siblings;
    }

    apply {
        compare();
        progress.apply();
    }
}

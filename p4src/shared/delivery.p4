// Sends a sum up or down its lease's tree, from the switch's own address.

control Delivery(inout headers_t hdr, inout metadata_t meta, in port_t ingress_port) {
    // Addresses the packet back to its sender. `parents` and `recipients` override that.
    action turn_around() {
        address_t address = hdr.ipv4.src;
        udp_port_t udp_port = hdr.udp.src;
        hdr.ethernet.dst = hdr.ethernet.src;
        hdr.ethernet.src = meta.own_mac;
        hdr.ipv4.src = hdr.ipv4.dst;
        hdr.ipv4.dst = address;
        hdr.ipv4.identification = 0;
        hdr.ipv4.flags = DONT_FRAGMENT;
        hdr.ipv4.ttl = INITIAL_TTL;
        hdr.udp.src = hdr.udp.dst;
        hdr.udp.dst = udp_port;
        hdr.udp.checksum = 0;  // none
    }

    action to_children() {
        meta.way = Way.DOWN;
        hdr.switchsum.kind = RESULT;
    }

    action to_sender() {
        hdr.switchsum.kind = RESULT;
        meta.egress_port = ingress_port;
    }

    action to_parent() {
        meta.way = Way.UP;
    }

    table direction {
        key = {
            meta.outcome : exact @name("outcome");
            meta.root : exact @name("root");
        }
        actions = { to_children; to_sender; to_parent; }
        const entries = {
            // The root's sum is the result.
            (Outcome.COMPLETED, 1) : to_children();
            // Only the child that asks again has missed it.
            (Outcome.REPEATED, 1) : to_sender();
            // The parent has the result, and this switch only passes it on.
            (Outcome.RELAYED, 0) : to_children();
        }
        // Below the root a sum is partial. Sent again, it makes the root repeat its result.
        const default_action = to_parent();
        size = 3;
    }

    // The lease was revoked after this packet was admitted.
    action revoked() {
        meta.drop_reason = DropReason.ENDED_LEASE;
    }

    action multicast(bit<16> group) {
        meta.group = group;
    }

    table groups {
        key = { hdr.switchsum.lease : exact @name("lease"); }
        actions = { multicast; @defaultonly revoked; }
        const default_action = revoked();
        size = LEASES;
    }

    action address_parent(port_t port, mac_t mac, address_t address, udp_port_t udp_port) {
        meta.egress_port = port;
        hdr.ethernet.dst = mac;
        hdr.ipv4.dst = address;
        hdr.udp.dst = udp_port;
    }

    table parents {
        key = { hdr.switchsum.lease : exact @name("lease"); }
        actions = { address_parent; @defaultonly revoked; }
        const default_action = revoked();
        size = LEASES;
    }

    // Each branch fits one Tofino stage. A longer one would keep the words out of its stages.
    apply {
        if (meta.outcome != Outcome.NONE) {
            turn_around();
            direction.apply();
        }
        if (meta.way == Way.DOWN) {
            groups.apply();
        } else if (meta.way == Way.UP) {
            parents.apply();
        }
    }
}

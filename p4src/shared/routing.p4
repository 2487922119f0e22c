// Forwards ordinary IPv4.

control Routing(inout headers_t hdr, inout metadata_t meta) {
    action forward(port_t port, mac_t own_mac, mac_t mac) {
        meta.egress_port = port;
        hdr.ethernet.src = own_mac;
        hdr.ethernet.dst = mac;
    }

    // For the switch's own address, which a wider route must not send away.
    action not_served() {
        meta.drop_reason = DropReason.NOT_SERVED;
    }

    action no_route() {
        meta.drop_reason = DropReason.NO_ROUTE;
    }

    table routes {
        key = { hdr.ipv4.dst : lpm @name("prefix"); }
        actions = { forward; not_served; @defaultonly no_route; }
        const default_action = no_route();
        size = ROUTES;
    }

    // Hosts take results from this switch's address, so nobody else may send from it.
    table own_source {
        key = { hdr.ipv4.src : exact @name("address"); }
        actions = { NoAction; }
        size = 1;
    }

    apply {
        switch (routes.apply().action_run) {
            forward: {
                if (own_source.apply().hit) {
                    meta.drop_reason = DropReason.FOREIGN_SENDER;
                } else if (hdr.ipv4.ttl > 1) {
                    hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
                } else {
                    meta.drop_reason = DropReason.TTL_EXPIRED;
                }
            }
        }
    }
}

// Forwards ordinary IPv4.

control Routing(inout headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    action forward(port_t port, mac_t own_mac, mac_t mac) {
        std.egress_spec = port;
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

    apply {
        switch (routes.apply().action_run) {
            forward: {
                if (hdr.ipv4.ttl > 1) {
                    hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
                } else {
                    meta.drop_reason = DropReason.TTL_EXPIRED;
                }
            }
        }
    }
}

// Answers ARP with the switch's own MAC, for itself and for every address that it can route to.

control Arp(inout headers_t hdr, inout metadata_t meta, in port_t ingress_port) {
    action own_target(mac_t own_mac) {
        meta.own_mac = own_mac;
    }

    action routed_target(port_t port, mac_t own_mac) {
        meta.own_mac = own_mac;
        meta.egress_port = port;
    }

    action ignore() {
        meta.drop_reason = DropReason.UNANSWERED_ARP;
    }

    table arp_targets {
        key = { hdr.arp.target_address : lpm @name("prefix"); }
        actions = { own_target; routed_target; @defaultonly ignore; }
        const default_action = ignore();
        size = ROUTES;
    }

    action reply() {
        address_t target = hdr.arp.target_address;
        hdr.ethernet.dst = hdr.arp.sender_mac;
        hdr.ethernet.src = meta.own_mac;
        hdr.arp.operation = ARP_REPLY;
        hdr.arp.target_mac = hdr.arp.sender_mac;
        hdr.arp.target_address = hdr.arp.sender_address;
        hdr.arp.sender_mac = meta.own_mac;
        hdr.arp.sender_address = target;
        meta.egress_port = ingress_port;
    }

    apply {
        // In two tests, since Tofino compares four bytes at a time.
        if (!hdr.arp.isValid() || hdr.arp.operation != ARP_REQUEST) {
            ignore();
        } else if (hdr.arp.hardware_type != ARP_ETHERNET
                   || hdr.arp.protocol_type != ETHERTYPE_IPV4) {
            ignore();
        } else {
            switch (arp_targets.apply().action_run) {
                own_target: { reply(); }
                routed_target: {
                    // A target on the asker's own link answers for itself. It may be the asker,
                    // which would take a reply for an address conflict.
                    if (meta.egress_port == ingress_port) {
                        ignore();
                    } else {
                        reply();
                    }
                }
            }
        }
    }
}

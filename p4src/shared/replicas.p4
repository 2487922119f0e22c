// Addresses each copy of a multicast result to its child. Copies are told apart by instance,
// which counts from 1, since several children can share a port.

control Replicas(inout headers_t hdr, inout metadata_t meta, in bit<16> instance) {
    action address_child(mac_t mac, address_t address, udp_port_t udp_port) {
        hdr.ethernet.dst = mac;
        hdr.ipv4.dst = address;
        hdr.udp.dst = udp_port;
    }

    // The lease was revoked while this copy was queued.
    action no_recipient() {
        meta.drop_reason = DropReason.ENDED_LEASE;
    }

    table recipients {
        key = {
            hdr.switchsum.lease : exact @name("lease");
            instance : exact @name("instance");
        }
        actions = { address_child; @defaultonly no_recipient; }
        const default_action = no_recipient();
        size = SENDERS;
    }

    apply {
        recipients.apply();
    }
}

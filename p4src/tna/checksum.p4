// The IPv4 header checksum. The ingress parser verifies it, and this egress deparser updates it.

control UpdateIpv4(packet_out packet, inout headers_t hdr, in metadata_t meta,
                   in egress_intrinsic_metadata_for_deparser_t deparser) {
    Checksum() ipv4_checksum;

    apply {
        hdr.ipv4.checksum = ipv4_checksum.update(IPV4_FIELDS);
        packet.emit(hdr.ethernet);
        packet.emit(hdr.ipv4);
        packet.emit(hdr.udp);
        packet.emit(hdr.switchsum);
    }
}

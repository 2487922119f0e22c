// As in ../v1model/parser.p4, any datagram of an aggregation packet's size is parsed as one.

parser SwitchParser(packet_in packet, out headers_t hdr, out metadata_t meta,
                    out ingress_intrinsic_metadata_t intrinsic) {
    Checksum() ipv4_checksum;

    state start {
        packet.extract(intrinsic);
        packet.advance(PORT_METADATA_SIZE);
        // Tofino does not clear metadata. The other fields are written before they are read.
        meta.drop_reason = DropReason.NONE;
        meta.outcome = Outcome.NONE;
        meta.way = Way.NONE;
        meta.egress_port = 0;
        meta.group = 0;
        meta.sender = Sender.NONE;
        meta.room = 0;
        meta.root = 0;
        meta.stale = false;
        meta.heard = 0;
        meta.treatment = Treatment.NONE;
        transition parse_ethernet;
    }

    state parse_ethernet {
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ethertype) {
            ETHERTYPE_IPV4: parse_ipv4;
            ETHERTYPE_ARP: parse_arp;
            default: accept;
        }
    }

    state parse_arp {
        packet.extract(hdr.arp);
        transition accept;
    }

    state parse_ipv4 {
        packet.extract(hdr.ipv4);
        ipv4_checksum.add(hdr.ipv4);
        meta.bad_checksum = ipv4_checksum.verify();
        transition select(hdr.ipv4.fragment_offset, hdr.ipv4.protocol) {
            (0, PROTOCOL_UDP): parse_udp;
            default: not_udp;
        }
    }

    state not_udp {
        meta.udp_port = 0;
        transition accept;
    }

    // The parser matches on four bytes at a time, so the two lengths take a state each.
    state parse_udp {
        packet.extract(hdr.udp);
        meta.udp_port = hdr.udp.dst;
        transition select(hdr.udp.length) {
            UDP_LENGTH: check_length;
            default: accept;
        }
    }

    state check_length {
        transition select(hdr.ipv4.length) {
            IPV4_LENGTH: parse_switchsum;
            default: accept;
        }
    }

    state parse_switchsum {
        packet.extract(hdr.switchsum);
        packet.extract(hdr.words);
        transition accept;
    }
}

control SwitchDeparser(packet_out packet, inout headers_t hdr, in metadata_t meta,
                       in ingress_intrinsic_metadata_for_deparser_t deparser) {
    apply {
        packet.emit(hdr);
    }
}

// Egress addresses a result's copies, so it leaves the words unparsed.
parser ReplicaParser(packet_in packet, out headers_t hdr, out metadata_t meta,
                     out egress_intrinsic_metadata_t intrinsic) {
    state start {
        packet.extract(intrinsic);
        meta.drop_reason = DropReason.NONE;
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ethertype) {
            ETHERTYPE_IPV4: parse_ipv4;
            default: accept;
        }
    }

    state parse_ipv4 {
        packet.extract(hdr.ipv4);
        transition select(intrinsic.egress_rid) {
            0: accept;
            default: parse_result;
        }
    }

    state parse_result {
        packet.extract(hdr.udp);
        packet.extract(hdr.switchsum);
        transition accept;
    }
}

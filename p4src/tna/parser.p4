// As in ../v1model/parser.p4, any datagram of an aggregation packet's size is parsed as one.

struct tna_metadata_t {
    metadata_t common;
    bool multicast;       // in ingress
    bit<16> payload_sum;  // in egress; see checksum.p4
}

parser SwitchParser(packet_in packet, out headers_t hdr, out tna_metadata_t meta,
                    out ingress_intrinsic_metadata_t intrinsic) {
    Checksum() ipv4_checksum;

    state start {
        packet.extract(intrinsic);
        packet.advance(PORT_METADATA_SIZE);
        // Tofino does not clear metadata. The other fields are written before they are read.
        meta.common.drop_reason = DropReason.NONE;
        meta.common.outcome = Outcome.NONE;
        meta.common.way = Way.NONE;
        meta.common.egress_port = 0;
        meta.common.group = 0;
        meta.common.sender = Sender.NONE;
        meta.common.room = 0;
        meta.common.root = 0;
        meta.common.stale = false;
        meta.common.heard = 0;
        meta.common.treatment = Treatment.NONE;
        meta.multicast = false;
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
        meta.common.bad_checksum = ipv4_checksum.verify();
        transition select(hdr.ipv4.fragment_offset, hdr.ipv4.protocol) {
            (0, PROTOCOL_UDP): parse_udp;
            default: not_udp;
        }
    }

    state not_udp {
        meta.common.udp_port = 0;
        transition accept;
    }

    // The parser matches on four bytes at a time, so the two lengths take a state each.
    state parse_udp {
        packet.extract(hdr.udp);
        meta.common.udp_port = hdr.udp.dst;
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

// Egress addresses a result's copies, so it leaves the words unparsed.
parser ReplicaParser(packet_in packet, out headers_t hdr, out tna_metadata_t meta,
                     out egress_intrinsic_metadata_t intrinsic) {
    state start {
        packet.extract(intrinsic);
        meta.common.drop_reason = DropReason.NONE;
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

/*
 * switchsum for v1model: sums packets from a lease's children, and routes IPv4 beside them.
 *
 *    Ethernet / IPv4 / UDP to the switch's own address and port /
 *
 *    0               8               16                              32
 *    +---------------+---------------+-------------------------------+
 *    |    version    |     kind      |             slot              |
 *    +---------------+---------------+-------------------------------+
 *    |                             lease                             |
 *    +---------------------------------------------------------------+
 *    |                             round                             |
 *    +-------------------------------+-------------------------------+
 *    |           exponent            |           reserved            |
 *    +-------------------------------+-------------------------------+
 *    :                     WORDS words of 32 bits                    :
 *    +---------------------------------------------------------------+
 *
 * A contribution is admitted, claims its slot, is marked in the slot's bitmap and is added to
 * the slot's words. The one that fills the bitmap leaves with the sum: from the root to all
 * children as a result, from any other switch to its parent as a contribution. Results from the
 * parent are passed down. Each register is visited once a packet, as Tofino demands.
 *
 * docs/protocol.md has the rules and their reasons.
 */

#include <core.p4>
#include <v1model.p4>

#include "../shared/sizes.p4"
#include "../shared/headers.p4"
#include "../shared/drop_reasons.p4"
#include "../shared/metadata.p4"

#include "parser.p4"
#include "checksum.p4"
#include "admission.p4"
#include "claim.p4"
#include "bitmap.p4"
#include "sum.p4"
#include "delivery.p4"
#include "replicas.p4"
#include "routing.p4"
#include "arp.p4"
#include "drops.p4"

control SwitchIngress(inout headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    Admission() admission;
    Claim() claim;
    Bitmap() bitmap;
    Sum() sum;
    Delivery() delivery;
    Routing() routing;
    Arp() arp;
    Drops() ingress_drops;

    action serve(mac_t own_mac) {
        meta.own_mac = own_mac;
    }

    // Where this switch aggregates. Packets for other switches miss, and are routed.
    table endpoint {
        key = {
            hdr.ipv4.dst : exact @name("address");
            meta.udp_port : exact @name("udp_port");
        }
        actions = { serve; @defaultonly NoAction; }
        const default_action = NoAction();
        size = 1;
    }

    apply {
        if (hdr.ethernet.ethertype == ETHERTYPE_ARP) {
            arp.apply(hdr, meta, std);
        } else if (hdr.ethernet.ethertype != ETHERTYPE_IPV4) {
            meta.drop_reason = DropReason.UNKNOWN_ETHERTYPE;
        } else if (!hdr.ipv4.isValid() || hdr.ipv4.version != 4 || hdr.ipv4.ihl != 5
                   || std.checksum_error == 1) {
            meta.drop_reason = DropReason.BAD_IPV4;
        } else if (endpoint.apply().hit) {
            admission.apply(hdr, meta, std);
            if (meta.child != 0) {
                claim.apply(hdr, meta);
                if (meta.drop_reason == DropReason.NONE) {
                    bitmap.apply(meta);
                    sum.apply(hdr, meta);
                }
            }
            if (meta.outcome != Outcome.NONE) {
                delivery.apply(hdr, meta, std);
            }
        } else {
            routing.apply(hdr, meta, std);
        }
        ingress_drops.apply(meta, std);
    }
}

control SwitchEgress(inout headers_t hdr, inout metadata_t meta, inout standard_metadata_t std) {
    Replicas() replicas;
    Drops() egress_drops;

    apply {
        if (std.egress_rid != 0) {
            replicas.apply(hdr, meta, std);
            egress_drops.apply(meta, std);
        }
    }
}

V1Switch(SwitchParser(), VerifyIpv4(), SwitchIngress(), SwitchEgress(), UpdateIpv4(),
         SwitchDeparser()) main;

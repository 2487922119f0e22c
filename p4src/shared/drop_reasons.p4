// Why a packet went no further. The value is its index in the drop counters.

enum bit<8> DropReason {
    NONE = 0,
    ABSORBED = 1,            // not a fault: counted in its slot, which waits for other children
    DUPLICATE = 2,           // already counted, and the slot is not complete
    STALE_ROUND = 3,         // the slot has moved on to a later round
    SLOT_TAKEN = 4,          // the slot has moved on to a higher lease
    ENDED_LEASE = 5,         // no such lease on this switch
    FOREIGN_SENDER = 6,      // not from a child or the parent, or from this switch's own address
    SLOT_OUT_OF_RANGE = 7,   // beyond the lease's last slot
    WRONG_LENGTH = 8,        // truncated, or not this profile's number of words
    WRONG_VERSION = 9,
    WRONG_KIND = 10,
    NOT_SERVED = 11,         // for the switch's address, but not for its UDP port
    NO_ROUTE = 12,
    TTL_EXPIRED = 13,
    BAD_IPV4 = 14,           // a short header, a wrong checksum or version, or options
    UNANSWERED_ARP = 15,
    UNKNOWN_ETHERTYPE = 16
}

#define DROP_REASONS 17

// What the controls tell each other about a packet.

typedef bit<32> bitmap_t;  // one bit for each child of a lease

// Why an aggregation packet leaves the switch.
enum bit<8> Outcome {
    NONE = 0,
    COMPLETED = 1,  // it was the last contribution, and now carries the slot's sum
    REPEATED = 2,   // it was a duplicate of a complete slot, and now carries the slot's sum
    RELAYED = 3     // it is a result from the parent
}

struct metadata_t {
    DropReason drop_reason;
    Outcome outcome;
    udp_port_t udp_port;  // the destination port, or 0 if the packet is not UDP
    mac_t own_mac;

    // From admission.
    bit<32> index;      // of the slot in the registers
    bitmap_t child;     // the sender's bit
    bitmap_t siblings;  // the bits of the lease's other children
    bit<1> root;        // the lease has no parent

    // From the slot.
    bit<1> fresh;      // the packet opens a new lease or round there
    bitmap_t seen;     // not zero if the sender had been heard before
    bitmap_t missing;  // the siblings not heard yet
}

"""Why a switch dropped a packet: the names behind the indices of its drop counters."""

from enum import IntEnum

# Both are indexed by reason, and a switch's count is their sum.
COUNTERS = ("ingress_drops.by_reason", "egress_drops.by_reason")


class DropReason(IntEnum):
    """Mirrors shared/drop_reasons.p4, which explains each."""

    ABSORBED = 1
    DUPLICATE = 2
    STALE_ROUND = 3
    SLOT_TAKEN = 4
    ENDED_LEASE = 5
    FOREIGN_SENDER = 6
    SLOT_OUT_OF_RANGE = 7
    WRONG_LENGTH = 8
    WRONG_VERSION = 9
    WRONG_KIND = 10
    NOT_SERVED = 11
    NO_ROUTE = 12
    TTL_EXPIRED = 13
    BAD_IPV4 = 14
    UNANSWERED_ARP = 15
    UNKNOWN_ETHERTYPE = 16

"""What a job could expect of the aggregation servers, if it had them to itself."""

import dataclasses
import statistics
from collections.abc import Set

from controlplane.scheduling.model import Fabric, Grant, Group, GroupKey, Member, Rates, Terms
from controlplane.scheduling.servers import share_servers

_USUAL_SIZES = (3, 4, 8, 16)


def forecasts(fabric: Fabric, healthy: Set[str], terms: Terms, rates: Rates) -> dict[int, Grant]:
    """By the number of hosts: all those of the topology, or else some usual numbers."""
    if not fabric.servers:
        return {}
    known = list(fabric.host_at)[: fabric.fan_in]
    cards = [rates.nominal[server] for server in fabric.servers if server in rates.nominal]
    found = {}
    for hosts in [known] if known[1:] else [list(map(str, range(n))) for n in _USUAL_SIZES]:
        group = Group(GroupKey("", ""), tuple(Member(host, host, 0) for host in hosts))
        typical = {frozenset(hosts): statistics.median(rates.hosts.values())} if rates.hosts else {}
        guess = dataclasses.replace(rates, hosts={**typical, **rates.hosts}, learning=False)
        if cards and not rates.declared:  # the hosts' cards are likely as the servers'
            nominal = dict.fromkeys(hosts, min(cards)) | dict(rates.nominal)
            guess = dataclasses.replace(guess, nominal=nominal)
        grants = share_servers(fabric, healthy, [group], {}, {}, terms, guess)
        found[len(hosts)] = grants[group.key]
    return found

"""The agent's counters as Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hostagent.service import GroupService


class GroupCollector(Collector):
    """A group's series end with it, so a job's name does not pile up."""

    def __init__(self, groups: Callable[[], Iterable[GroupService]]) -> None:
        self._groups = groups

    def collect(self) -> Iterator[Metric]:
        labels = ["job", "group"]
        sent = CounterMetricFamily("switchsum_sent_bytes", "By path.", labels=[*labels, "path"])
        again = CounterMetricFamily("switchsum_retransmits", "Packets sent again.", labels=labels)
        ended = CounterMetricFamily("switchsum_collectives", "Those that ended.", labels=labels)
        groups = GaugeMetricFamily("switchsum_groups", "Groups on each path.", labels=["path"])
        paths = Counter(switch=0, peer=0)
        for group in self._groups():
            now, key = group.activity.read(), [group.job, group.name]
            for path in "switch", "peer", "gossip":
                sent.add_metric([*key, path], getattr(now, f"{path}_bytes"))
            again.add_metric(key, now.retransmits)
            ended.add_metric(key, now.collectives)
            paths[now.path or "peer"] += 1
        for path, count in paths.items():
            groups.add_metric([path], count)
        yield from (sent, again, ended, groups)

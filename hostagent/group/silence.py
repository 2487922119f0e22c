"""Which of a group's other hosts have stopped answering, and what the user is told of that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

from hostagent.group.layout import Layout

SILENCE_SECONDS = 4.0  # for which a host has owed a sign of life, to be called silent
_TOGETHER = 0.75  # of that time. Hosts that have owed one for so long are named in the same line.


class Silences:
    """It belongs to the event loop, and reads no clock. Any thread may read `since` and `last`."""

    def __init__(self, layout: Layout, say: Callable[[str], None]) -> None:
        self._layout, self._say = layout, say
        self.since: dict[int, float] = {}  # for each silent host; replaced, and never changed
        self.last = 0.0  # when a host was last found silent
        self._announced: set[int] = set()

    def update(self, owing: Mapping[int, float], now: float, awake: float) -> None:
        """`owing` says since when each host has owed a sign of life.

        Time before `awake` does not count against a host, since this process stood still.
        """
        silent = {host: since for host, since in self.since.items() if owing.get(host) == since}
        if back := self._announced - silent.keys():
            self._announced -= back
            self._say(f"{self._name(back)} {'are' if len(back) > 1 else 'is'} back")
        owed = {h: now - max(since, awake) for h, since in owing.items() if h not in silent}
        if max(owed.values(), default=0.0) > SILENCE_SECONDS:
            new = {host for host in owed if owed[host] > _TOGETHER * SILENCE_SECONDS}
            silent |= {host: owing[host] for host in new}
            if silent.keys() >= set(range(self._layout.index)):  # the first that is left speaks
                self._announced |= new
                self._say(
                    f"{self._name(new)} {'have' if len(new) > 1 else 'has'} been silent for "
                    f"{SILENCE_SECONDS:g} s; {self._layout.here} waits until the group's timeout"
                )
        self.since, self.last = silent, now if silent else self.last

    def forget(self, host: int) -> None:
        """It will not be back."""
        self.since = {other: since for other, since in self.since.items() if other != host}
        self._announced.discard(host)

    def _name(self, hosts: set[int]) -> str:
        """Without ranks, so that all of a job's groups give the same line."""
        everyone = Counter(host.name for host in self._layout.hosts)
        names = [
            host.name if everyone[host.name] == 1 else f"{host.name} ({host.ends[0][0]})"
            for host in map(self._layout.hosts.__getitem__, sorted(hosts))
        ]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        return f"host{'s' * (len(names) > 1)} {', '.join(names[:8])}{more}"

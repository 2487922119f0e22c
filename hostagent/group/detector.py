"""Who in a group is alive, who is waited for, and where the group ends.

A slow rank and a dead switch both sound like silence to the packet engine. Heartbeats between the
agents tell them apart.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from hostagent.collectives.tensor import Bytes
from hostagent.group.layout import GroupError, Layout
from hostagent.ipc import messages
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.messages import Submit
from hostagent.transport.connection import Tag
from hostagent.transport.mesh import Kind, Mesh, Streams

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 4.0  # after which an agent counts as dead


@dataclass(frozen=True)
class End:
    """No collective from number `at` on can finish. Those before it still do."""

    at: int
    cause: str
    death: bool  # somebody vanished, so what the ranks have left to Gloo may be stuck too


class FailureDetector:
    def __init__(self, layout: Layout, links: dict[int, RankConnection], streams: Streams) -> None:
        self._layout, self._links = layout, links
        self.mesh = Mesh(streams, self.check)
        self.mesh.handlers.update({Kind.BEAT: self._on_beat, Kind.END: self._on_end})
        self.collective = 0  # the number of the current one; all before it have finished here
        self.submits: dict[int, Submit] = {}  # of the current one, by local rank
        self.since = time.monotonic()  # when the first of those came
        # When a switch last returned a sum. That shows every host alive, and saves the heartbeats.
        self.summed = 0.0
        self.end: End | None = None
        # What each host last said: its current collective, and the ranks that it waits for.
        self._beats = {host: (0, layout.ranks[host]) for host in layout.others}
        self._unended = set(layout.others)  # hosts that may still need a result from here
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._watcher: threading.Thread | None = None

    def start(self, on_beat: Callable[[], None]) -> None:
        self.mesh.start(self._on_lost)
        self._watcher = threading.Thread(target=self._watch, args=(on_beat,), daemon=True)
        self._watcher.start()

    def check(self) -> None:
        """Raise if the current collective cannot finish."""
        if self.end is not None and self.end.at <= self.collective:
            raise GroupError(self.end.cause)

    def advance(self, count: int = 1) -> None:
        self.submits = {}
        self.collective += count

    def absent(self) -> list[int]:
        """The ranks that are not known to have given their part of the current collective."""
        ranks = self._absent_here()
        for host, (collective, waited_for) in self._beats.items():
            if collective <= self.collective:
                ranks += waited_for if collective == self.collective else self._layout.ranks[host]
        return sorted(ranks)

    def all_have(self, collective: int) -> bool:
        return all(current > collective for current, _ in self._beats.values())

    def stop(self, cause: str, *, death: bool = False, at: int | None = None) -> None:
        """End the group, by default at the current collective. The first cause stands."""
        with self._lock:
            end = End(self.collective if at is None else at, cause, death)
            if self.end is None or self.collective < self.end.at > end.at:
                self.end = end
        if self.end.at <= self.collective:
            for link in self._links.values():
                link.stop_reading()
        self._wake.set()

    def rank_left(self, rank: int, said_goodbye: bool) -> None:
        how = "has left the group" if said_goodbye else "was killed, or exited abruptly"
        self.stop(f"{self._layout.name([rank])} {how}", death=not said_goodbye)

    def close(self) -> None:
        """After `stop`: stay until no other host can need a result from this one."""
        self._wake.set()
        if self._watcher is not None:
            self._watcher.join()
        self.mesh.close(patience=1.0)

    def _absent_here(self) -> list[int]:
        def given(rank: int) -> bool:
            submit = submits.get(rank)
            buffer = submit and submit.blocks and self._links[rank].buffers.get(submit.buffer)
            return submit is not None and (not buffer or buffer.filled[0] >= submit.blocks)

        submits = self.submits
        return [rank for rank in self._layout.local if not given(rank)]

    def _watch(self, on_beat: Callable[[], None]) -> None:
        awake = last = time.monotonic()
        peers, told = self.mesh.peers, False
        while not told or self._unended:
            self._wake.clear()
            now = time.monotonic()
            if now - last > SILENCE_SECONDS / 2:
                awake = now  # it was this process that stood still
            last = now
            if (end := self.end) is None or end.at > self.collective:
                self._watch_ranks(now)
            elif not told:
                body = memoryview(json.dumps([end.cause, end.death]).encode())
                for peer in peers.values():
                    peer.send(Tag(Kind.END, end.at), body, wait=False)
                told = True
            tag, absent = Tag(Kind.BEAT, self.collective), self._absent_here()
            body = memoryview(json.dumps(absent).encode())
            for host, peer in peers.items() if told or now > self.summed + BEAT_SECONDS else ():
                if now - max(peer.heard, awake, self.summed) > SILENCE_SECONDS:
                    self._on_lost(host, f"has been silent for {SILENCE_SECONDS:g} s")
                peer.pulse(tag, body)
            on_beat()
            if not told or self._unended:
                self._wake.wait(BEAT_SECONDS if self.submits else 2 * BEAT_SECONDS)

    def _watch_ranks(self, now: float) -> None:
        submits, waited = self.submits, now - max(self.since, self.summed)
        for rank, link in self._links.items():
            if rank in submits:  # the others are being read, which shows how they left
                link.send(messages.PULSE, optional=True)
                if link.hung_up() and submits is self.submits:
                    self.rank_left(rank, said_goodbye=False)
        timeout = min((submit.timeout for submit in list(submits.values())), default=waited)
        if waited > max(timeout, 3 * BEAT_SECONDS) and submits and (absent := self.absent()):
            name = self._layout.name(absent)
            self.stop(
                f"{name} sent nothing for {timeout:g} s; the agent there is alive, so the process "
                "is stuck or slow"
            )

    def _on_beat(self, host: int, tag: Tag, body: Bytes) -> bool:
        if tag.collective >= self._beats[host][0]:  # a route that comes back brings old ones
            self._beats[host] = tag.collective, json.loads(body.tobytes())
        return True

    def _on_end(self, host: int, tag: Tag, body: Bytes) -> bool:
        cause, death = json.loads(body.tobytes())
        self._unended.discard(host)
        self.stop(str(cause), death=bool(death), at=tag.collective)
        return True

    def _on_lost(self, host: int, how: str = "was killed, or its connection broke") -> None:
        if host in self._unended or (self.end is not None and self.end.at > self.collective):
            self._unended.discard(host)
            name = self._layout.name(self._layout.ranks[host])
            self.stop(f"the agent of {name} {how}", death=True)
        self.mesh.peers[host].cut()

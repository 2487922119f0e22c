"""Who in a group is alive, who is waited for, and where the group ends.

A slow rank and a dead switch both sound like silence to the packet engine. Heartbeats between the
agents tell them apart.
"""

from __future__ import annotations

import json
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hostagent import threads
from hostagent.group.layout import GroupError, Layout
from hostagent.group.requests import Contribution, RequestQueue
from hostagent.ipc.connection import RankConnection, RankGone
from hostagent.ipc.messages import Cause
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Kind, Mesh, Streams

BEAT_SECONDS = 0.25
SILENCE_SECONDS = 4.0  # after which an agent counts as dead


@dataclass(frozen=True)
class End:
    """No collective from number `at` on can finish. Those before it still do."""

    at: int
    cause: Cause
    text: str


class FailureDetector:
    """Its own thread sends the heartbeats and watches the ranks. Any thread may stop the group."""

    def __init__(
        self,
        layout: Layout,
        ranks: Mapping[int, RankConnection],
        requests: RequestQueue,
        streams: Streams,
    ) -> None:
        self._layout, self._requests = layout, requests
        self._present = dict(ranks)  # the local ranks that have not hung up
        self.mesh = Mesh(streams, self.check)
        self.mesh.handlers.update({Kind.BEAT: self._on_beat, Kind.END: self._on_end})
        self.end: End | None = None
        # What each host last said: its current collective, and the ranks that it waits for.
        self._beats = {host: (0, layout.ranks[host]) for host in layout.others}
        self._unended = set(layout.others)  # hosts that may still need a result from here
        self._waiting = (-1, 0.0)  # a collective that a local rank has called, and since when
        self._lock = threading.Lock()  # guards `end` and `_alarm`
        self._alarm: int | None = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._watcher: threading.Thread | None = None

    @property
    def ended(self) -> End | None:
        """The end, once the group has got there."""
        end = self.end
        return end if end is not None and end.at <= self._requests.number else None

    def start(self, on_beat: Callable[[], None]) -> None:
        self.mesh.start(self._on_lost, self.fail)
        self._watcher = threads.start("heartbeats", lambda: self._watch(on_beat), self.fail)

    def check(self) -> None:
        """Raise if the current collective cannot finish."""
        if (end := self.ended) is not None:
            raise GroupError(end.text)

    def absent(self) -> list[int]:
        """The ranks that are not known to have given their part of the current collective."""
        ranks, number = self._absent_here(), self._requests.number
        for host, (theirs, waited_for) in self._beats.items():
            if theirs <= number:
                ranks += waited_for if theirs == number else self._layout.ranks[host]
        return sorted(ranks)

    def stop(self, text: str, cause: Cause = Cause.FAULT, at: int | None = None) -> None:
        """End the group, by default at the first collective without a result.

        The first cause stands, unless a later one ends the group sooner.
        """
        with self._lock:
            end = End(self._requests.answered if at is None else at, cause, text)
            if self.end is None or self._requests.number < self.end.at > end.at:
                self.end = end
            if self._alarm is not None:
                os.eventfd_write(self._alarm, 1)
        self._requests.interrupt()

    def fail(self, error: Exception) -> None:
        self.stop(f"the agent on {self._layout.here} failed: {error!r}", at=self._requests.number)

    def close(self) -> None:
        """After `stop`: stay until no other host can need a result from this one."""
        if self._watcher is not None:
            self._watcher.join()
        self.mesh.close(patience=1.0)
        with self._lock:
            if self._alarm is not None:
                os.close(self._alarm)
            self._alarm = None

    def _absent_here(self) -> list[int]:
        given = self._requests.contributions()
        return [rank for rank in given if given[rank] != Contribution.WHOLE]

    def _watch(self, on_beat: Callable[[], None]) -> None:
        awake = last = time.monotonic()
        requests, peers, told = self._requests, self.mesh.peers, False
        while not told or self._unended:
            now = time.monotonic()
            if now - last > SILENCE_SECONDS / 2:
                awake = now  # it was this process that stood still
            last, called = now, False
            if (end := self.ended) is None:
                called = self._check_timeout(now)
            elif not told:
                body = memoryview(json.dumps([end.cause, end.text]).encode())
                for peer in peers.values():
                    peer.send(Tag(Kind.END, end.at), body, wait=False)
                told = True
            tag, summed = Tag(Kind.BEAT, requests.number), requests.summed_at
            body = memoryview(json.dumps(self._absent_here()).encode())
            # A sum from the switch shows that every host is alive, and stands in for heartbeats.
            for host, peer in peers.items() if told or now > summed + BEAT_SECONDS else ():
                if now - max(peer.heard, awake, summed) > SILENCE_SECONDS:
                    self._on_lost(host, f"has been silent for {SILENCE_SECONDS:g} s")
                peer.pulse(tag, body)
            requests.pulse(min([tag.collective, *(number for number, _ in self._beats.values())]))
            on_beat()
            if not told or self._unended:
                self._sleep(BEAT_SECONDS if called else 2 * BEAT_SECONDS)

    def _sleep(self, seconds: float) -> None:
        """Until the group is stopped, a rank hangs up, or that time has passed."""
        assert self._alarm is not None
        poll, by_socket = select.poll(), {c.fileno(): rank for rank, c in self._present.items()}
        for descriptor in self._alarm, *by_socket:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(1000 * seconds):
            if descriptor == self._alarm:
                os.eventfd_read(descriptor)
            else:
                self._hear_last(by_socket[descriptor])

    def _hear_last(self, rank: int) -> None:
        """Once the group has formed, a rank has nothing to say on its socket but goodbye."""
        name = self._layout.name([rank])
        try:
            self._present.pop(rank).receive_any()
            raise ValueError("a message came out of turn")
        except ValueError as error:
            self.stop(f"the agent refused {name}: {error}")
        except RankGone as gone:
            if gone.said_goodbye:
                self.stop(f"{name} has left the group", Cause.LEFT)
            else:
                self.stop(f"{name} was killed, or exited abruptly", Cause.DEATH)

    def _check_timeout(self, now: float) -> bool:
        """Return whether a local rank has called the current collective."""
        requests, number = self._requests, self._requests.number
        given = requests.contributions()
        timeouts = [requests.timeout(rank) for rank in given if given[rank] != Contribution.NONE]
        if not timeouts:
            return False
        if self._waiting[0] != number:
            self._waiting = number, now
        waited, timeout = now - max(self._waiting[1], requests.summed_at), min(timeouts)
        absent = self.absent() if waited > max(timeout, 3 * BEAT_SECONDS) else []
        if absent and requests.number == number:
            self.stop(
                f"{self._layout.name(absent)} sent nothing for {timeout:g} s; the agent there is "
                "alive, so the process is stuck or slow",
                at=number,
            )
        return True

    def _on_beat(self, host: int, tag: Tag, body: Bytes) -> bool:
        if tag.collective >= self._beats[host][0]:  # a route that comes back brings old ones
            self._beats[host] = tag.collective, json.loads(body.tobytes())
        return True

    def _on_end(self, host: int, tag: Tag, body: Bytes) -> bool:
        cause, text = json.loads(body.tobytes())
        self._unended.discard(host)
        self.stop(str(text), Cause(cause), at=tag.collective)
        return True

    def _on_lost(self, host: int, how: str = "was killed, or its connection broke") -> None:
        if host in self._unended or (self.end is not None and self.ended is None):
            self._unended.discard(host)
            name = self._layout.name(self._layout.ranks[host])
            self.stop(f"the agent of {name} {how}", Cause.DEATH, at=self._requests.number)
        self.mesh.peers[host].cut()

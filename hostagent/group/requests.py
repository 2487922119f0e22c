"""Reads the local ranks' collectives in order, and answers them."""

from __future__ import annotations

import itertools
import select
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from hostagent.collectives import small
from hostagent.collectives.collective import Collective
from hostagent.collectives.tensor import Part, Tensor
from hostagent.group.detector import FailureDetector
from hostagent.group.layout import GroupError, Layout
from hostagent.ipc import messages
from hostagent.ipc.connection import RankConnection, RankGone
from hostagent.ipc.messages import Submit

_PROGRESS_BLOCKS = 512
_MOST_FOLLOWERS = 31
_MOST_JOINED_BLOCKS = 1 << 20


class RequestQueue:
    def __init__(
        self,
        layout: Layout,
        links: dict[int, RankConnection],
        detector: FailureDetector,
        counters: Callable[[], tuple[int, int, int, int]],
    ) -> None:
        self._layout, self._links, self._detector, self._counters = (
            layout,
            links,
            detector,
            counters,
        )
        self._queues: dict[int, deque[Submit]] = {rank: deque() for rank in layout.local}
        # Gathered payloads come host by host; this is where each rank's lies.
        self._rank_order = np.argsort(np.concatenate(layout.ranks))
        self._answered = self._told = 0  # of the current collective: its parts, and its blocks

    def only_socket(self) -> int | None:
        """The socket of the host's only rank, if its next collective is still in there."""
        if len(self._links) > 1 or any(self._queues.values()):
            return None
        return self._links[self._layout.local[0]].fileno()

    def next(self) -> Collective:
        """Wait until every local rank has submitted its next collective."""
        detector, queues = self._detector, self._queues
        while True:
            if not detector.submits:
                detector.since = time.monotonic()
            detector.submits = {rank: queue[0] for rank, queue in queues.items() if queue}
            detector.check()
            if len(detector.submits) == len(queues):
                break
            self._read([rank for rank, queue in queues.items() if not queue], wait=True)

        submits = list(detector.submits.values())
        first = submits[0]
        if len(submits) > 1:
            self._layout.require_agreement(
                ([r], s.description) for r, s in detector.submits.items()
            )
            if len({(s.blocks, len(s.payload)) for s in submits}) > 1:
                raise GroupError("ranks on one host gave the same description of different sizes")
        payload = b"".join([submit.payload for submit in submits])
        collective = Collective(detector.collective, first.description, payload)
        self._answered = self._told = 0
        if first.blocks:
            average = first.operation == small.AVERAGE
            collective.take(
                Tensor([self._part(0)], self._layout.world, self._layout.local, average)
            )
            collective.followers = self._followers
            collective.progress = self._progress
            collective.wake_ranks = lambda: self._tell(0)
        return collective

    def finish(self, collective: Collective) -> None:
        first, result = self._detector.submits[self._layout.local[0]], b""
        if first.payload:
            rows = np.frombuffer(collective.gathered, small.DTYPES[first.dtype])
            rows = rows.reshape(self._layout.world, -1)[self._rank_order]
            result = small.reduce_rows(rows, first.operation).tobytes()
        count = len(collective.tensor.parts) if collective.tensor else 1
        for queue in self._queues.values():
            for _ in range(count):
                queue.popleft()
        self._detector.advance(count)
        while self._answered < count:
            self._answer_part(result)

    def answer(self, kind: bytes, result: bytes = b"") -> None:
        message = messages.COUNTERS.pack(kind, *self._counters()) + result
        for link in self._links.values():
            link.send(message)

    def _answer_part(self, result: bytes = b"") -> None:
        self.answer(messages.ALSO_DONE if self._answered else messages.DONE, result)
        self._answered += 1

    def _read(self, ranks: list[int], wait: bool) -> bool:
        """Take a message from each of those ranks that has one. Return whether any had."""
        poll, by_socket = select.poll(), {self._links[rank].fileno(): rank for rank in ranks}
        for descriptor in by_socket:
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(None if wait else 0)
        for descriptor, _ in ready:
            rank = by_socket[descriptor]
            try:
                if (submit := self._links[rank].receive_submit()) is not None:
                    self._queues[rank].append(submit)
            except RankGone as closed:
                self._detector.rank_left(rank, closed.said_goodbye)
                self._detector.check()
            except ValueError as error:
                raise GroupError(
                    f"the agent refused {self._layout.name([rank])}: {error}"
                ) from None
        return bool(ready)

    def _part(self, place: int) -> Part:
        submits = {rank: queue[place] for rank, queue in self._queues.items()}
        buffers = [self._links[rank].buffers[submit.buffer] for rank, submit in submits.items()]
        first = submits[self._layout.local[0]]
        return Part(first.description, first.blocks, buffers)

    def _followers(self) -> list[Part]:
        """The sums of the same operation that wait, wholly copied, behind the current one."""
        queues = self._queues
        while self._read([r for r in queues if len(queues[r]) <= _MOST_FOLLOWERS], wait=False):
            pass
        parts: list[Part] = []
        current = queues[self._layout.local[0]][0]
        total = current.blocks
        for submits in itertools.islice(zip(*queues.values(), strict=False), 1, None):
            first = submits[0]
            total += first.blocks
            alike = {(s.description, s.blocks, s.operation) for s in submits}
            if not first.blocks or alike != {(first.description, first.blocks, current.operation)}:
                break
            part = self._part(len(parts) + 1)
            if total > _MOST_JOINED_BLOCKS or any(b.filled[0] < part.count for b in part.buffers):
                break
            parts.append(part)
        return parts

    def _progress(self, tensor: Tensor) -> None:
        """Let the ranks take what is ready. The last part's answer is the collective's end."""
        finished, starts = tensor.finished(), tensor.starts
        while self._answered + 1 < len(starts) and finished >= starts[self._answered + 1]:
            self._answer_part()
            self._told = starts[self._answered]
        if finished >= self._told + _PROGRESS_BLOCKS:
            self._told = finished
            self._tell(finished - starts[self._answered])

    def _tell(self, finished: int) -> None:
        message = messages.COUNT.pack(messages.PROGRESS, finished)
        for link in self._links.values():
            link.send(message, optional=True)

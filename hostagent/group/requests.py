"""Takes the local ranks' collectives in order, and answers them. The work is done in C."""

from __future__ import annotations

import enum
import os
import threading
from collections.abc import Mapping
from typing import Any

from hostagent.engine._native import ffi, lib
from hostagent.engine.engine import Event
from hostagent.group.layout import GroupError, Layout
from hostagent.ipc import shared
from hostagent.ipc.connection import RankConnection
from hostagent.ipc.request import Path
from p4src.protocol import BLOCK_BYTES

_REFUSALS = {
    lib.REFUSAL_MALFORMED: "a request is malformed",
    lib.REFUSAL_UNKNOWN_OPERATION: "the type or the operation is unknown",
    lib.REFUSAL_LARGE_PAYLOAD: f"a small tensor cannot have over {lib.PAYLOAD_BYTES} bytes",
    lib.REFUSAL_LARGE_TENSOR: (
        f"the tensor is larger than the limit of {lib.MOST_BLOCKS * BLOCK_BYTES >> 30} GiB"
    ),
    lib.REFUSAL_OUTSIDE_MEMORY: "the tensor does not fit its shared memory",
    lib.REFUSAL_UNMAPPED: "the agent has no address space left for the tensor (ulimit -v)",
}


class Contribution(enum.IntEnum):
    """How far a rank has come with its part in the current collective."""

    NONE = lib.CONTRIBUTION_NONE
    COPYING = lib.CONTRIBUTION_COPYING
    WHOLE = lib.CONTRIBUTION_WHOLE


class RequestQueue:
    """It belongs to the group's thread. Others may read it, and call the last five methods."""

    def __init__(self, layout: Layout, ranks: Mapping[int, RankConnection]) -> None:
        """It takes over the shared memory that each rank has sent. Raises GroupError."""
        self._layout, self._ranks = layout, ranks
        self._closing = threading.Lock()
        self.native = native = ffi.new("struct requests *")
        native.codec, native.world = layout.codec.native, layout.world
        native.host, native.hosts = layout.index, len(layout.hosts)
        for rank in layout.local:
            try:
                self._add(rank, ranks[rank].take_memory())
            except (ValueError, OSError) as error:
                self.close()
                raise GroupError(f"the agent refused {layout.name([rank])}: {error}") from None

    @property
    def number(self) -> int:
        """Of the current collective. All before it have ended on this host."""
        return int(self.native.number)

    @property
    def answered(self) -> int:
        """Collectives whose result the ranks have. Sums that have joined end one by one."""
        return int(self.native.answered)

    @property
    def path(self) -> Path:
        return Path(self.native.path)

    @property
    def summed_at(self) -> float:
        """When a switch last returned a sum, by `time.monotonic`."""
        return float(self.native.stats.summed_at / 1e9)

    def take(self) -> Event:
        """Wait until every local rank has posted its next collective."""
        return Event(lib.requests_take(self.native))

    def current(self, event: Event) -> Any:
        """The `struct collective` that the event is about, or None. Raises GroupError."""
        layout = self._layout
        if event == Event.REFUSED:
            name = layout.name([layout.local[self.native.refused]])
            raise GroupError(f"the agent refused {name}: {_REFUSALS[self.native.refusal]}")
        if event == Event.DISAGREEMENT:
            layout.require_agreement(([rank], self._description(rank)) for rank in layout.local)
            raise GroupError("ranks on one host gave the same description of different requests")
        if event == Event.NO_MEMORY:
            raise MemoryError
        return self.native.current or None

    def await_input(self, blocks: int) -> bool:
        """Wait a short while at most. Return whether the ranks have written that many blocks."""
        return bool(lib.requests_await_input(self.native, blocks))

    def report(self) -> None:
        """Let the ranks take the blocks that are done."""
        lib.requests_report(self.native)

    def finish(self) -> None:
        lib.requests_finish(self.native)

    def tell(self, rank: int, message: bytes) -> None:
        """Send a message that the rank reads during its current or next collective."""
        self._ranks[rank].send(message, optional=True)
        lib.requests_notify(self.native, self._layout.local.index(rank))

    def close(self) -> None:
        """After the failure detector's threads have ended."""
        with self._closing:
            lib.requests_free(self.native)

    def interrupt(self) -> None:
        """Make the group's thread look around before it takes another collective."""
        with self._closing:
            lib.requests_interrupt(self.native)

    def kept(self, number: int) -> Any:
        """The last `struct collective` that ended here, if it has that number; else None."""
        return lib.requests_kept(self.native, number) or None

    def contributions(self) -> dict[int, Contribution]:
        return {
            rank: Contribution(lib.requests_contribution(self.native, member))
            for member, rank in enumerate(self._layout.local)
        }

    def timeout(self, rank: int) -> float:
        """Of the request that this rank has posted for the current collective."""
        return float(self._posted(rank).timeout)

    def pulse(self, released: int) -> None:
        """Show the ranks that the agent lives. Every host has the results before `released`."""
        lib.requests_pulse(self.native, released)

    def _add(self, rank: int, memory: int) -> None:
        try:
            shared.require_seal(memory)
            if error := lib.requests_add_rank(self.native, rank, memory):
                raise ValueError(f"its queue cannot be mapped: {os.strerror(error)}")
        except BaseException:
            os.close(memory)
            raise

    def _posted(self, rank: int) -> Any:
        queue = self.native.members[self._layout.local.index(rank)].queue
        return queue.slots[self.number % lib.QUEUE_SLOTS].request

    def _description(self, rank: int) -> bytes:
        request = self._posted(rank)
        return bytes(ffi.buffer(request.description)[: request.described])

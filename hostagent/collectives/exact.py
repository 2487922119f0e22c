"""Collectives that gather every rank's exact values: small reductions, and barriers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hostagent.collectives.collective import Collective, Statement
from hostagent.engine._native import ffi, lib
from hostagent.transport.connection import Bytes
from hostagent.transport.mesh import Kind


class ExactReduction(Collective):
    """Once the rows are gathered, by whichever path, C reduces them."""

    def offer(self) -> bytes:
        size = len(self._layout.local) * self._native.payload_bytes
        return bytes(ffi.buffer(self._native.payloads.start, size))

    def holdings(self) -> bytes:
        return self.offer()

    def finish_on_peers(self, statements: Sequence[Statement]) -> None:
        rows = self._rows(clear=True)
        for ranks, said in zip(self._layout.ranks, statements, strict=True):
            rows[ranks] = np.frombuffer(said.body, np.uint8).reshape(len(ranks), rows.shape[1])

    def send_result(self, host: int, holdings: Bytes) -> None:
        self._mesh.send(host, self.tag(Kind.COPY), self._rows(clear=False).tobytes())

    def receive_result(self, host: int) -> None:
        rows = self._rows(clear=True)
        rows[:] = self._mesh.receive(host, self.tag(Kind.COPY)).reshape(rows.shape)

    def _rows(self, clear: bool) -> Bytes:
        hosts, world, size = len(self._layout.hosts), self._layout.world, self._native.payload_bytes
        if clear and not lib.collective_clear_gathered(self._native, hosts, world * size):
            raise MemoryError
        memory = ffi.buffer(lib.collective_gathered(self._native, hosts), world * size)
        return np.frombuffer(memory, np.uint8).reshape(world, size)


class Barrier(ExactReduction):
    """A reduction of no values: it ends when every rank has called it."""

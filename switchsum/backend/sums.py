"""Large sums, which go to the agent through shared memory and on in lanes."""

from __future__ import annotations

import functools
import math
import os
import queue
from collections.abc import Callable

import torch
from torch import Tensor

from hostagent.ipc import request
from hostagent.ipc.queue import Buffer, Call
from hostagent.ipc.request import HEAD_BLOCKS, Kind, Request
from switchsum.backend import gpus
from switchsum.backend.calls import Sides
from switchsum.backend.channel import Channel, HelperThread, Operation
from switchsum.backend.gpus import Copy
from switchsum.backend.tensors import Dense, joined, reals

_CHUNK_VALUES = 1 << 18


class Sum(Operation):
    """Of float32 in main memory, which C copies to and from the buffer while packets flow."""

    def __init__(
        self, description: str, sides: Sides, operation: request.Operation, world: int
    ) -> None:
        source = Dense(tensor := joined(sides.inputs))
        self._target: Dense | None = None
        if sides.output is not None:
            self._target = source if sides.output is tensor else Dense(sides.output)
            ahead = (self._target.memory.address - source.memory.address) / tensor.itemsize
            if sides.first < ahead < tensor.numel():  # results would land on values not yet read
                source = Dense(source.values.clone())
        super().__init__(description, [(self._target or source).tensor])
        self._source, self._operation, self._world = source, operation, world
        self._flat = reals(source.values)
        self._result = reals(self._target.values) if self._target else self._flat[:0]
        self._count, first = len(self._flat), sides.first * (1 + tensor.is_complex())
        self._stretch = first, first + len(self._result)
        self._kind = Kind.SCATTER if sides.scatters else Kind.SUM

    def prepare(self, channel: Channel, timeout: float) -> Call:
        asked = Request(self.description, timeout, self._kind, self._operation, values=self._count)
        return self._call(channel, asked)

    def finish(self, channel: Channel) -> None:
        if self._target is not None:
            self._target.write_back()

    def _call(self, channel: Channel, asked: Request) -> Call:
        result = (self._target or self._source).memory.address
        return Call(asked, (self._source.memory.address, result, *self._stretch))


@functools.cache
def _feeder() -> queue.SimpleQueue[Callable[[], None]]:
    """A thread that copies into buffers. Unlike an executor's, its queue suits signal handlers."""

    def feed() -> None:
        while True:
            jobs.get()()

    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
    HelperThread(target=feed, name="switchsum-feed", daemon=True).start()
    return jobs


os.register_at_fork(after_in_child=_feeder.cache_clear)


class ConvertedSum(Sum):
    """For a tensor that only torch can copy to and from the buffer's float32.

    The caller copies the head, and a helper thread the rest while packets flow.
    """

    in_background = True
    _gpu: torch.device | None = None

    def progress(self, blocks: int) -> None:
        self._copy_out(min(blocks * self._buffer.block_values, self._count))

    def finish(self, channel: Channel) -> None:
        self._copy_out(self._count)
        super().finish(channel)

    def _call(self, channel: Channel, asked: Request) -> Call:
        def fill(buffer: Buffer) -> None:
            self._buffer, self._values, self._copied = buffer, torch.from_numpy(buffer.values), 0
            if rest := self._start_copying():
                _feeder().put(functools.partial(_feed, channel, rest))

        channel.reserve(call := Call(asked, (0, 0, *self._stretch)), self._gpu, fill)
        return call

    def _start_copying(self) -> Callable[[], None] | None:
        """Return what copies the rest."""
        head = min(self._count, HEAD_BLOCKS * self._buffer.block_values)
        self._buffer.look_for_zeros(self._source.memory.address, self._flat.itemsize)
        self._copy_in(0, head)
        return functools.partial(self._copy_in, head, self._count) if head < self._count else None

    def _copy_in(self, start: int, end: int) -> None:
        ceiling = math.inf
        if self._flat.itemsize < 4:
            # Rounding in lanes must not decide whether a sum overflows its type.
            terms = self._world if self._operation == request.Operation.SUM else 1
            ceiling = self._buffer.safe_part * torch.finfo(self._flat.dtype).max / terms
        for first in range(start, end, _CHUNK_VALUES):
            last = min(first + _CHUNK_VALUES, end)
            self._copy(self._values, self._flat, first, last, Copy.FEED)
            self._buffer.publish(first, last, ceiling)

    def _copy_out(self, end: int) -> None:
        first, last = self._stretch
        if (end := min(end, last) - first) > self._copied:
            self._copy(self._result, self._values[first:], self._copied, end, Copy.RESULT)
            self._copied = end

    def _copy(self, target: Tensor, source: Tensor, start: int, end: int, copy: Copy) -> None:
        with torch.inference_mode():  # the buffer's tensor may have been made in that mode
            target[start:end].copy_(source[start:end])


def _feed(channel: Channel, copy: Callable[[], None]) -> None:
    try:
        copy()
    except Exception as error:
        channel.interrupt(f"this rank could not give its part: {error!r}")


class CudaSum(ConvertedSum):
    """Staged through the shared buffer, pinned, on streams of its own.

    The copy out of the GPU waits for the kernels queued before the call, on the helper thread, so
    that the caller can queue more. Each chunk goes on the wire as soon as it has arrived, and each
    stretch of results goes back while later ones are summed. The copy back has ended before the
    work does, so any stream may read the result after `wait`.
    """

    _gpu: torch.device

    def __init__(
        self, description: str, sides: Sides, operation: request.Operation, world: int
    ) -> None:
        super().__init__(description, sides, operation, world)
        self._gpu = self._flat.device
        self._produced = gpus.mark(self._gpu)

    def finish(self, channel: Channel) -> None:
        self._copy_out(self._count)
        with gpus.beside(self._gpu, self._produced, Copy.RESULT) as stream:
            Sum.finish(self, channel)
        stream.synchronize()

    def _start_copying(self) -> Callable[[], None]:
        return self._copy_all

    def _copy_all(self) -> None:
        size = self._buffer.block_values
        whole = self._count // size
        self._require_memory()
        with gpus.beside(self._gpu, self._produced, Copy.FEED):
            blocks = self._flat[: whole * size].view(whole, size)
            self._buffer.declare_zeros(whole - int(blocks.any(1).sum()))
        self._copy_in(0, self._count)

    def _copy(self, target: Tensor, source: Tensor, start: int, end: int, copy: Copy) -> None:
        if copy == Copy.FEED:
            self._require_memory()
        if copy == Copy.FEED or (self._target and self._target.memory.exists()):
            with gpus.beside(self._gpu, self._produced, copy) as stream, torch.inference_mode():
                # A blocking copy would convert halves on the CPU, through unpinned memory.
                target[start:end].copy_(source[start:end], non_blocking=True)
            stream.synchronize()

    def _require_memory(self) -> None:
        if not self._source.memory.exists():
            raise RuntimeError("the tensor's memory was freed before its values had been read")

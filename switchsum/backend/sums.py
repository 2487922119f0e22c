"""Large sums, which go to the agent through shared memory and on in lanes."""

from __future__ import annotations

import ctypes
import functools
import math
from concurrent.futures import ThreadPoolExecutor

import torch

from hostagent.engine.library import lib
from hostagent.ipc.buffer import block_values
from hostagent.ipc.messages import Submit
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.pool import Pool, Staging
from switchsum.backend.tensors import is_plain, write_back

_CHUNK_VALUES = 1 << 18
HEAD_BLOCKS = 2560  # what the agent starts on: the exponents of a usual lease, and a first window
# Leaving blocks out costs two round trips and a byte for each block, which fewer would not repay.
_LEAST_ZERO_BLOCKS, _LEAST_ZERO_PART = 8, 1 / 256


class Sum(Operation):
    """The head is copied before the agent is told; the rest and the result while packets flow."""

    staging: Staging

    def __init__(
        self,
        description: str,
        outputs: list[torch.Tensor],
        tensor: torch.Tensor,
        operation: bytes,
        world: int,
    ) -> None:
        super().__init__(description, outputs)
        self._tensor, self._operation, self._world = tensor, operation, world
        self._count, self._copied = tensor.numel(), 0
        self._plain = is_plain(tensor)

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        self._dense = self._tensor.detach().resolve_neg().contiguous().view(-1)
        self._block = block_values(pool.precision)
        self._blocks = blocks = -(-self._count // self._block)
        self.staging = pool.take(blocks)
        self.staging.buffer.filled[0] = 0
        self._head = min(self._count, HEAD_BLOCKS * self._block)
        self.unfed = self._head < self._count
        self._start_copying()
        return submit._replace(blocks=blocks, buffer=self.staging.number, operation=self._operation)

    def feed(self) -> None:
        self.staging.handed_over()
        if self.unfed:
            self._copy_in(self._head, self._count)

    def progress(self, blocks: int) -> None:
        if (end := min(blocks * self._block, self._count)) > self._copied:
            self._copy(self._dense, self.staging.values, self._copied, end)
            self._copied = end

    def finish(self, result: bytes, channel: Channel) -> None:
        self.progress(self._blocks)
        if not self._plain:
            write_back(self._tensor, self._dense)

    def _start_copying(self) -> None:
        self._look_for_zeros()
        self._copy_in(0, self._head)

    def _copy_in(self, start: int, end: int) -> None:
        source = self._dense.data_ptr() + 4 * start
        self.staging.buffer.fill(start // self._block, source, end - start)

    def _look_for_zeros(self) -> None:
        enough = max(_LEAST_ZERO_BLOCKS, int(self._blocks * _LEAST_ZERO_PART))
        self.staging.buffer.sparse[0] = self._has_zero_blocks(self._count // self._block, enough)

    def _has_zero_blocks(self, whole: int, enough: int) -> bool:
        size = self._dense.element_size()
        words, unsigned = self._block * size // 4, 0x7FFFFFFF if size == 4 else 0x7FFF7FFF
        return bool(lib.has_zero_blocks(self._dense.data_ptr(), whole, words, unsigned, enough))

    def _copy(self, target: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        offset = 4 * start
        ctypes.memmove(target.data_ptr() + offset, source.data_ptr() + offset, 4 * (end - start))


class ConvertedSum(Sum):
    """For a tensor that only torch can copy to and from the buffer's float32."""

    def _copy_in(self, start: int, end: int) -> None:
        values, ceiling = self.staging.values, math.inf
        if self._dense.element_size() < 4:
            # Rounding in lanes must not decide whether a sum overflows its type.
            terms = self._world if self._operation == b"+" else 1
            ceiling = 0.99 * torch.finfo(self._dense.dtype).max / terms
        for first in range(start, end, _CHUNK_VALUES):
            last, source = min(first + _CHUNK_VALUES, end), values[first:].data_ptr()
            self._copy(values, self._dense, first, last)
            self.staging.buffer.fill(first // self._block, source, last - first, ceiling)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        with torch.inference_mode(target.is_inference()):
            target.data[start:end].copy_(source[start:end])


@functools.cache
def _feeder() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "switchsum-feed")


@functools.cache
def _side_stream(device: torch.device, inbound: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CudaSum(ConvertedSum):
    """Staged through the shared buffer, pinned, on streams of its own.

    The copy out of the GPU waits for the kernels queued before the call, on a helper thread, so
    that the caller can queue more. The copy back has ended before the work does, so any stream may
    read the result after `wait`.
    """

    def _start_copying(self) -> None:
        self.staging.pin()
        self._produced = torch.cuda.current_stream(self._tensor.device).record_event()
        self.unfed = False
        _feeder().submit(self._copy_all)

    def _copy_all(self) -> None:
        self._look_for_zeros()
        self._copy_in(0, self._count)

    def _has_zero_blocks(self, whole: int, enough: int) -> bool:
        with torch.cuda.stream(self._stream(inbound=False)):
            blocks = self._dense[: whole * self._block].view(whole, self._block)
            return whole - int(blocks.any(1).sum()) >= enough

    def _copy(self, target: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        with torch.cuda.stream(stream := self._stream(target.is_cuda)):
            super()._copy(target, source, start, end)
        stream.synchronize()

    def _stream(self, inbound: bool) -> torch.cuda.Stream:
        stream = _side_stream(self._tensor.device, inbound)
        stream.wait_event(self._produced)
        return stream

"""The all-reduces that the agent carries: small tensors of any kind, and large float32 sums."""

from __future__ import annotations

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.distributed import ReduceOp

from hostagent import messages
from hostagent.buffer import BLOCK_VALUES, block_count
from hostagent.messages import Submit
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.pool import Pool, Staging

_CHUNK_VALUES = 1024 * BLOCK_VALUES

_ARITHMETIC = {"SUM": b"+", "PRODUCT": b"*", "MIN": b"<", "MAX": b">"}
_FLOATING = {**_ARITHMETIC, "AVG": b"/"}
_INTEGRAL = {**_ARITHMETIC, "BAND": b"&", "BOR": b"|", "BXOR": b"^"}
# For each type: how it travels, as torch and as numpy call it, and its operations.
_SMALL: dict[torch.dtype, tuple[torch.dtype, bytes, dict[str, bytes]]] = {
    torch.bool: (torch.bool, b"b1", _INTEGRAL),
    torch.uint8: (torch.uint8, b"u1", _INTEGRAL),
    torch.int8: (torch.int8, b"i1", _INTEGRAL),
    torch.int16: (torch.int16, b"i2", _INTEGRAL),
    torch.int32: (torch.int32, b"i4", _INTEGRAL),
    torch.int64: (torch.int64, b"i8", _INTEGRAL),
    torch.float16: (torch.float32, b"f4", _FLOATING),
    torch.bfloat16: (torch.float32, b"f4", _FLOATING),
    torch.float32: (torch.float32, b"f4", _FLOATING),
    torch.float64: (torch.float64, b"f8", _FLOATING),
}


def operation_name(op: ReduceOp | ReduceOp.RedOpType) -> str:
    return str(getattr(op, "op", op).name)  # type: ignore[union-attr]


def choose(tensor: torch.Tensor, op: str, description: str) -> Operation | None:
    """The operation that carries this all-reduce, or None if it is for Gloo or NCCL."""
    if tensor.layout != torch.strided:
        return None
    outputs = [tensor]
    if tensor.is_complex() and op in ("SUM", "AVG"):
        tensor = torch.view_as_real(tensor)
    if tensor.nbytes <= messages.SMALL_BYTES:
        known = tensor.dtype in _SMALL and op in _SMALL[tensor.dtype][2]
        return SmallReduction(description, outputs, tensor, op) if known else None
    if tensor.dtype == torch.float32 and op in ("SUM", "AVG"):
        return (CudaSum if tensor.is_cuda else Sum)(description, outputs, tensor, op)
    return None


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds exactly its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg()


def write_back(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Write a result as C++ backends do: unseen by autograd, and on any thread."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data.copy_(values.view(tensor.shape) if values.dim() == 1 else values)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()


class SmallReduction(Operation):
    """Every rank's values reach every agent, in one round trip."""

    def __init__(
        self, description: str, outputs: list[torch.Tensor], tensor: torch.Tensor, op: str
    ) -> None:
        super().__init__(description, outputs)
        self._tensor = tensor
        self._wide, self._dtype, operations = _SMALL[tensor.dtype]
        self._operation = operations[op]
        self._direct = tensor.is_cpu and tensor.dtype == self._wide and _is_plain(tensor)

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        source = self._tensor
        if not self._direct:
            source = source.detach().to("cpu", self._wide).resolve_neg().contiguous()
        payload = ctypes.string_at(source.data_ptr(), source.nbytes)
        return Submit(*submit[:4], self._operation, self._dtype, payload)

    def finish(self, result: bytes, channel: Channel) -> None:
        if result and self._direct:
            ctypes.memmove(self._tensor.data_ptr(), result, len(result))
        elif result:
            write_back(self._tensor, torch.frombuffer(bytearray(result), dtype=self._wide))


class Sum(Operation):
    """Goes through shared memory. Both copies are made in chunks, while packets are flowing."""

    staging: Staging

    def __init__(
        self, description: str, outputs: list[torch.Tensor], tensor: torch.Tensor, op: str
    ) -> None:
        super().__init__(description, outputs)
        self._tensor, self._operation = tensor, _FLOATING[op]
        self._count, self._copied = tensor.numel(), 0
        self._plain = _is_plain(tensor)

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        self._dense = self._tensor.detach().resolve_neg().contiguous().view(-1)
        blocks = block_count(self._count)
        self.staging = pool.take(blocks)
        self.staging.buffer.filled[0] = 0
        return submit._replace(blocks=blocks, buffer=self.staging.number, operation=self._operation)

    def feed(self) -> None:
        self.staging.handed_over()
        self.staging.buffer.fill(0, self._dense.data_ptr(), self._count)

    def progress(self, blocks: int) -> None:
        end = min(blocks * BLOCK_VALUES, self._count)
        self._copy(self._dense, self.staging.values, self._copied, end)
        self._copied = end

    def finish(self, result: bytes, channel: Channel) -> None:
        self.progress(block_count(self._count))
        if not self._plain:
            write_back(self._tensor, self._dense)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        offset = 4 * start
        ctypes.memmove(target.data_ptr() + offset, source.data_ptr() + offset, 4 * (end - start))


@functools.cache
def _feeder() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "switchsum-feed")


@functools.cache
def _side_stream(device: torch.device, inbound: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaSum(Sum):
    """Staged through the shared buffer, pinned, on streams of its own.

    The copy out of the GPU waits for the kernels queued before the call, on a helper thread, so
    that the caller can queue more. The copy back has ended before the work does, so any stream may
    read the result after `wait`.
    """

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        submit = super().prepare(pool, submit)
        self.staging.pin()
        self._produced = torch.cuda.current_stream(self._tensor.device).record_event()
        return submit

    def feed(self) -> None:
        self.staging.handed_over()
        _feeder().submit(self._copy_in)

    def _copy_in(self) -> None:
        values = self.staging.values
        for start in range(0, self._count, _CHUNK_VALUES):
            end = min(start + _CHUNK_VALUES, self._count)
            self._copy(values, self._dense, start, end)
            self.staging.buffer.fill(start // BLOCK_VALUES, values[start:].data_ptr(), end - start)

    def _copy(self, target: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        stream = _side_stream(self._tensor.device, target.is_cuda)
        stream.wait_event(self._produced)
        with torch.cuda.stream(stream), torch.inference_mode(target.is_inference()):
            target.data[start:end].copy_(source[start:end], non_blocking=True)
        stream.synchronize()

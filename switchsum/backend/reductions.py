"""The all-reduces that the agent carries: small tensors of any kind, and large sums of floats."""

from __future__ import annotations

import ctypes

import torch
from torch.distributed import ReduceOp

from hostagent.ipc import messages
from hostagent.ipc.messages import Submit
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.pool import Pool
from switchsum.backend.sums import ConvertedSum, CudaSum, Sum
from switchsum.backend.tensors import is_plain, write_back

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


def choose(
    tensor: torch.Tensor, op: str, description: str, precision: int, world: int
) -> Operation | None:
    """The operation that carries this all-reduce, or None if it is for Gloo or NCCL."""
    if tensor.layout != torch.strided:
        return None
    outputs = [tensor]
    if tensor.is_complex() and op in ("SUM", "AVG"):
        tensor = torch.view_as_real(tensor)
    if tensor.nbytes <= messages.SMALL_BYTES:
        return SmallReduction(description, outputs, tensor, op) if _is_small(tensor, op) else None
    narrow = precision == 16 and tensor.dtype in (torch.float16, torch.bfloat16)
    if (narrow or tensor.dtype == torch.float32) and op in ("SUM", "AVG"):
        kind = CudaSum if tensor.is_cuda else ConvertedSum if narrow else Sum
        return kind(description, outputs, tensor, _FLOATING[op], world)
    return None


def reduce_at_once(
    channel: Channel, tensor: torch.Tensor, op: str, description: str, timeout: float
) -> bool:
    """The short way for a small tensor that needs no copy. False if it is none, or has to queue."""
    if not (_is_small(tensor, op) and _travels_as_it_is(tensor)):
        return False
    submit = _with_values(Submit(description.encode(), timeout), tensor, op)
    if result := channel.ask(description, submit.pack()):
        _take_result(tensor, result)
    return result is not None


class SmallReduction(Operation):
    """Every rank's values reach every agent, in one round trip."""

    def __init__(
        self, description: str, outputs: list[torch.Tensor], tensor: torch.Tensor, op: str
    ) -> None:
        super().__init__(description, outputs)
        self._tensor, self._op = tensor, op

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        self._source = source = self._tensor
        if not _travels_as_it_is(source):
            wide = _SMALL[source.dtype][0]
            self._source = source.detach().to("cpu", wide).resolve_neg().contiguous()
        return _with_values(submit, self._source, self._op)

    def finish(self, result: bytes, channel: Channel) -> None:
        if result:
            _take_result(self._source, result)
            if self._source is not self._tensor:
                write_back(self._tensor, self._source)


def _is_small(tensor: torch.Tensor, op: str) -> bool:
    known = tensor.dtype in _SMALL and op in _SMALL[tensor.dtype][2]
    return known and tensor.layout == torch.strided and tensor.nbytes <= messages.SMALL_BYTES


def _travels_as_it_is(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == _SMALL[tensor.dtype][0] and is_plain(tensor)


def _with_values(submit: Submit, plain: torch.Tensor, op: str) -> Submit:
    _, dtype, operations = _SMALL[plain.dtype]
    payload = ctypes.string_at(plain.data_ptr(), plain.nbytes)
    return Submit(*submit[:4], operations[op], dtype, payload)


def _take_result(plain: torch.Tensor, result: bytes) -> None:
    ctypes.memmove(plain.data_ptr(), result, len(result))

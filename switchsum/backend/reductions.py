"""The all-reduces that the agent carries: small tensors of any kind, and large sums of floats."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed import ReduceOp

from hostagent.ipc import request
from hostagent.ipc.queue import Call
from hostagent.ipc.request import SMALL_BYTES, Codec, Kind, Request, Type
from switchsum.backend.calls import describe
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.sums import ConvertedSum, CudaSum, Sum
from switchsum.backend.tensors import write_back

_TYPES: dict[torch.dtype, Type] = {getattr(torch, each.name.lower()): each for each in Type}
_HALVES = torch.float16, torch.bfloat16  # they travel as float32


def operation_name(op: ReduceOp | ReduceOp.RedOpType) -> str:
    return str(getattr(op, "op", op).name)  # type: ignore[union-attr]


def _kind(dtype: torch.dtype, values: int, op: str, halves: bool) -> Kind | None:
    """How the agent carries such an all-reduce, if it does. `halves` is the codec's."""
    wide = torch.float32 if dtype in _HALVES else dtype
    if wide not in _TYPES or op not in request.Operation.__members__:
        return None
    if values * dtype.itemsize <= SMALL_BYTES:
        return Kind.EXACT if _TYPES[wide].allows(request.Operation[op]) else None
    in_lanes = dtype == torch.float32 or (halves and dtype in _HALVES)
    return Kind.SUM if in_lanes and op in ("SUM", "AVG") else None


def choose(
    tensor: torch.Tensor, op: str, description: str, codec: Codec, world: int
) -> Operation | None:
    """The operation that carries this all-reduce, or None if it is for Gloo or NCCL."""
    if tensor.layout != torch.strided:
        return None
    outputs = [tensor]
    if tensor.is_complex() and op in ("SUM", "AVG"):
        tensor = torch.view_as_real(tensor)
    match _kind(tensor.dtype, tensor.numel(), op, codec.carries_halves):
        case Kind.EXACT:
            return SmallReduction(description, outputs, tensor, op)
        case Kind.SUM:
            carrier = (
                CudaSum if tensor.is_cuda else ConvertedSum if tensor.dtype in _HALVES else Sum
            )
            return carrier(description, outputs, tensor, request.Operation[op], world)
    return None


_NAMES = {hash(ReduceOp(getattr(ReduceOp, name))): name for name in request.Operation.__members__}


@functools.lru_cache(1024)
def plain_request(
    dtype: torch.dtype, values: int, op: int, timeout: float
) -> tuple[Request, Any] | None:
    """For a tensor that C can read as it is: the request, also packed, if the agent carries it.

    `op` is the hash of a ReduceOp, which is the cheapest way to tell them apart.
    """
    name = _NAMES.get(op, "")
    if dtype not in _TYPES or (kind := _kind(dtype, values, name, halves=False)) is None:
        return None
    description = describe("all_reduce", [torch.empty(values, dtype=dtype, device="meta")], name)
    asked = Request(description, timeout, kind, request.Operation[name], _TYPES[dtype], values)
    return asked, request.pack(asked)


@functools.lru_cache(8)
def barrier_request(timeout: float) -> tuple[Request, Any]:
    return (asked := Request("barrier()", timeout)), request.pack(asked)


class SmallReduction(Operation):
    """Every rank's values reach every agent, in one round trip."""

    def __init__(
        self, description: str, outputs: list[torch.Tensor], tensor: torch.Tensor, op: str
    ) -> None:
        super().__init__(description, outputs)
        self._tensor, self._operation = tensor, request.Operation[op]

    def prepare(self, channel: Channel, timeout: float) -> Call:
        # A copy, since the request may have to wait for a slot long after the call has returned.
        wide = torch.float32 if self._tensor.dtype in _HALVES else self._tensor.dtype
        source = self._tensor.detach().resolve_neg()
        self._values = source.to("cpu", wide, copy=True, memory_format=torch.contiguous_format)
        details = Kind.EXACT, self._operation, _TYPES[wide], source.numel()
        return Call(Request(self.description, timeout, *details), self._values.data_ptr())

    def finish(self, channel: Channel) -> None:
        write_back(self._tensor, self._values)

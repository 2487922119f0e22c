"""The all-reduces that the agent carries: small tensors of any kind, and large sums of floats."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed import ReduceOp

from hostagent.ipc import request
from hostagent.ipc.queue import Call
from hostagent.ipc.request import DEFAULT_CODEC, Kind, Request
from switchsum.backend import gpus
from switchsum.backend.calls import describe
from switchsum.backend.carriers import DELEGATES, HALVES, TYPES, Carrier, Place, choose
from switchsum.backend.channel import Channel, Operation
from switchsum.backend.sums import ConvertedSum, CudaSum, Sum
from switchsum.backend.tensors import Dense, OnHost, divide

_NAMES = {hash(ReduceOp(getattr(ReduceOp, name))): name for name in request.Operation.__members__}


def operation(
    carrier: Carrier, description: str, tensor: torch.Tensor, op: str, world: int
) -> Operation:
    if carrier == Carrier.EXACT:
        return SmallReduction(description, tensor, op, world)
    kind = CudaSum if gpus.holds(tensor) else ConvertedSum if tensor.dtype in HALVES else Sum
    return kind(description, Dense(tensor), request.Operation[op], world)


@functools.lru_cache(1024)
def plain_request(
    dtype: torch.dtype, values: int, op: int, timeout: float
) -> tuple[Request, Any, int] | None:
    """For a tensor that C can read as it is, if the agent can do the whole all-reduce: the request,
    also packed, and the tensor's bytes.

    `op` is the hash of a ReduceOp, which is the cheapest way to tell them apart.
    """
    name = _NAMES.get(op, "")
    # Codecs differ only for types that C cannot read.
    carrier = choose("all_reduce", dtype, values, name, False, Place.NO_NCCL, DEFAULT_CODEC)
    if carrier in DELEGATES or dtype not in TYPES:
        return None
    if not TYPES[dtype].allows(reduction := request.Operation[name]):
        return None
    description = describe("all_reduce", [torch.empty(values, dtype=dtype, device="meta")], name)
    kind = Kind.EXACT if carrier == Carrier.EXACT else Kind.SUM
    asked = Request(description, timeout, kind, reduction, TYPES[dtype], values)
    return asked, request.pack(asked), values * dtype.itemsize


@functools.lru_cache(8)
def barrier_request(timeout: float) -> tuple[Request, Any]:
    return (asked := Request("barrier()", timeout)), request.pack(asked)


class SmallReduction(Operation):
    """Every rank's values reach every agent, in one round trip."""

    def __init__(self, description: str, tensor: torch.Tensor, op: str, world: int) -> None:
        self._own = own = OnHost(tensor)
        super().__init__(description, [own.tensor])
        self.waits_for_gpu = own.on_gpu
        self._divisor = world if op == "AVG" and not own.values.is_floating_point() else 0
        self._operation = request.Operation["SUM" if self._divisor else op]
        if not own.on_gpu:
            self._copy()

    def prepare(self, channel: Channel, timeout: float) -> Call:
        if self._own.on_gpu:
            self._own.wait()
            self._copy()
        values = self._wide.values
        details = Kind.EXACT, self._operation, TYPES[values.dtype], values.numel()
        return Call(Request(self.description, timeout, *details), self._wide.memory.address)

    def finish(self, channel: Channel) -> None:
        if self._divisor:
            divide(self._wide.values, self._divisor)
        self._own.values.copy_(self._wide.values)
        self._own.write_back()

    def _copy(self) -> None:
        """The request may have to wait for a slot long after the call has returned."""
        values = self._own.values
        self._wide = Dense(values.to(torch.float32) if values.dtype in HALVES else values.clone())

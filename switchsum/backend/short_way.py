"""Blocking calls with tensors that C can read as they are. They spend most of their time in Python,
so they go to the agent with as little of it as can be."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hostagent.ipc import request
from hostagent.ipc.request import DEFAULT_CODEC, Kind, Request
from switchsum.backend import broadcasts
from switchsum.backend.advice import tally
from switchsum.backend.calls import describe, describe_parts
from switchsum.backend.carriers import DELEGATES, TYPES, Carrier, Place, choose
from switchsum.backend.dispatch import Dispatcher
from switchsum.backend.tensors import lend
from switchsum.backend.work import Work
from switchsum.compat import profiling

_NAMES = {hash(ReduceOp(getattr(ReduceOp, name))): name for name in request.Operation.__members__}


class _Asked(NamedTuple):
    request: Request
    packed: Any
    bytes: int


class ShortWay:
    """Each method returns None for a call that has to take the long way."""

    def __init__(self, carriers: Dispatcher, rank: int, size: int) -> None:
        self._carriers, self._rank, self._size = carriers, rank, size
        self._run, self._held = carriers.channel.run, carriers.sequencer.pending
        self._open = size > 1 and not carriers.two_orders
        self._finished = Work([]).finish()

    def all_reduce(self, tensor: Tensor, opts: Any) -> Work | None:
        if not (self._takes(opts) and (memory := lend(tensor))):
            return None
        values, address = tensor.numel(), memory.address
        asked = _reduction(tensor.dtype, values, 0, hash(opts.reduceOp), self._carriers.timeout)
        if not asked or not self._run(*asked[:2], (address, address, 0, values), memory, opts):
            return None
        memory.follow()
        tally.carried += asked.bytes
        return self._finished if asked.request.kind == Kind.EXACT else Work([tensor]).finish()

    def reduce_scatter(self, output: Tensor, input: Tensor, opts: Any) -> Work | None:
        if not (self._takes(opts) and (source := lend(input)) and (target := lend(output))):
            return None
        part, op = output.numel(), hash(opts.reduceOp)
        asked = _reduction(input.dtype, part, self._size, op, self._carriers.timeout)
        places = source.address, target.address, self._rank * part, (self._rank + 1) * part
        if not asked or not self._run(*asked[:2], places, (source, target), opts):
            return None
        target.follow()
        tally.carried += asked.bytes
        return Work([output]).finish()

    def broadcast(self, tensor: Tensor, opts: Any) -> Work | None:
        plain = not (tensor.is_quantized or tensor.is_conj())
        if not (self._takes(opts) and plain and (memory := lend(tensor))):
            return None
        gives = (root := opts.rootRank) == self._rank
        asked = _broadcast(tensor.dtype, tensor.numel(), root, self._carriers.timeout)
        places = broadcasts.places_for(memory.address, asked.bytes, gives)
        if not self._run(*asked[:2], places, memory, opts):
            return None
        if not gives:
            memory.follow()
        tally.carried += asked.bytes
        return Work([tensor]).finish()

    def barrier(self, opts: Any) -> Work | None:
        if opts.asyncOp or self._held or profiling():
            return None
        asked = _barrier(self._carriers.timeout)
        return self._finished if self._run(*asked[:2], (0, 0, 0, 0), opts, opts) else None

    def _takes(self, opts: Any) -> bool:
        return self._open and not (opts.asyncOp or self._held or profiling())


def _like(values: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(values, dtype=dtype, device="meta")


@functools.lru_cache(1024)
def _reduction(dtype: torch.dtype, part: int, parts: int, op: int, timeout: float) -> _Asked | None:
    """An all-reduce, or with `parts` a reduce-scatter, if the agent can do all of it.

    `op` is the hash of a ReduceOp, which is the cheapest way to tell them apart.
    """
    name, values = _NAMES.get(op, ""), part * (parts or 1)
    # Codecs differ only for types that C cannot read.
    carrier = choose("all_reduce", dtype, values, name, False, Place.NO_NCCL, DEFAULT_CODEC)
    if carrier in DELEGATES or dtype not in TYPES:
        return None
    if not TYPES[dtype].allows(reduction := request.Operation[name]):
        return None
    if parts:
        kind, text = (
            Kind.SCATTER,
            describe_parts("reduce_scatter", [_like(part, dtype)] * parts, name),
        )
    else:
        kind, text = Kind.SUM, describe("all_reduce", [_like(part, dtype)], name)
    kind = Kind.EXACT if carrier == Carrier.EXACT else kind
    asked = Request(text, timeout, kind, reduction, TYPES[dtype], values)
    return _Asked(asked, request.pack(asked), values * dtype.itemsize)


@functools.lru_cache(1024)
def _broadcast(dtype: torch.dtype, values: int, root: int, timeout: float) -> _Asked:
    text, size = (
        describe("broadcast", [_like(values, dtype)], f"from {root}"),
        values * dtype.itemsize,
    )
    return _Asked(
        asked := broadcasts.request_for(text, timeout, size, root), request.pack(asked), size
    )


@functools.lru_cache(8)
def _barrier(timeout: float) -> _Asked:
    return _Asked(asked := Request("barrier()", timeout), request.pack(asked), 0)

"""Products with the kept blocks alone: each row of blocks, times the inputs that it needs.

Activations are transposed first, so that a block's inputs are one run of memory to gather.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from switchsum.masking.blocks import Packing

_SAMPLES = 256  # at a time
_GATHERED_VALUES = {"cpu": 1 << 17}  # so that they stay in the cache
_GATHERED_ELSEWHERE = 1 << 24


def _transposed(samples: Tensor, groups: int, size: int) -> Tensor:
    """[samples, features] as [groups, size, samples], padded with zeros."""
    result = samples.new_empty(groups * size, len(samples))
    result[: samples.shape[1]].copy_(samples.t())
    result[samples.shape[1] :].zero_()
    return result.view(groups, size, len(samples))


def _runs(packing: Packing, like: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few rows at a time: the places of their blocks, the rows, and the blocks' columns."""
    budget = _GATHERED_VALUES.get(like.device.type, _GATHERED_ELSEWHERE)
    for start, rows, columns in packing.bands:
        length = columns.shape[1]
        step = max(budget // (length * like[0].numel()), 1)
        for first in range(0, len(rows), step):
            some = columns[first : first + step].view(-1)
            place = start + first * length
            yield slice(place, place + len(some)), rows[first : first + step], some


class _Scratch:
    """One piece of memory for all runs. New pieces would each have to come into the cache."""

    def __init__(self, like: Tensor) -> None:
        self._memory = like.new_empty(0)

    def blocks(self, count: int, like: Tensor) -> Tensor:
        if len(self._memory) < (size := count * like[0].numel()):
            self._memory = like.new_empty(max(size, _GATHERED_VALUES["cpu"], like.numel()))
        return self._memory[:size].view(count, *like.shape[1:])

    def gather(self, x: Tensor, columns: Tensor, rows: int) -> Tensor:
        gathered = torch.index_select(x, 0, columns, out=self.blocks(len(columns), x))
        return gathered.view(rows, -1, x.shape[2])


class Product(torch.autograd.Function):
    """inputs @ weight.T, for [samples, features] and packed blocks."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, blocks: Tensor, packing: Packing, masked: bool) -> Tensor:
        ctx.save_for_backward(inputs, blocks)
        ctx.packing, ctx.masked = packing, masked
        tiling, kept = packing.tiling, blocks[: packing.kept].to(inputs.dtype)
        outputs, scratch = inputs.new_empty(len(inputs), tiling.outputs), _Scratch(inputs)
        for start in range(0, len(inputs), _SAMPLES):
            x = _transposed(inputs[start : start + _SAMPLES], tiling.columns, tiling.width)
            y = x.new_zeros(tiling.rows, tiling.height, samples := x.shape[2])
            for places, rows, columns in _runs(packing, x):
                weights = kept[places].view(len(rows), -1, tiling.height)
                gathered = scratch.gather(x, columns, len(rows))
                y.index_copy_(0, rows, torch.bmm(weights.mT, gathered))
            outputs[start : start + _SAMPLES].copy_(y.view(-1, samples)[: tiling.outputs].t())
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, blocks), packing = ctx.saved_tensors, ctx.packing
        tiling, kept = packing.tiling, blocks[: packing.kept].to(inputs.dtype)
        of_inputs = inputs.new_empty(inputs.shape) if ctx.needs_input_grad[0] else None
        of_blocks, scratch = None, _Scratch(inputs)
        if sparse := ctx.needs_input_grad[1] and ctx.masked:
            # Half precision would lose the later samples in a long sum.
            wide = torch.promote_types(inputs.dtype, torch.float32)
            of_blocks = inputs.new_empty(blocks.shape, dtype=wide)
            of_blocks[packing.kept if len(inputs) else 0 :].zero_()
        elif ctx.needs_input_grad[1]:
            of_blocks = packing.pack(upstream.t() @ inputs)

        for start in range(0, len(inputs), _SAMPLES):
            part = slice(start, start + _SAMPLES)
            x = _transposed(inputs[part], tiling.columns, tiling.width)
            dy = _transposed(upstream[part], tiling.rows, tiling.height)
            dx, samples = torch.zeros_like(x), x.shape[2]
            for places, rows, columns in _runs(packing, x):
                shape, dy_rows = (len(rows), -1, tiling.height), dy.index_select(0, rows)
                if sparse and of_blocks is not None:
                    gathered = scratch.gather(x, columns, len(rows))
                    total = of_blocks[places].view(shape)
                    if total.dtype == x.dtype:
                        total.baddbmm_(gathered, dy_rows.mT, beta=int(start > 0))
                    else:
                        (total.add_ if start else total.copy_)(torch.bmm(gathered, dy_rows.mT))
                if of_inputs is not None:
                    spread = scratch.blocks(len(columns), x)
                    into = spread.view(len(rows), -1, samples)
                    torch.bmm(kept[places].view(shape), dy_rows, out=into)
                    dx.index_add_(0, columns, spread)
            if of_inputs is not None:
                of_inputs[part].copy_(dx.view(-1, samples)[: tiling.inputs].t())
        return of_inputs, of_blocks, None, None


class Unpack(torch.autograd.Function):
    """The plain, masked weight, for layers that need one."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, packing: Packing, masked: bool) -> Tensor:
        ctx.packing, ctx.masked = packing, masked
        return packing.unpack(blocks, packing.kept)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.packing.pack(upstream)
        if ctx.masked:
            gradient[ctx.packing.kept :].zero_()
        return gradient, None, None

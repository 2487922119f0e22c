"""Products with the kept blocks alone: each row of blocks, times the inputs that it needs.

Activations are transposed first, so that a block's inputs are one run of memory to gather.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from switchsum.masking.blocks import Packing, Run

_SAMPLES = 256  # at a time
_GATHERED_VALUES = {"cpu": 1 << 18}  # so that they stay in the cache
_GATHERED_ELSEWHERE = 1 << 24


def _transposed(samples: Tensor, groups: int, size: int) -> Tensor:
    """[samples, features] as [groups, size, samples], padded with zeros."""
    result = samples.new_empty(groups * size, len(samples))
    result[: samples.shape[1]].copy_(samples.t())
    result[samples.shape[1] :].zero_()
    return result.view(groups, size, len(samples))


class _Scratch:
    """One piece of memory for all runs. New pieces would each have to come into the cache."""

    def __init__(self, x: Tensor, packing: Packing) -> None:
        columns, self._width, self._samples = x.shape
        budget = _GATHERED_VALUES.get(x.device.type, _GATHERED_ELSEWHERE)
        fitting = max(budget // (self._width * self._samples), 1)
        blocks = 1 << (fitting.bit_length() - 1)  # a power of two, so that few are ever cached
        self.runs = packing.runs(blocks)
        self._memory = x.new_empty(min(max(blocks, columns), packing.kept), *x.shape[1:])

    def views(self, run: Run) -> tuple[Tensor, Tensor]:
        """Room for a run's activations: block by block, and row by row."""
        blocks = self._memory[: run.places.stop - run.places.start]
        return blocks, blocks.view(run.size, -1, self._samples)


def product(inputs: Tensor, stored: Tensor, packing: Packing) -> Tensor:
    """inputs @ weight.T, for [samples, features] and a stored weight."""
    tiling, kept = packing.tiling, packing.blocks(stored, masked=True).to(inputs.dtype)
    outputs = inputs.new_empty(len(inputs), tiling.outputs)
    for start in range(0, len(inputs), _SAMPLES):
        x = _transposed(inputs[start : start + _SAMPLES], tiling.columns, tiling.width)
        scratch, samples = _Scratch(x, packing), x.shape[2]
        used = x.new_empty(len(packing.rows), tiling.height, samples)
        for run in scratch.runs:
            by_block, by_row = scratch.views(run)
            torch.index_select(x, 0, run.columns, out=by_block)
            weights = kept[run.places].view(run.size, -1, tiling.height)
            torch.bmm(weights.mT, by_row, out=used[run.rows])
        y = x.new_zeros(tiling.rows, tiling.height, samples).index_copy_(0, packing.rows, used)
        outputs[start : start + _SAMPLES].copy_(y.view(-1, samples)[: tiling.outputs].t())
    return outputs


def product_gradients(
    upstream: Tensor,
    inputs: Tensor,
    stored: Tensor,
    packing: Packing,
    masked: bool,
    needed: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Of the inputs and of the stored weight, as `needed`. `masked` blocks get zeros."""
    tiling, kept = packing.tiling, packing.blocks(stored, masked=True).to(inputs.dtype)
    of_inputs = inputs.new_empty(inputs.shape) if needed[0] else None
    of_blocks = None
    if needed[1] and masked:
        # Half precision would lose the later samples in a long sum.
        wide = torch.promote_types(inputs.dtype, torch.float32)
        of_blocks = inputs.new_empty(tiling.padded_shape, dtype=wide)
        of_blocks[packing.kept if len(inputs) else 0 :].zero_()

    for start in range(0, len(inputs), _SAMPLES):
        part = slice(start, start + _SAMPLES)
        x = _transposed(inputs[part], tiling.columns, tiling.width)
        dy = _transposed(upstream[part], tiling.rows, tiling.height)
        dy, dx = dy.index_select(0, packing.rows), torch.zeros_like(x)
        scratch, samples = _Scratch(x, packing), x.shape[2]
        for run in scratch.runs:
            by_block, by_row = scratch.views(run)
            shape, dy_rows = (run.size, -1, tiling.height), dy[run.rows]
            if of_blocks is not None:
                torch.index_select(x, 0, run.columns, out=by_block)
                total = of_blocks[run.places].view(shape)
                if total.dtype != x.dtype:
                    (total.add_ if start else total.copy_)(torch.bmm(by_row, dy_rows.mT))
                elif start:
                    total.baddbmm_(by_row, dy_rows.mT)
                else:
                    torch.bmm(by_row, dy_rows.mT, out=total)
            if of_inputs is not None:
                torch.bmm(kept[run.places].view(shape), dy_rows, out=by_row)
                dx.index_add_(0, run.columns, by_block)
        if of_inputs is not None:
            of_inputs[part].copy_(dx.view(-1, samples)[: tiling.inputs].t())
    if needed[1] and not masked:
        dense = upstream.t() @ inputs
        return of_inputs, packing.pack(dense.t() if tiling.transposed else dense)
    return of_inputs, None if of_blocks is None else packing.stored(of_blocks)


def weight_gradient(upstream: Tensor, packing: Packing, masked: bool) -> Tensor:
    """Of the stored weight, from that of the plain one."""
    gradient = packing.pack(upstream)
    if masked:
        gradient[packing.kept_length() :].zero_()
    return gradient

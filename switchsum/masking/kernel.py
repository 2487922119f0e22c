"""Products with the kept blocks alone, read from the parameter itself.

A *stripe* is a row of blocks as the parameter lies in memory, and a *line* is one row of a block.
Each stripe's kept lines are gathered into the cache, where they make one matrix. That is multiplied
with the activations that it needs. Those are transposed first, so that a block's are one run.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from switchsum.masking.blocks import Mask, Tiling

_SAMPLES = 256  # at a time, so that their activations stay in the cache


class _Stripe(NamedTuple):
    number: int
    length: int  # in kept blocks
    blocks: Tensor  # their places in it
    lines: Tensor  # their numbers in the parameter
    sources: Tensor  # for each of its lines 1 + the place in `lines`, or 0 if it is masked


class _Plan:
    """Where a mask's kept blocks are. A block is `down` lines of `across` values."""

    def __init__(self, mask: Mask, device: torch.device) -> None:
        tiling, self.device = mask.tiling, device
        kept = mask.kept.view(tiling.rows, tiling.columns).to(device)
        self.down, self.across = tiling.height, tiling.width
        if tiling.transposed:
            kept, self.down, self.across = kept.t(), tiling.width, tiling.height
        self.count, self.length = kept.shape  # of stripes, and of each
        self.stripes = []
        for number, flags in enumerate(kept):
            blocks, used = flags.nonzero().view(-1), flags.repeat(self.down)
            lines = used.nonzero().view(-1) + number * len(used)
            self.stripes.append(_Stripe(number, len(blocks), blocks, lines, used.cumsum(0) * used))


_plans: weakref.WeakKeyDictionary[Mask, _Plan] = weakref.WeakKeyDictionary()


def _plan(mask: Mask, device: torch.device) -> _Plan:
    if (plan := _plans.get(mask)) is None or plan.device != device:
        plan = _plans[mask] = _Plan(mask, device)
    return plan


class _Scratch(dict[int, tuple[Tensor, Tensor]]):
    """The same memory for all stripes, since new pieces would each have to come into the cache.

    For a stripe's length it has two views: to gather into, and the same as a matrix.
    """

    def __init__(self, memory: Tensor, per_block: int, matrix: tuple[int, int]) -> None:
        self._memory, self._per_block, self._matrix = memory, per_block, matrix

    def __missing__(self, length: int) -> tuple[Tensor, Tensor]:
        part = self._memory[: length * self._per_block]
        views = self[length] = part, part.view(self._matrix)
        return views


def _room_for(activations: Tensor) -> _Scratch:
    return _Scratch(torch.empty_like(activations), 1, (-1, activations.shape[2]))


def _grouped(samples: Tensor, groups: int, size: int) -> list[Tensor]:
    """[samples, features] in pieces of [groups, size, samples], padded with zeros."""
    pieces = []
    for part in samples.split(_SAMPLES) if len(samples) else ():
        piece = part.new_empty(groups * size, len(part))
        piece[: part.shape[1]].copy_(part.t())
        piece[part.shape[1] :].zero_()
        pieces.append(piece.view(groups, size, -1))
    return pieces


def _matrices(lines: Tensor, plan: _Plan, dtype: torch.dtype) -> Iterator[tuple[_Stripe, Tensor]]:
    """Each stripe that has kept blocks, and those as a matrix that lasts until the next."""
    memory = lines.new_empty(plan.length * plan.down, plan.across)
    scratch = _Scratch(memory, plan.down, (plan.down, -1))
    for stripe in plan.stripes:
        if stripe.length:
            gathered, matrix = scratch[stripe.length]
            torch.index_select(lines, 0, stripe.lines, out=gathered)
            yield stripe, matrix if lines.dtype == dtype else matrix.to(dtype)


def _times(lines: Tensor, plan: _Plan, x: Tensor) -> Tensor:
    """The parameter times grouped activations."""
    result, room = x.new_zeros(plan.count, plan.down, x.shape[2]), _room_for(x)
    parts = result.unbind()
    for stripe, matrix in _matrices(lines, plan, x.dtype):
        gathered, needed = room[stripe.length]
        torch.index_select(x, 0, stripe.blocks, out=gathered)
        torch.mm(matrix, needed, out=parts[stripe.number])
    return result


def _transpose_times(lines: Tensor, plan: _Plan, x: Tensor) -> Tensor:
    """The parameter's transpose times grouped activations."""
    room = _room_for(result := x.new_zeros(plan.length, plan.across, x.shape[2]))
    parts = x.unbind()
    for stripe, matrix in _matrices(lines, plan, x.dtype):
        by_block, terms = room[stripe.length]
        torch.mm(matrix.t(), parts[stripe.number], out=terms)
        result.index_add_(0, stripe.blocks, by_block)
    return result


def _multiply(
    pieces: list[Tensor], weight: Tensor, mask: Mask, transpose: bool, result: Tensor
) -> Tensor:
    plan, times = _plan(mask, weight.device), _transpose_times if transpose else _times
    lines = mask.tiling.padded(weight).view(-1, plan.across)
    for piece, part in zip(pieces, result.split(_SAMPLES), strict=False):
        part.copy_(times(lines, plan, piece).flatten(0, 1)[: part.shape[1]].t())
    return result


def _outer(lefts: list[Tensor], rights: list[Tensor], weight: Tensor, plan: _Plan) -> Tensor:
    """The kept blocks of the sum of left @ right.T, in the weight's shape."""
    dtype, size = lefts[0].dtype, plan.length * plan.down
    # Half precision would lose the later samples in a long sum.
    wide = torch.promote_types(dtype, torch.float32)
    result, lines = (
        weight.new_empty(n, plan.across, dtype=wide) for n in (plan.count * size, 1 + size)
    )
    lines[0] = 0
    totals = _Scratch(lines[1:], plan.down, (plan.down, -1))
    rooms = {right.shape[2]: _room_for(right) for right in (rights[0], rights[-1])}
    pieces = [(a.unbind(), b, rooms[b.shape[2]]) for a, b in zip(lefts, rights, strict=True)]
    for stripe, part in zip(plan.stripes, result.split(size), strict=True):
        for later, (left, right, room) in enumerate(pieces if stripe.length else ()):
            (gathered, needed), (_, total) = room[stripe.length], totals[stripe.length]
            torch.index_select(right, 0, stripe.blocks, out=gathered)
            factors = left[stripe.number], needed.t()
            if dtype != wide:
                (total.add_ if later else total.copy_)(torch.mm(*factors))
            elif later:
                total.addmm_(*factors)
            else:
                torch.mm(*factors, out=total)
        torch.index_select(lines, 0, stripe.sources, out=part)
    padded = result.view(plan.count * plan.down, -1)
    return padded[: weight.shape[0], : weight.shape[1]].to(weight.dtype).contiguous()


def product(inputs: Tensor, weight: Tensor, mask: Mask) -> Tensor:
    """A linear layer's outputs, for [samples, features]."""
    tiling = mask.tiling
    x, outputs = _grouped(inputs, tiling.columns, tiling.width), (len(inputs), tiling.outputs)
    return _multiply(x, weight, mask, tiling.transposed, inputs.new_empty(outputs))


def product_gradients(
    upstream: Tensor,
    inputs: Tensor,
    weight: Tensor,
    mask: Mask,
    masked: bool,
    needed: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Of the inputs and of the weight, as `needed`. If `masked`, the masked blocks get zeros."""
    tiling, of_inputs, of_weight = mask.tiling, None, None
    dy = _grouped(upstream, tiling.rows, tiling.height)
    if needed[0]:
        of_inputs = inputs.new_empty(inputs.shape)
        _multiply(dy, weight, mask, not tiling.transposed, of_inputs)
    if needed[1] and masked and dy:
        x = _grouped(inputs, tiling.columns, tiling.width)
        factors = (x, dy) if tiling.transposed else (dy, x)
        of_weight = _outer(*factors, weight, _plan(mask, weight.device))
    elif needed[1]:
        of_weight = dense_gradient(upstream, inputs, tiling)
    return of_inputs, of_weight


def dense_gradient(upstream: Tensor, inputs: Tensor, tiling: Tiling) -> Tensor:
    """Of all of the weight."""
    return inputs.t() @ upstream if tiling.transposed else upstream.t() @ inputs

"""How a weight is cut into blocks, and in what order those are stored.

Kept blocks come first, a row of blocks at a time, so that each row is one matrix and the masked
blocks' gradients are one run of zeros.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_SCORE_BITS = 20
_SCORE_VALUES = 1 << 18


class Tiling:
    """A weight as a matrix of outputs by inputs. Each block is stored as inputs by outputs."""

    def __init__(self, shape: torch.Size, block: int) -> None:
        self.shape, self.outputs, self.inputs = shape, shape[0], math.prod(shape[1:])
        self.height, self.width = min(block, self.outputs), min(block, self.inputs)
        self.rows, self.columns = -(-self.outputs // self.height), -(-self.inputs // self.width)
        self.count = self.rows * self.columns

    def cut(self, weight: Tensor) -> Tensor:
        """The blocks row by row, padded with zeros, in new memory."""
        matrix = weight.reshape(self.outputs, self.inputs)
        matrix = pad(matrix, (0, -self.inputs % self.width, 0, -self.outputs % self.height))
        grid = matrix.reshape(self.rows, self.height, self.columns, self.width).permute(0, 2, 3, 1)
        return grid.contiguous().view(self.count, self.width, self.height)

    def join(self, blocks: Tensor) -> Tensor:
        grid = blocks.view(self.rows, self.columns, self.width, self.height).permute(0, 3, 1, 2)
        matrix = grid.reshape(self.rows * self.height, self.columns * self.width)
        return matrix[: self.outputs, : self.inputs].contiguous().view(self.shape)

    def areas(self) -> Tensor:
        """How many weights each block has."""

        def sides(length: int, side: int) -> Tensor:
            return (length - torch.arange(0, length, side, device="cpu")).clamp_(max=side)

        return torch.outer(sides(self.outputs, self.height), sides(self.inputs, self.width)).view(
            -1
        )


def squared_norms(blocks: Tensor) -> Tensor:
    """Up to a common factor. Integers add up the same in any order, so all ranks agree."""
    largest = max(
        float(part.nan_to_num(0, 0, 0).abs().max()) for part in blocks.view(-1).split(_SCORE_VALUES)
    )
    bits = min(_SCORE_BITS, (62 - blocks[0].numel().bit_length()) // 2)
    scale = 2.0 ** min(bits - math.frexp(largest)[1], 1000)
    parts = blocks.flatten(1).split(max(_SCORE_VALUES // blocks[0].numel(), 1))
    whole = (part.double().nan_to_num(0, 0, 0).mul_(scale).long() for part in parts)
    return torch.cat([part.square_().sum(1).cpu() for part in whole])


def order_of(mask: Tensor) -> Tensor:
    """The block at each place, for a mask of rows by columns. Equally long rows lie together."""
    lengths = mask.sum(1, keepdim=True).expand_as(mask)
    return torch.where(mask, lengths, mask.shape[1] + 1).view(-1).argsort(stable=True)


class Run(NamedTuple):
    """Consecutive rows with equally many kept blocks, which make one batched product."""

    places: slice  # of its blocks
    rows: slice  # of Packing.rows
    size: int  # in rows
    columns: Tensor  # of its blocks


class Packing:
    def __init__(self, tiling: Tiling, order: Tensor, kept: int) -> None:
        self.tiling, self.order, self.kept = tiling, order, kept
        used = order[: max(kept, 0)]
        self._columns = used % tiling.columns
        self.rows, lengths = (used // tiling.columns).unique_consecutive(return_counts=True)
        self._bands = torch.stack(lengths.unique_consecutive(return_counts=True), 1).tolist()
        self._runs: dict[int, list[Run]] = {}

    def runs(self, blocks: int) -> list[Run]:
        """Runs of at most that many blocks, or of one row."""
        if blocks not in self._runs:
            runs, place, row = [], 0, 0
            for length, rows in self._bands:
                step = max(blocks // length, 1)
                for count in (min(step, rows - first) for first in range(0, rows, step)):
                    places = slice(place, place + count * length)
                    runs.append(Run(places, slice(row, row + count), count, self._columns[places]))
                    place, row = places.stop, row + count
            self._runs[blocks] = runs
        return self._runs[blocks]

    def mask(self) -> Tensor:
        mask = torch.zeros(self.tiling.count, dtype=torch.bool, device="cpu")
        mask[self.order[: self.kept].cpu()] = True
        return mask.view(self.tiling.rows, self.tiling.columns)

    def pack(self, weight: Tensor) -> Tensor:
        return self.tiling.cut(weight)[self.order.to(weight.device)]

    def unpack(self, blocks: Tensor, count: int) -> Tensor:
        """The plain weight, with zeros for all but the first `count` blocks."""
        order = self.order[:count].to(blocks.device)
        return self.tiling.join(torch.zeros_like(blocks).index_copy_(0, order, blocks[:count]))

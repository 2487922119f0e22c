"""How a weight is cut into blocks, and in what order those are stored.

Kept blocks come first, a row of blocks at a time, so that each row is one matrix and the masked
blocks' gradients are one run of zeros. Blocks at a weight's edges are padded for the kernel, but
stored without that padding: a parameter has exactly the plain weight's number of values.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

DUE = -1  # in place of the number of kept blocks: they are chosen when they are first needed
PLAIN = -2  # likewise: the weight is never masked, and is stored in its plain order
_SCORE_BITS = 20
_SCORE_VALUES = 1 << 18


class Tiling:
    """A weight as a matrix of outputs by inputs. Each block is stored as inputs by outputs."""

    def __init__(self, shape: torch.Size, block: int, transposed: bool = False) -> None:
        """A `transposed` weight has the shape inputs by outputs."""
        self.shape, self.transposed = shape, transposed
        self.outputs, self.inputs = shape[::-1] if transposed else (shape[0], math.prod(shape[1:]))
        self.height, self.width = min(block, self.outputs), min(block, self.inputs)
        self.rows, self.columns = -(-self.outputs // self.height), -(-self.inputs // self.width)
        self.count = self.rows * self.columns
        self.padded_shape = self.count, self.width, self.height
        self.ragged = math.prod(self.padded_shape) > math.prod(shape)
        self.stored_shape = (math.prod(shape), 1, 1) if self.ragged else self.padded_shape

    def cut(self, weight: Tensor) -> Tensor:
        """The blocks row by row, padded with zeros, in new memory."""
        matrix = weight.t() if self.transposed else weight.reshape(self.outputs, self.inputs)
        matrix = pad(matrix, (0, -self.inputs % self.width, 0, -self.outputs % self.height))
        grid = matrix.reshape(self.rows, self.height, self.columns, self.width).permute(0, 2, 3, 1)
        return grid.contiguous().view(self.count, self.width, self.height)

    def join(self, blocks: Tensor) -> Tensor:
        grid = blocks.view(self.rows, self.columns, self.width, self.height).permute(0, 3, 1, 2)
        matrix = grid.reshape(self.rows * self.height, self.columns * self.width)
        matrix = matrix[: self.outputs, : self.inputs]
        return (matrix.t() if self.transposed else matrix).contiguous().view(self.shape)

    def sides(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The widths and the heights of these blocks, without their padding."""
        widths = (self.inputs - blocks % self.columns * self.width).clamp_(max=self.width)
        return widths, (self.outputs - blocks // self.columns * self.height).clamp_(max=self.height)

    def areas(self) -> Tensor:
        """How many weights each block has."""
        return torch.mul(*self.sides(torch.arange(self.count, device="cpu")))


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


class _Section(NamedTuple):
    """The kept or the masked blocks of a ragged weight. The whole ones are stored first."""

    whole: Tensor  # their places
    edges: Tensor  # the others' places
    real: Tensor  # where those hold weights and not padding
    sizes: list[int]  # in values, of the whole blocks and of the others


class Packing:
    """`order` has the block at each place. *Blocks* are padded, and *stored* values are not."""

    def __init__(self, tiling: Tiling, order: Tensor, kept: int) -> None:
        self.tiling, self.order = tiling, order
        self.due, self.plain, self.code = kept == DUE, kept == PLAIN, kept
        self.kept = tiling.count if kept < 0 else kept
        used = order[: self.kept]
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

    def kept_length(self) -> int:
        """How much of the stored tensor's first dimension the kept blocks take."""
        return sum(self._sections[0].sizes) if self.tiling.ragged else self.kept

    def pack(self, weight: Tensor) -> Tensor:
        """The stored form of a plain weight, in new memory."""
        if self.plain:
            return weight.reshape(self.tiling.stored_shape).clone()
        return self.stored(self.tiling.cut(weight)[self.order.to(weight.device)])

    def unpack(self, stored: Tensor, masked: bool = False) -> Tensor:
        """The plain weight in new memory, if `masked` with zeros for the masked blocks."""
        if self.plain:
            return stored.reshape(self.tiling.shape).clone()
        blocks = self.blocks(stored, masked)
        order = self.order[: len(blocks)].to(stored.device)
        grid = stored.new_zeros(self.tiling.padded_shape)
        return self.tiling.join(grid.index_copy_(0, order, blocks))

    def blocks(self, stored: Tensor, masked: bool) -> Tensor:
        """The blocks by place; if `masked`, only the kept ones."""
        count = self.kept if masked else self.tiling.count
        if not self.tiling.ragged:
            return stored[:count]
        blocks, rest = stored.new_empty(count, *self.tiling.padded_shape[1:]), stored.reshape(-1)
        for section in self._sections[: 1 if masked else 2]:
            whole, edges, rest = rest.split([*section.sizes, len(rest) - sum(section.sizes)])
            blocks[section.whole] = whole.view(-1, *blocks.shape[1:])
            padded = stored.new_zeros(section.real.shape)
            blocks[section.edges] = padded.masked_scatter_(section.real.to(edges.device), edges)
        return blocks

    def stored(self, blocks: Tensor) -> Tensor:
        if not self.tiling.ragged:
            return blocks
        parts = []
        for section in self._sections:
            edges = blocks[section.edges].masked_select(section.real.to(blocks.device))
            parts += [blocks[section.whole].view(-1), edges]
        return torch.cat(parts).view(self.tiling.stored_shape)

    @functools.cached_property
    def _sections(self) -> list[_Section]:
        tiling, sections = self.tiling, []
        widths, heights = tiling.sides(self.order)
        area = tiling.width * tiling.height
        arange = functools.partial(torch.arange, device=self.order.device)
        for places in arange(self.kept), arange(self.kept, tiling.count):
            full = widths[places] * heights[places] == area
            whole, edges = places[full], places[~full]
            wide = arange(tiling.width)[:, None] < widths[edges, None, None]
            real = wide & (arange(tiling.height) < heights[edges, None, None])
            sections.append(_Section(whole, edges, real, [len(whole) * area, int(real.sum())]))
        return sections

"""One masked weight: its blocks, their order, and the choice of those to keep."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from switchsum import compat
from switchsum.masking.blocks import DUE, PLAIN, Packing, Tiling, order_of, squared_norms

if TYPE_CHECKING:
    from switchsum.masking.optimizer import Narrowing


@dataclass
class Clock:
    """The schedule's, shared by all weights of one `BlockMasking`."""

    steps: int = 0  # of the optimizer
    chosen_at: int = 0  # the step at which the masks were last chosen; -1 before the first time
    stopped: bool = False  # the ranks' weights differ, so the masks must stay
    schedule: object = None  # which lives for as long as its weights do


class MaskedWeight:
    """The layer's parameter holds the blocks, and this says which is where.

    A first mask is only made when it is needed. By then DDP has given all ranks the same weights.
    """

    by_handle: weakref.WeakValueDictionary[int, MaskedWeight] = weakref.WeakValueDictionary()  # noqa: RUF012

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        tiling: Tiling,
        budget: int,
        masked_backward: bool,
        clock: Clock,
    ) -> None:
        """Change the parameter in place, so that it stays the object that optimizers hold."""
        self._layer, self._name = layer, name
        self.tiling, self.masked_backward, self.clock = tiling, masked_backward, clock
        self.budget = budget  # of blocks to keep
        self.plain = False  # it stays dense for good, as in a checkpoint that did not mask it
        self.narrowings: weakref.WeakSet[Narrowing] = weakref.WeakSet()
        self.handle = torch.tensor(id(self), device="cpu")  # stands for it in a compiled graph
        self.by_handle[id(self)] = self
        self._packing = Packing(tiling, torch.arange(tiling.count, device="cpu"), tiling.count)
        stored = self.stored
        gradient, stored.grad = stored.grad, None
        stored.data = self._packing.pack(stored.detach())
        stored.grad = None if gradient is None else self._packing.pack(gradient)

    @property
    def stored(self) -> nn.Parameter:
        stored = compat.own_parameters(self._layer)[self._name]
        assert stored is not None
        return stored

    def layout(self) -> Packing:
        """How it is stored now, even if its first mask is due."""
        if len(self.stored) < self.tiling.stored_shape[0]:
            for narrowing in self.narrowings:  # its step has raised, or is in its last hooks
                narrowing.widen()
        if (packing := self._packing).order.device != (device := self.stored.device):
            with torch.inference_mode(False):
                self._packing = Packing(self.tiling, packing.order.to(device), packing.code)
        return self._packing

    def packing(self) -> Packing:
        """How it is stored, with its mask made."""
        if self.layout().due:
            self.set_mask(self.strongest())
        return self._packing

    def trained(self) -> int:
        """How much of the stored tensor's first dimension training changes."""
        return self.packing().kept_length() if self.masked_backward else self.tiling.stored_shape[0]

    def mask(self) -> Tensor:
        """True for the kept blocks, by row and column."""
        return self.strongest() if self.layout().due else self._packing.mask()

    def plain_mask(self) -> Tensor:
        kept = self.mask().view(-1, 1, 1).expand(self.tiling.padded_shape)
        return self.tiling.join(kept.contiguous())

    def plain_weight(self) -> Tensor:
        weight = self.layout().unpack(self.stored.detach())
        return weight.masked_fill_(~self.plain_mask().to(weight.device), 0)

    def grid(self) -> Tensor:
        """All blocks with their padding, row by row."""
        return self.tiling.cut(self.layout().unpack(self.stored.detach()))

    def ranking(self) -> Tensor:
        """The blocks by norm, the largest first. A padded one counts by the weights that it has."""
        # Ties go by diagonals, so that a layer of zeros keeps a part of every row.
        numbers, columns = torch.arange(self.tiling.count, device="cpu"), self.tiling.columns
        diagonal = ((numbers - numbers // columns) % columns).argsort(stable=True)
        scores = (squared_norms(self.grid()).double() / self.tiling.areas())[diagonal]
        return diagonal[scores.argsort(descending=True, stable=True)]

    def strongest(self) -> Tensor:
        return self.mask_of(self.ranking()[: self.budget])

    def mask_of(self, kept: Tensor) -> Tensor:
        mask = torch.zeros(self.tiling.count, dtype=torch.bool, device="cpu")
        return mask.index_fill_(0, kept, True).view(self.tiling.rows, self.tiling.columns)

    def set_mask(self, mask: Tensor) -> None:
        self._store(order_of(mask), int(mask.sum()))

    def mask_when_needed(self) -> None:
        self._store(torch.arange(self.tiling.count, device="cpu"), DUE)

    def leave_plain(self) -> None:
        self._store(torch.arange(self.tiling.count, device="cpu"), PLAIN)

    def record(self) -> Tensor:
        """What another rank needs in order to `adopt` this one's layout and schedule."""
        packing, clock = self.layout(), self.clock
        rest = torch.tensor([packing.code, clock.steps, clock.chosen_at], device="cpu")
        return torch.cat([packing.order.cpu(), rest])

    def adopt(self, record: Tensor) -> None:
        kept, self.clock.steps, self.clock.chosen_at = record[-3:].tolist()
        self._store(record[:-3], kept)

    @torch.inference_mode(False)
    def _store(self, order: Tensor, kept: int) -> None:
        """Move the blocks to that order, with their gradients and the optimizers' state."""
        before, stored = self.layout(), self.stored
        after = Packing(self.tiling, order.to(stored.device, copy=True), kept)
        if (after.kept, after.plain) != (before.kept, before.plain) or not after.order.equal(
            before.order
        ):
            states = (each for held in self.narrowings for each in held.state(self).values())
            for tensor in stored, stored.grad, *states:
                if tensor is not None:
                    tensor.detach().copy_(after.pack(before.unpack(tensor.detach())))
        if stored.grad is not None and self.masked_backward:
            stored.grad[after.kept_length() :].zero_()
        self._packing, self.plain = after, after.plain

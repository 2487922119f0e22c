"""Layers whose weight is stored in blocks. Saved or copied, they are the plain ones again."""

# mypy: disable-error-code="no-untyped-call, override"

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from switchsum import compat
from switchsum.masking.blocks import Packing, Tiling, order_of, squared_norms
from switchsum.masking.kernel import Product, Unpack

_DUE = -1  # in place of the number of kept blocks


class Masked(nn.Module):
    """The parameter `weight` holds the blocks; the attribute is the plain, masked matrix.

    A first mask is only made when it is needed. By then DDP has given all ranks the same weights.
    """

    tiling: Tiling
    budget: int  # of blocks to keep
    masked_backward: bool
    frozen = False  # the ranks' weights differ, so the mask must stay
    optimizer: Optimizer
    widen: Callable[[], None]  # undoes what the optimizer's hooks did before its step
    plain: type[nn.Module]  # what it was
    # The block at each place, how many are kept, and the schedule's clock. It is a parameter, and
    # not a buffer, so that DDP copies it exactly when it copies the blocks.
    block_order: nn.Parameter

    @property
    def blocks(self) -> nn.Parameter:
        blocks = compat.own_parameters(self)["weight"]
        assert blocks is not None
        return blocks

    @property
    def weight(self) -> Tensor:
        weight: Tensor = Unpack.apply(self.blocks, self.packing(), self.masked_backward)
        return weight

    def packing(self) -> Packing:
        self._mend()
        if self._stored().kept == _DUE:
            self.set_mask(self.strongest())
        return self._stored()

    @property
    def clock(self) -> Tensor:
        """The optimizer's steps, and the one at which the masks were last chosen."""
        return self.block_order.data[-2:]

    def trained(self) -> int:
        """How many leading blocks training changes."""
        return self.packing().kept if self.masked_backward else self.tiling.count

    def mask(self) -> Tensor:
        return self.strongest() if (stored := self._stored()).kept == _DUE else stored.mask()

    def ranking(self) -> Tensor:
        """The blocks by norm, the largest first. A padded one counts by the weights that it has."""
        norms = squared_norms(self.blocks.detach())[self._stored().order.argsort().cpu()]
        # Ties go by diagonals, so that a layer of zeros keeps a part of every row.
        numbers, columns = torch.arange(self.tiling.count, device="cpu"), self.tiling.columns
        diagonal = ((numbers - numbers // columns) % columns).argsort(stable=True)
        scores = (norms.double() / self.tiling.areas())[diagonal]
        return diagonal[scores.argsort(descending=True, stable=True)]

    def strongest(self) -> Tensor:
        return self.mask_of(self.ranking()[: self.budget])

    def mask_of(self, kept: Tensor) -> Tensor:
        mask = torch.zeros(self.tiling.count, dtype=torch.bool, device="cpu")
        return mask.index_fill_(0, kept, True).view(self.tiling.rows, self.tiling.columns)

    def set_mask(self, mask: Tensor) -> None:
        self._store(order_of(mask), int(mask.sum()))

    def mask_when_needed(self) -> None:
        self._store(torch.arange(self.tiling.count), _DUE)

    def pack(self, weight: Tensor) -> Tensor:
        return self._stored().pack(weight)

    def unpack(self, blocks: Tensor) -> Tensor:
        return self._stored().unpack(blocks, len(blocks))

    def state(self) -> dict[str, Tensor]:
        """The optimizer's tensors that have a value for each weight."""
        state = self.optimizer.state.get(self.blocks, {})
        shape = self.blocks.shape
        return {k: v for k, v in state.items() if isinstance(v, Tensor) and v.shape == shape}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A copy is a plain layer, since nothing would keep its blocks in this one's order."""
        ours = {*Masked.__annotations__, "frozen", "_known"}
        state = {key: value for key, value in self.__getstate__().items() if key not in ours}
        parameters = dict(compat.own_parameters(self))
        parameters["weight"] = nn.Parameter(self._plain_weight(), self.blocks.requires_grad)
        del parameters["block_order"]
        return object.__new__, (self.plain,), compat.with_parameters(state, parameters)

    def _stored(self) -> Packing:
        order, known = self.block_order, self.__dict__.get("_known")
        if known is None or known[0] != (order.device, compat.write_count(order)):
            with torch.inference_mode(False):
                packing = Packing(self.tiling, order[:-3].long(), int(order[-3]))
            known = self.__dict__["_known"] = (order.device, compat.write_count(order)), packing
        stored: Packing = known[1]
        return stored

    @torch.inference_mode(False)
    def _store(self, order: Tensor, kept: int) -> None:
        """Move the blocks to that order, with their gradients and the optimizer's state."""
        blocks, order = self.blocks, order.to(self.block_order.device)
        before = self._stored().order
        if not order.equal(before):
            moves = before.argsort()[order]
            for tensor in blocks, blocks.grad, *self.state().values():
                if tensor is not None:
                    tensor.detach().copy_(tensor.detach()[moves.to(tensor.device)])
        if blocks.grad is not None and self.masked_backward and kept != _DUE:
            blocks.grad[kept:].zero_()
        self.block_order[:-3], self.block_order[-3] = order, kept

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._plain_weight()
        del destination[f"{prefix}block_order"]

    def _plain_weight(self) -> Tensor:
        self._mend()
        weight = self.unpack(self.blocks.detach())
        return weight.masked_fill_(~self.weight_mask().to(weight.device), 0)

    def _mend(self) -> None:
        """An optimizer's step that raised has left the blocks narrowed."""
        if len(self.blocks) < self.tiling.count:
            self.widen()

    def weight_mask(self) -> Tensor:
        kept = self.mask().view(-1, 1, 1).expand(self.blocks.shape)
        return self.tiling.join(kept.contiguous())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Masked blocks are saved as zeros, so the strongest blocks are the mask again."""
        weight, (metadata, *_, errors) = state.get(key := f"{prefix}weight"), rest
        if isinstance(weight, Tensor):
            if metadata.get("assign_to_params_buffers") or weight.shape != self.tiling.shape:
                errors.append(
                    f"{key} is masked, so it needs the shape {list(self.tiling.shape)} and "
                    f"assign=False; the checkpoint has {list(weight.shape)}"
                )
                return
            used = int(self.tiling.cut(weight).flatten(1).any(1).sum())
            if self._stored().kept < self.tiling.count or 0 < used <= self.budget:
                self.mask_when_needed()
            state[key] = self.pack(weight)
        state[f"{prefix}block_order"] = self.block_order
        super()._load_from_state_dict(state, prefix, *rest)


class MaskedLinear(Masked, nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        packing, device = self.packing(), input.device.type
        usable = input.layout == torch.strided and input.shape[-1:] == (self.in_features,)
        dtype = self.blocks.dtype
        if torch.is_autocast_enabled(device) and dtype != torch.float64:
            input = input.to(dtype := torch.get_autocast_dtype(device))
        if packing.kept == self.tiling.count or not usable or input.dtype != dtype:
            return nn.functional.linear(
                input, self.weight, self.bias
            )  # which also says what is wrong
        samples = input.reshape(-1, self.in_features)
        output: Tensor = Product.apply(samples, self.blocks, packing, self.masked_backward)
        if self.bias is not None:
            output = output.add_(self.bias)
        return output.view(*input.shape[:-1], self.out_features)


class MaskedConv2d(Masked, nn.Conv2d):
    pass


@functools.cache
def _masked_class(plain: type[nn.Module]) -> type[Masked]:
    known: dict[type, type[Masked]] = {nn.Linear: MaskedLinear, nn.Conv2d: MaskedConv2d}
    base = MaskedLinear if plain.forward is nn.Linear.forward else Masked
    return known.get(plain) or type(f"Masked{plain.__name__}", (base, plain), {})


def convert(
    layer: Any, tiling: Tiling, budget: int, masked_backward: bool, optimizer: Optimizer
) -> Masked:
    """Change a layer in place. Its parameter stays the object that the optimizer holds."""
    weight, state = layer.weight, optimizer.state.get(layer.weight, {})
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == tiling.shape:
            state[key] = tiling.cut(value)
    gradient, weight.grad = weight.grad, None
    weight.data = tiling.cut(weight.detach())
    weight.grad = None if gradient is None else tiling.cut(gradient)
    order = torch.arange(tiling.count + 3, dtype=torch.int32, device=weight.device)
    layer.block_order, layer.plain = nn.Parameter(order, requires_grad=False), layer.__class__
    layer.tiling, layer.budget, layer.masked_backward = tiling, budget, masked_backward
    layer.__class__ = _masked_class(layer.__class__)
    layer.optimizer = optimizer
    converted: Masked = layer
    return converted

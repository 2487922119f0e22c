"""Chooses the layers to mask, and says when their masks are made again."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from switchsum import compat
from switchsum.masking.blocks import Tiling
from switchsum.masking.layers import Masked, convert
from switchsum.masking.optimizer import Narrowing

_VERSION = 1
# They read a weight as a matrix, or all weights as one vector.
_UNFIT_OPTIMIZERS = torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon


class BlockMasking:
    """Keeps the strongest blocks of each Linear and Conv2d weight, and skips the others.

    Call it before wrapping the model. It follows the optimizer's steps by itself. On a bad
    argument it raises TypeError or ValueError, and has changed nothing.

    sparsity         the part of each weight's blocks that is masked
    block            the side of a block
    every            steps between two choices of the masks
    warmup           dense steps before the first
    exclude          modules, or their names, to leave as they are
    masked_backward  False gives masked blocks gradients too, which saves nothing on the wire
    regrow           the part of the kept blocks that at first gives way to masked ones on trial
    """

    def __init__(
        self,
        net: nn.Module,
        optimizer: Optimizer,
        sparsity: float = 0.5,
        block: int = 64,
        every: int = 100,
        warmup: int = 0,
        *,
        exclude: Iterable[str | nn.Module] = (),
        masked_backward: bool = True,
        regrow: float = 0.0,
    ) -> None:
        _check_numbers(sparsity, block, every, warmup, regrow)
        _check_objects(net, optimizer)
        self._every, self._warmup, self._regrow = every, warmup, regrow
        self._layers: dict[str, Masked] = {}
        self._left_out: dict[str, str] = {}
        excluded = _excluded(net, exclude)
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        uses = Counter(id(p) for layer in net.modules() for p in layer.parameters(recurse=False))
        for name, layer in net.named_modules():
            if not isinstance(layer, nn.Linear | nn.Conv2d):
                continue
            if why := "excluded" if layer in excluded else _obstacle(layer, uses, held):
                self._left_out[name] = why
                continue
            tiling = Tiling(layer.weight.shape, block)
            if (budget := max(tiling.count - round(sparsity * tiling.count), 1)) == tiling.count:
                self._left_out[name] = "too few blocks"
                continue
            self._layers[name] = convert(layer, tiling, budget, masked_backward, optimizer)
            if not warmup:
                self._layers[name].mask_when_needed()
        if not self._layers:
            if sparsity:
                raise ValueError(f"no layer can be masked in blocks of {block}\n{self}".strip())
            return
        self._first = next(iter(self._layers.values()))
        self._first.clock.copy_(torch.tensor([0, -1 if warmup else 0]))
        Narrowing(list(self._layers.values()), optimizer)
        optimizer.register_step_post_hook(self._stepped)

    def masks(self) -> dict[str, Tensor]:
        """For each masked layer's name, True where its weight is kept."""
        return {name: layer.weight_mask() for name, layer in self._layers.items()}

    def __str__(self) -> str:
        lines = [
            f"{name or 'the model'}: {int((~layer.mask()).sum())} of {layer.tiling.count} blocks "
            f"of {layer.tiling.height} × {layer.tiling.width} are masked"
            for name, layer in self._layers.items()
        ]
        lines += [f"{name or 'the model'}: left out: {why}" for name, why in self._left_out.items()]
        return "\n".join(lines)

    def state_dict(self) -> dict[str, Any]:
        """What the model's own checkpoint lacks: the schedule, and the masked blocks' values."""
        layers = {
            name: {
                "mask": layer.mask(),
                "masked": layer.tiling.cut(layer.unpack(layer.blocks.detach())).cpu()[
                    ~layer.mask().view(-1)
                ],
            }
            for name, layer in self._layers.items()
        }
        clock = self._first.clock.tolist() if self._layers else [0, 0]
        return {"version": _VERSION, "steps": clock[0], "chosen_at": clock[1], "layers": layers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after the model's. Raises ValueError, and then has changed nothing."""
        if (version := state.get("version")) != _VERSION:
            raise ValueError(f"the masking state has version {version}; this reads {_VERSION}")
        if differing := state["layers"].keys() ^ self._layers.keys():
            raise ValueError(f"the state masks other layers: see {', '.join(sorted(differing))}")
        for name, layer in self._layers.items():
            mask, masked = state["layers"][name]["mask"], state["layers"][name]["masked"]
            fitting = layer.mask().shape, (int((~mask).sum()), *layer.blocks.shape[1:])
            if (mask.shape, masked.shape) != fitting:
                raise ValueError(f"the state has other blocks for layer {name}; check `block`")
        for name, layer in self._layers.items():
            layer.set_mask(state["layers"][name]["mask"].cpu())
            layer.blocks.detach()[layer.packing().kept :].copy_(state["layers"][name]["masked"])
        if self._layers:
            self._first.clock.copy_(torch.tensor([state["steps"], state["chosen_at"]]))

    def _stepped(self, *_: object) -> None:
        self._first.clock[0] += 1
        steps, chosen_at = self._first.clock.tolist()
        due = self._warmup if chosen_at < 0 else chosen_at + self._every
        if steps < due or self._first.frozen:
            return
        self._first.clock[1] = steps
        for layer in self._layers.values():
            ranking = layer.ranking()
            kept, masked = ranking[: layer.budget], ranking[layer.budget :]
            # Trials get fewer, so that training ends on the strongest blocks.
            choices = (steps - self._warmup) // self._every
            if trials := choices and min(int(self._regrow * len(kept) / choices), len(masked)):
                draw = torch.Generator().manual_seed(steps)
                kept[-trials:] = masked[
                    torch.randperm(len(masked), generator=draw, device="cpu")[:trials]
                ]
            layer.set_mask(layer.mask_of(kept))


def _check_numbers(sparsity: Any, block: Any, every: Any, warmup: Any, regrow: Any) -> None:
    for name, part in ("sparsity", sparsity), ("regrow", regrow):
        if not isinstance(part, numbers.Real) or not 0 <= float(part) < 1:
            raise ValueError(f"{name} is {part!r}; give a number from 0 up to 1, such as 0.5")
    for name, count, least in ("block", block, 1), ("every", every, 1), ("warmup", warmup, 0):
        if not isinstance(count, numbers.Integral) or int(count) < least:
            raise ValueError(f"{name} is {count!r}; give a whole number of at least {least}")


def _check_objects(net: object, optimizer: object) -> None:
    if not isinstance(net, nn.Module) or not isinstance(optimizer, Optimizer):
        raise TypeError("BlockMasking takes a torch Module and its Optimizer")
    if isinstance(optimizer, _UNFIT_OPTIMIZERS):
        name = type(optimizer).__name__
        raise ValueError(f"{name} does not update weights one by one, as masking needs")
    if hasattr(optimizer, "optim"):
        raise ValueError(f"{type(optimizer).__name__} keeps its state where masking cannot move it")
    for layer in net.modules():
        if hasattr(layer, "no_sync"):
            raise ValueError(f"call BlockMasking before {type(layer).__name__} wraps the model")
        if isinstance(layer, Masked):
            raise ValueError("the model is masked already")


def _excluded(net: nn.Module, exclude: Iterable[str | nn.Module]) -> set[nn.Module]:
    named = dict(net.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for each in [exclude] if isinstance(exclude, str | nn.Module) else exclude:
        module = named.get(each) if isinstance(each, str) else each
        if module is None or module not in named.values():
            raise ValueError(f"exclude: the model has no module {each!r}")
        found.update(module.modules())
    return found


def _obstacle(layer: nn.Module, uses: Mapping[int, int], held: Set[int]) -> str:
    weight = compat.own_parameters(layer).get("weight")
    if weight is None or type(weight) is not nn.Parameter or weight.is_meta:
        return "its weight is no plain parameter"
    if not weight.is_floating_point() or not weight.numel():
        return "its weight is empty or not real"
    if uses[id(weight)] > 1:
        return "its weight is tied to another layer's"
    if not weight.requires_grad:
        return "frozen"
    return "" if id(weight) in held else "not in the optimizer"

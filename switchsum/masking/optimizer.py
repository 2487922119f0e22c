"""Keeps an optimizer off the masked blocks, and its checkpoints in the plain layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from switchsum import compat
from switchsum.masking.weights import MaskedWeight

State = dict[str, Any]


class Narrowing:
    """For the length of a step, a weight, its gradient and its state are their kept blocks."""

    def __init__(self, weights: Sequence[MaskedWeight], optimizer: Optimizer) -> None:
        """The optimizer's state, if it has any yet, is in the plain layout."""
        self.weights, self.optimizer = weights, optimizer
        self._whole: list[tuple[MaskedWeight, Tensor, Tensor, dict[str, Tensor]]] = []
        for weight in weights:
            state = optimizer.state.get(weight.stored, {})
            state.update(_converted(state, weight.tiling.shape, weight.layout().pack))
            weight.narrowings.add(self)
        optimizer.register_step_pre_hook(self._narrow)
        optimizer.register_step_post_hook(self.widen)
        optimizer.register_state_dict_post_hook(lambda _, state: self._recast(state, plain=True))
        optimizer.register_load_state_dict_pre_hook(
            lambda _, state: self._recast(state, plain=False)
        )

    def state(self, weight: MaskedWeight) -> dict[str, Tensor]:
        """The optimizer's tensors that have a value for each of the weight's."""
        state = self.optimizer.state.get(weight.stored, {})
        return _converted(state, weight.stored.shape, lambda tensor: tensor)

    def _narrow(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: State
    ) -> tuple[tuple[Any, ...], State]:
        self.widen()
        # A closure's passes need the whole weights, so it runs now.
        if closure := keywords.get("closure") or (arguments[1:] or [None])[0]:
            with torch.enable_grad():
                loss = closure()
            arguments, keywords = arguments[:1], {**keywords, "closure": lambda: loss}
        self._cut()
        return arguments, keywords

    @compat.hide_from_compiler
    def _cut(self) -> None:
        for weight in self.weights:
            stored, count = weight.stored, weight.trained()
            if count < len(stored) and (gradient := stored.grad) is not None:
                state = self.state(weight)
                self._whole.append((weight, stored.data, gradient, state))
                self.optimizer.state[stored].update({key: state[key][:count] for key in state})
                stored.data = stored.data[:count]
                stored.grad = gradient[:count]

    @compat.hide_from_compiler
    def widen(self, *_: object) -> None:
        while self._whole:
            weight, data, gradient, before = self._whole.pop()
            for key, value in self.state(weight).items():
                whole = before[key] if key in before else value.new_zeros(data.shape)
                if whole.data_ptr() != value.data_ptr():
                    whole[: len(value)] = value
                self.optimizer.state[weight.stored][key] = whole
            weight.stored.data = data
            weight.stored.grad = gradient

    def _recast(self, saved: State, plain: bool) -> State:
        self.widen()
        held = (p for group in self.optimizer.param_groups for p in group["params"])
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        number_of = dict(zip(map(id, held), numbers, strict=False))
        states = dict(saved["state"])
        for weight in self.weights:
            shape = weight.stored.shape if plain else weight.tiling.shape
            convert = weight.layout().unpack if plain else weight.layout().pack
            if (number := number_of.get(id(weight.stored))) in states:
                states[number] = {**states[number], **_converted(states[number], shape, convert)}
        return {**saved, "state": states}


def _converted(state: State, shape: torch.Size, convert: Callable[[Tensor], Tensor]) -> State:
    return {k: convert(v) for k, v in state.items() if isinstance(v, Tensor) and v.shape == shape}

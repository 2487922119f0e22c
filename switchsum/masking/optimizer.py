"""Keeps an optimizer off the masked blocks, and its checkpoints in the plain layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from switchsum.masking.layers import Masked

State = dict[str, Any]


class Narrowing:
    """For the length of a step, a weight, its gradient and its state are their kept blocks."""

    def __init__(self, layers: Sequence[Masked], optimizer: Optimizer) -> None:
        self._layers, self._optimizer = layers, optimizer
        self._whole: list[tuple[Masked, Tensor, Tensor, dict[str, Tensor]]] = []
        optimizer.register_step_pre_hook(self._narrow)
        optimizer.register_step_post_hook(self._widen)
        optimizer.register_state_dict_post_hook(lambda _, state: self._recast(state, plain=True))
        optimizer.register_load_state_dict_pre_hook(
            lambda _, state: self._recast(state, plain=False)
        )
        for layer in layers:
            layer.widen = self._widen

    def _narrow(
        self, optimizer: Optimizer, arguments: tuple[Any, ...], keywords: State
    ) -> tuple[tuple[Any, ...], State]:
        self._widen()
        # A closure's passes need the whole weights, so it runs now.
        if closure := keywords.get("closure") or (arguments[1:] or [None])[0]:
            with torch.enable_grad():
                loss = closure()
            arguments, keywords = arguments[:1], {**keywords, "closure": lambda: loss}
        for layer in self._layers:
            blocks, count = layer.blocks, layer.trained()
            if count < len(blocks) and (gradient := blocks.grad) is not None:
                state = layer.state()
                self._whole.append((layer, blocks.data, gradient, state))
                optimizer.state[blocks].update({key: state[key][:count] for key in state})
                blocks.data = blocks.data[:count]
                blocks.grad = gradient[:count]
        return arguments, keywords

    def _widen(self, *_: object) -> None:
        while self._whole:
            layer, data, gradient, before = self._whole.pop()
            for key, value in layer.state().items():
                whole = before[key] if key in before else value.new_zeros(data.shape)
                if whole.data_ptr() != value.data_ptr():
                    whole[: len(value)] = value
                self._optimizer.state[layer.blocks][key] = whole
            layer.blocks.data = data
            layer.blocks.grad = gradient

    def _recast(self, saved: State, plain: bool) -> State:
        self._widen()
        held = (p for group in self._optimizer.param_groups for p in group["params"])
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        number_of = dict(zip(map(id, held), numbers, strict=False))
        states = dict(saved["state"])
        for layer in self._layers:
            shape = layer.blocks.shape if plain else layer.tiling.shape
            convert = layer.unpack if plain else layer.pack
            if (number := number_of.get(id(layer.blocks))) in states:
                states[number] = {
                    key: convert(v) if isinstance(v, Tensor) and v.shape == shape else v
                    for key, v in states[number].items()
                }
        return {**saved, "state": states}

"""Follows the autograd graphs of a model's forward passes, without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from torch import Tensor

from switchsum import compat


class Graphs:
    """True while one of them could still have its backward pass."""

    def __init__(self, before_backward: Callable[[], None] = lambda: None) -> None:
        self._before_backward = before_backward
        self._hooks: weakref.WeakSet[Callable[[Tensor], None]] = weakref.WeakSet()
        self.any_used = False  # by a backward pass

    def __bool__(self) -> bool:
        return bool(self._hooks)

    @compat.hide_from_compiler
    def follow(self, output: object) -> None:
        hook = _Hook(self)
        for tensor in compat.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(hook)  # so it lives as long as the graph
                self._hooks.add(hook)

    def used(self, hook: _Hook) -> None:
        self._hooks.discard(hook)
        self._before_backward()
        self.any_used = True


class _Hook:
    __torch_unserializable__ = True  # or pickling an output would warn of it

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs

    @compat.hide_from_compiler
    def __call__(self, _: Tensor) -> None:
        self._graphs.used(self)

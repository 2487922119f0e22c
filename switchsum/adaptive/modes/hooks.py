"""The hooks that tell when a script saves, copies, evaluates or loads its model.

They exist only during gossip, and no copy of the model gets them.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from switchsum import compat
from switchsum.adaptive.state.weights import Weights
from switchsum.adaptive.steps import Steps


class Hooks:
    """While they are armed, `look` comes before any use of a layer but a training pass."""

    def __init__(
        self,
        weights: Weights,
        steps: Steps,
        look: Callable[[], None],
        saving_optimizer: Callable[[], None],
        loading: Callable[[Set[int]], None],
    ) -> None:
        """`loading` gets the ids of the parameters that `load_state_dict` is about to write."""
        self._weights, self._steps, self._root = weights, steps, weights.module
        self._look, self._saving_optimizer, self._loading = look, saving_optimizer, loading
        self._of_looks, self._others = contextlib.ExitStack(), contextlib.ExitStack()
        self._armed = self._installed = False

    def arm(self) -> None:
        if not self._installed:
            self._installed, stack = True, self._others
            _keep(stack, self._root.register_load_state_dict_pre_hook(self._before_load))
            for optimizer in self._steps.optimizers:
                _keep(stack, optimizer.register_state_dict_pre_hook(self._before_optimizer))
            self._add_method(stack, self._root, "__getstate__", self._copying)
        if not self._armed:
            self._armed, stack = True, self._of_looks
            for layer in self._root.modules():
                if layer is self._root or compat.own_parameters(layer) or compat.own_buffers(layer):
                    self._watch(stack, layer)
                self._add_method(stack, layer, "__prepare_scriptable__", self._scripting)
                self._add_method(stack, layer, "__getstate__", self._copying)

    def disarm(self) -> None:
        """Until the weights change again."""
        self._armed = False
        self._of_looks.close()

    def remove(self) -> None:
        self.disarm()
        self._installed = False
        self._others.close()

    def _watch(self, stack: contextlib.ExitStack, layer: nn.Module) -> None:
        # State dicts take their tensors after this hook, and share them with the model.
        _keep(stack, layer.register_state_dict_pre_hook(self._before_save))
        if not isinstance(layer, torch.jit.ScriptModule):
            _keep(stack, layer.register_forward_pre_hook(self._before_forward, prepend=True))

    @staticmethod
    def _add_method(
        stack: contextlib.ExitStack, layer: nn.Module, name: str, method: Callable[[Any], Any]
    ) -> None:
        """Pickle, `copy` and TorchScript have no hooks, but look their methods up on the object."""
        if name not in vars(layer) and not isinstance(layer, torch.jit.ScriptModule):
            vars(layer)[name] = types.MethodType(method, layer)
            stack.callback(vars(layer).pop, name, None)

    def _before_forward(self, layer: nn.Module, _: object) -> None:
        """The compiler traces this, and finds nothing to do in a training pass."""
        if not self._steps.in_forward and (
            not torch.is_grad_enabled() or (layer is self._root and not layer.training)
        ):
            self._look()

    def _before_save(self, *_: object) -> None:
        self._look()

    def _before_optimizer(self, _: object) -> None:
        self._saving_optimizer()

    def _before_load(self, _: object, state: Mapping[str, Any], prefix: str, *__: object) -> None:
        named = self._weights.named
        self._loading({id(each) for name, each in named.items() if prefix + name in state})

    def _copying(self, layer: nn.Module) -> Any:
        self._look()
        self.remove()
        return type(layer).__getstate__(layer)

    def _scripting(self, layer: nn.Module) -> Any:
        self._look()
        self.remove()
        own = getattr(type(layer), "__prepare_scriptable__", None)
        return layer if own is None else own(layer)


def _keep(stack: contextlib.ExitStack, handle: RemovableHandle) -> None:
    stack.callback(handle.remove)

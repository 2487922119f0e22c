"""Keeps a model's tensors in step with the copy that its agent averages."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hostagent.ipc.model import Copy
from switchsum import compat
from switchsum.backend import gpus
from switchsum.masking.layers import Masked


def real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Weights:
    """What training changes in a module. Tied tensors count once, and frozen ones not at all."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        ignored = compat.ignored_by_ddp(module)
        self.parameters = [
            p for name, p in module.named_parameters() if p.requires_grad and name not in ignored
        ]
        masked = [layer for layer in module.modules() if isinstance(layer, Masked)]
        self._masked = {id(layer.blocks): layer for layer in masked}
        # A module may replace its buffers, so they are looked up each time.
        self._buffers = [
            (module.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in module.named_buffers()
            if name not in ignored
        ]

    def buffers(self, averaged: bool | None = None) -> list[Tensor]:
        """All buffers, or only those that are (not) averaged. Persistent float buffers are."""
        chosen = []
        for owner, name in self._buffers:
            buffer = real(getattr(owner, name))
            persistent = compat.is_persistent(owner, name)
            if averaged in (None, persistent and buffer.is_floating_point()):
                chosen.append(buffer)
        return chosen

    def trained(self) -> list[Tensor]:
        return [self.live(parameter, parameter) for parameter in self.parameters]

    def live(self, parameter: Tensor, tensor: Tensor) -> Tensor:
        """The part of `tensor`, which has the parameter's shape, that masking leaves trained."""
        layer = self._masked.get(id(parameter))
        return real(tensor)[: layer.trained()] if layer is not None else real(tensor)

    def masks(self) -> list[Tensor]:
        return [layer.block_order.detach() for layer in self._masked.values()]

    def freeze_masks(self, frozen: bool) -> None:
        for layer in self._masked.values():
            layer.frozen = frozen

    def capacity(self) -> int:
        return sum(tensor.numel() for tensor in [*map(real, self.parameters), *self.buffers(True)])


class Replica:
    """The shared copy is the model as last merged, plus what exchanges have added since.

    It is float32, so it keeps the bits that a half-precision weight rounds away.
    """

    def __init__(self, weights: Weights, copy: Copy) -> None:
        self._weights, self._copy = weights, copy
        tensors = [*weights.trained(), *weights.buffers(averaged=True)]
        sizes = [tensor.numel() for tensor in tensors]
        self.count = sum(sizes)
        if self.count > len(copy.values):
            raise RuntimeError("the model has grown since AdaptiveDataParallel wrapped it")
        parts = torch.from_numpy(copy.values[: self.count]).split(sizes)
        self._shared = [part.view(t.shape).copy_(t) for part, t in zip(parts, tensors, strict=True)]
        self._merged = [
            shared.to(tensor.dtype if tensor.element_size() < 4 else torch.float32, copy=True)
            for shared, tensor in zip(self._shared, tensors, strict=True)
        ]

    def merge(self) -> None:
        """Add this rank's steps to the shared copy, and the exchanges' changes to the model."""
        trained, statistics = self._weights.trained(), self._weights.buffers(averaged=True)
        rows = zip([*trained, *statistics], self._shared, self._merged, strict=True)
        for device in {tensor.device for tensor in trained if tensor.is_cuda}:
            gpus.drain(device)  # or the agent would be locked out while the step's kernels run
        with self._copy.locked():
            for index, (tensor, shared, merged) in enumerate(rows):
                if index < len(trained):
                    shared.sub_(merged)
                else:
                    _isolate_buffer_change(shared, merged, tensor.cpu())
                if tensor.dtype == torch.float64:
                    shared.copy_(tensor.add_(shared.to(tensor.device)))
                else:
                    tensor.copy_(shared.add_(tensor.cpu()))
                merged.copy_(shared)


def _isolate_buffer_change(shared: Tensor, merged: Tensor, own: Tensor) -> None:
    """Reduce `shared` to what exchanges have added, less if that would turn a buffer negative."""
    averaged = shared.clone()
    shared.sub_(merged).nan_to_num_(0.0, 0.0, 0.0)  # a buffer may hold infinities
    # A slow rank decays a variance that exchanges have lowered already, which could go below zero.
    overshot = (averaged >= 0) & (own >= 0) & (own + shared < 0)
    shared[overshot] = (averaged - own).to(shared.dtype)[overshot]

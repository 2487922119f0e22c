"""Keeps a model's tensors in step with the copy that its agent averages."""

from __future__ import annotations

from collections.abc import Set

import torch
from torch import Tensor

from hostagent.ipc.model import Copy
from switchsum.adaptive.state.weights import Weights, is_mask
from switchsum.backend import gpus


class Replica:
    """The shared copy is the model as last merged, plus what exchanges have added since.

    It is float32, so it keeps the bits that a half-precision weight rounds away.
    """

    def __init__(self, weights: Weights, copy: Copy) -> None:
        self._weights, self._copy = weights, copy
        tensors = [*weights.trained(), *weights.buffers(floating=True)]
        sizes = [tensor.numel() for tensor in tensors]
        self.count = sum(sizes)
        parts = torch.from_numpy(copy.values[: self.count]).split(sizes)
        self._shared = [part.view(t.shape).copy_(t) for part, t in zip(parts, tensors, strict=True)]
        self._merged = [
            shared.to(tensor.dtype if tensor.element_size() < 4 else torch.float32, copy=True)
            for shared, tensor in zip(self._shared, tensors, strict=True)
        ]

    def ids(self) -> set[int]:
        return set(map(id, self._weights.parameters))

    def overwritten(self) -> set[int]:
        """The ids of the parameters that have changed since they were merged."""
        rows = zip(self._weights.parameters, self._weights.trained(), self._merged, strict=False)
        return {id(p) for p, now, merged in rows if not now.to(merged).equal(merged)}

    def merge(self, held: Set[int]) -> None:
        """Add this rank's steps to the shared copy, and the exchanges' changes to the model.

        Of the parameters, only those with an id in `held`: a backward pass may still need others.
        """
        weights = self._weights
        trained, statistics = weights.trained(), weights.buffers(floating=True)
        due = [id(parameter) in held for parameter in weights.parameters]
        due += [not is_mask(buffer) for buffer in statistics]
        rows = zip([*trained, *statistics], self._shared, self._merged, strict=True)
        for device in {tensor.device for tensor in trained if tensor.is_cuda}:
            gpus.drain(device)  # or the agent would be locked out while the step's kernels run
        with self._copy.locked():
            for index, (tensor, shared, merged) in enumerate(rows):
                if not due[index] or tensor.shape != shared.shape:  # the script has replaced it
                    continue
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

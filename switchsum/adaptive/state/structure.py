"""Compares the sets of tensors that the ranks' models have, and makes one like another."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import prune


class Kind(enum.StrEnum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    CACHE = enum.auto()  # a buffer that is not saved; ranks need not have the same


class Entry(NamedTuple):
    """One tensor. It travels as JSON."""

    kind: str
    dtype: str
    shape: list[int]
    requires_grad: bool = False
    trained: bool = False  # it requires gradients, or once did
    new: bool = False  # a parameter that the ranks have never agreed on


Outline = Mapping[str, Sequence[Any]]
"""An `Entry` for each name."""


def imitate(module: nn.Module, own: Outline, other: Outline) -> None:
    """Add the tensors that this rank lacks, since it ran out of data before they appeared.

    Their values are left to be copied.
    """
    layers, done = dict(module.named_modules()), set()
    device = next(module.parameters()).device
    for path, entry in ((path, Entry(*entry)) for path, entry in other.items()):
        owner, _, name = path.rpartition(".")
        if (layer := layers.get(owner)) is None or entry.kind == Kind.CACHE or path in done:
            continue
        if path in own and list(own[path][:3]) == list(entry[:3]):
            if entry.requires_grad and not Entry(*own[path]).requires_grad:
                module.get_parameter(path).requires_grad_()
            continue
        plain = path.removesuffix("_orig")
        if plain != path and plain in own and f"{plain}_mask" in other:
            prune.identity(layer, name.removesuffix("_orig"))
            done.add(f"{plain}_mask")
        elif f"{path}_orig" in own and f"{path}_mask" in own:
            prune.remove(layer, name)
        elif path in own or getattr(layer, name, None) is None:
            tensor = torch.zeros(entry.shape, dtype=getattr(torch, entry.dtype), device=device)
            if entry.kind == Kind.PARAMETER:
                setattr(layer, name, nn.Parameter(tensor, entry.requires_grad))
            elif hasattr(layer, name):
                setattr(layer, name, tensor)
            else:
                layer.register_buffer(name, tensor)


def common(outlines: Sequence[Outline], leader: int) -> tuple[dict[str, Entry], list[str]]:
    """The leader's entries that all ranks have, and the names of the others but for caches."""
    shared = {
        name: Entry(*entry)
        for name, entry in outlines[leader].items()
        if all(name in each and each[name][:3] == entry[:3] for each in outlines)
    }
    saved = {name for each in outlines for name, entry in each.items() if entry[0] != Kind.CACHE}
    return shared, sorted(saved - shared.keys())

"""Lets torch.distributed.checkpoint find the keys of a wrapper that leaves DDP's prefix out."""

from __future__ import annotations

import functools

from torch import nn

from switchsum import _imports, compat


def accept_bare_names(wrapper: type[nn.Module]) -> None:
    translate = functools.partial(_with_prefix, wrapper)
    _imports.after_import(
        "torch.distributed.checkpoint.state_dict",
        lambda: compat.translate_checkpoint_names(translate),
    )


def _with_prefix(wrapper: type[nn.Module], model: nn.Module, key: str) -> str:
    """A key of `model.state_dict()` as DDP would have it."""
    for path, layer in model.named_modules():
        if isinstance(layer, wrapper) and key.startswith(head := path and f"{path}."):
            return f"{head}module.{key.removeprefix(head)}"
    return key

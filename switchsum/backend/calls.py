"""The many ways in which torch calls a process group, and how a call is described."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hostagent.ipc.request import Codec

_LONGEST_DESCRIPTION = 200


def describe(name: str, tensors: Iterable[Tensor], *details: object) -> str:
    """What every rank must agree on, such as "all_reduce(float32[1000], SUM)"."""
    shown = [
        f"{'sparse ' * t.is_sparse}{str(t.dtype)[6:]}[{t.numel()}]{' on a GPU' * t.is_cuda}"
        for t in tensors
    ]
    text = ", ".join([*shown, *map(str, details)])
    if len(text) > _LONGEST_DESCRIPTION:
        text = f"{text[:_LONGEST_DESCRIPTION]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"{name}({text})"


def options_of(kind: Any, given: Any, field: str, **named: Any) -> Any:
    """Torch's own code also calls with a bare operation or root in place of the options."""
    if isinstance(given, kind):
        return given
    options = kind()
    for value in given, named.get("op"), named.get("root"):
        if value is not None:
            setattr(options, field, value)
    if named.get("timeout") is not None:
        options.timeout = named["timeout"]
    return options


def timeout_of(opts: Any) -> float:
    """The seconds that a call's options allow it, or 0 if they leave that to the group."""
    return max(float(opts.timeout.total_seconds()), 0.0) if opts is not None else 0.0


def listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def nested(tensors: list[Any]) -> list[list[Tensor]]:
    return [tensors] if tensors and isinstance(tensors[0], Tensor) else tensors


def called_by_powersgd() -> bool:
    """That hook starts collectives from futures' callbacks. Their order, among the next bucket's,
    is the same on all ranks only if each future is complete before the hook goes on."""
    module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook")
    frame: Any = sys._getframe(2)
    for _ in range(4):
        if module is None or frame is None:
            break
        if frame.f_globals is module.__dict__:
            return True
        frame = frame.f_back
    return False


def needs_native_future(tensor: Tensor, codec: Codec) -> bool:
    """DDP's float16 hook in C++ refuses a future that was made in Python."""
    if tensor.dtype != torch.float16 or not tensor.is_cpu or not tensor.is_contiguous():
        return False
    # That hook's tensor is new, while a bucket of a float16 model shares its memory with views.
    if codec.carries_halves and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2:
        return False
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code.co_name not in ("all_reduce", "allreduce_coalesced")

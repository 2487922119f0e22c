"""SWITCHSUM_FALLBACK=gossip: a script's own DistributedDataParallel gossips.

Such a script has no `join()` to say when it needs one model. So the ranks average their copies at
its barriers, when a framework evaluates, saves or ends, and at exit.
"""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from switchsum import compat, optimizers
from switchsum.adaptive import obstacles
from switchsum.adaptive.controller import ModeController
from switchsum.adaptive.graphs import Graphs
from switchsum.adaptive.integrations import ddp as adaptive
from switchsum.adaptive.integrations import frameworks
from switchsum.adaptive.integrations.wrapper import AdaptiveDataParallel
from switchsum.backend.group import ProcessGroupSwitchsum

_Original = Callable[..., Any]


class _Models:
    """Those that this module has taken over, in the order that all ranks share."""

    def __init__(self) -> None:
        self._controllers: list[tuple[weakref.ref[ModeController], int]] = []
        self.explained = False  # the script has a DDP, or has been told that it lacks one
        self.after_eval: weakref.WeakKeyDictionary[DistributedDataParallel, Graphs]
        self.after_eval = weakref.WeakKeyDictionary()
        self.failing = False  # the script has called sys.exit with an error

    def add(self, modes: ModeController) -> None:
        self._controllers.append((weakref.ref(modes), threading.get_ident()))

    def gossiping(self) -> list[ModeController]:
        """Only the calling thread's: a checkpoint's thread has barriers too."""
        own = (each() for each, thread in self._controllers if thread == threading.get_ident())
        return [modes for modes in own if modes is not None and modes.in_phase]

    def average(self) -> None:
        for modes in self.gossiping():
            modes.average()

    def finish(self) -> None:
        for modes in self.gossiping():
            modes.finish()

    def on_step(self, _: Optimizer) -> None:
        if not self.explained and isinstance(dist.group.WORLD, ProcessGroupSwitchsum):
            self.explained = True
            if dist.get_world_size() > 1:
                obstacles.say(obstacles.NO_DDP, dist.get_rank())


_models = _Models()


@functools.cache
def install() -> None:
    compat.intercept(DistributedDataParallel.forward, _forward)
    compat.intercept(DistributedDataParallel.join, _join)
    compat.intercept(DistributedDataParallel.join_hook, _join_hook)
    compat.intercept(dist.barrier, _barrier)
    sys.exit = functools.wraps(sys.exit)(functools.partial(_exit, sys.exit))
    optimizers.before_any_step().add(_models.on_step)


@compat.hide_from_compiler
def _is_for_us(ddp: DistributedDataParallel) -> bool:
    _models.explained = True
    group = ddp.process_group
    ours = isinstance(group, ProcessGroupSwitchsum) and group.size() > 1
    return ours and not isinstance(ddp, AdaptiveDataParallel)


@compat.hide_from_compiler
def _take_over(ddp: DistributedDataParallel) -> None:
    if not adaptive.is_undecided(ddp):
        return
    if why := obstacles.HOOK if compat.has_comm_hook(ddp) else obstacles.in_layers(ddp.module):
        return adaptive.detach(ddp, why)
    for earlier in _models.gossiping():
        if earlier.trains(ddp.module):
            earlier.finish()
    adaptive.attach(ddp, None, "gossip")
    if (modes := adaptive.controller(ddp)) is not None:
        _models.add(modes)
        frameworks.follow(_models.average, _models.finish)
        atexit.register(_at_exit, weakref.ref(modes.group))  # so it runs before the group's own


def _forward(original: _Original, ddp: Any, /, *inputs: Any, **keywords: Any) -> Any:
    if not _is_for_us(ddp):
        return original(ddp, *inputs, **keywords)
    # One rank alone may validate without no_grad(), so a pass after eval() is no step until a
    # backward pass has followed one.
    step = ddp.module.training or (graphs := _after_eval(ddp)).any_used
    if step and torch.is_grad_enabled():
        _take_over(ddp)
    output = adaptive.forward(ddp, original, inputs, keywords, step)
    if not step:
        graphs.follow(output)
    return output


@compat.hide_from_compiler
def _after_eval(ddp: DistributedDataParallel) -> Graphs:
    return _models.after_eval.setdefault(ddp, Graphs())


def _join(original: _Original, ddp: Any, *more: Any, **named: Any) -> Any:
    if not _is_for_us(ddp):
        return original(ddp, *more, **named)
    _take_over(ddp)
    return adaptive.join(ddp, original, *more, **named)


def _join_hook(original: _Original, ddp: Any, **named: Any) -> Any:
    if _is_for_us(ddp):
        adaptive.detach(ddp, obstacles.JOIN)
    return original(ddp, **named)


def _barrier(
    original: _Original, group: object = None, async_op: bool = False, *more: Any, **named: Any
) -> Any:
    for modes in [] if async_op else _models.gossiping():
        if modes.group is (group or dist.group.WORLD):
            modes.at_barrier()
    return original(group, async_op, *more, **named)


def _exit(original: _Original, status: object = None, /) -> Any:
    """Python does not tell an exit handler the status."""
    if threading.current_thread() is threading.main_thread():
        _models.failing = status not in (None, 0)
    return original(status)


def _at_exit(reference: weakref.ref[ProcessGroupSwitchsum]) -> None:
    raised = hasattr(sys, "last_value") or _models.failing
    if (group := reference()) is not None and not raised:
        group.finish_models()

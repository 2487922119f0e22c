"""Finds the boundaries between a script's steps.

A step is a backward pass outside `no_sync`, with the forward passes before it. Counting those and
not the optimizer's calls keeps ranks in line when GradScaler skips a call on one of them.
"""

from __future__ import annotations

import enum
import statistics
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_TIMED_STEPS = 9


class Pass(enum.Enum):
    FIRST = enum.auto()  # of a step
    FURTHER = enum.auto()  # before the step's backward pass
    REPEATED = enum.auto()  # after it, within one call of an optimizer such as L-BFGS


class Steps:
    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        optimizer: Optimizer,
        stepping: Callable[[], None],
        stepped: Callable[[], None],
    ) -> None:
        """`stepping` and `stepped` are called before and after each of the optimizer's steps."""
        self.optimizers = [optimizer]  # then those of the other parameters, as they show up
        self.count = 0
        self.syncing = True  # whether the last forward pass was outside `no_sync`
        self.pending = False  # there are gradients that the optimizer has not used
        self.scaler: torch.amp.GradScaler | None = None
        self.opened_at = time.monotonic()
        self._stepping, self._stepped = stepping, stepped
        self._unclaimed = set(map(id, parameters)) - held_by(optimizer)
        self._open = self._complete = False
        self._in_optimizer = self._in_closure = self._has_run = False
        self._durations: deque[float] = deque(maxlen=_TIMED_STEPS)

        handles = [
            optimizer.register_step_pre_hook(_weakly(self._before_optimizer)),
            optimizer.register_step_post_hook(_weakly(self._after_optimizer)),
        ]
        if self._unclaimed:
            handles.append(register_optimizer_step_pre_hook(_weakly(self._on_any_optimizer)))
        on_gradient = _weakly(self._on_gradient)
        handles += [p.register_post_accumulate_grad_hook(on_gradient) for p in parameters]
        for handle in handles:
            weakref.finalize(self, handle.remove).atexit = False

    def open(self) -> Pass:
        """A training forward pass begins."""
        again, self._in_closure = self._in_closure, self._in_optimizer
        if self._open and not self._complete:
            return Pass.FURTHER
        if self._open and again:
            self._complete = False
            return Pass.REPEATED
        if self._open:
            self._durations.append(time.monotonic() - self.opened_at)
        self.close()
        self._open = True
        self.start_clock()
        return Pass.FIRST

    def start_clock(self) -> None:
        self.opened_at = time.monotonic()

    def close(self) -> bool:
        """Return whether a step was begun that has had no backward pass to end it."""
        unfinished = self._open and not self._complete
        self.count += self._open and self._complete
        self._open = self._complete = False
        return unfinished

    def step_seconds(self) -> float:
        """The median time of recent steps, or 0 if not known.

        It is also 0 until the optimizer has run, which puts off a resync until the GradScaler
        has been found.
        """
        return statistics.median(self._durations) if self._durations and self._has_run else 0.0

    def _on_gradient(self, _: torch.Tensor) -> None:
        self.pending = True
        self._complete |= self.syncing

    def _on_any_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if claimed := self._unclaimed and self._unclaimed & held_by(optimizer):
            self._unclaimed -= claimed
            self.optimizers.append(optimizer)

    def _before_optimizer(self, *_: object) -> None:
        self._in_optimizer = self._has_run = True
        # A script does not hand over its GradScaler, so look for it among the callers.
        frame: Any = sys._getframe()
        while self.scaler is None and frame is not None:
            if frame.f_code is torch.amp.GradScaler.step.__code__:
                self.scaler = frame.f_locals["self"]
            frame = frame.f_back
        self._stepping()

    def _after_optimizer(self, *_: object) -> None:
        self._in_optimizer = self._in_closure = self.pending = False
        self._stepped()


def held_by(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """A hook that does not keep the wrapper alive."""
    reference = weakref.WeakMethod(method)

    def hook(*arguments: object) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return hook

"""Tells when Trainer or Lightning is about to use the model as a whole. Neither is imported."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

_followed: set[type] = set()


def follow(average: Callable[[], None], finish: Callable[[], None]) -> None:
    """`average` is called before they evaluate or save, and `finish` when training ends."""

    def if_needed(control: Any) -> None:
        if control.should_training_stop:
            finish()  # before the last checkpoint, and before the best one is loaded
        elif control.should_evaluate or control.should_save:
            average()

    if handler := _new_class("transformers.trainer_callback", "CallbackHandler"):
        _wrap(handler, "on_step_end", after=if_needed)
        _wrap(handler, "on_epoch_end", after=if_needed)
        _wrap(handler, "on_train_end", before=finish)
    for package in "lightning.pytorch", "pytorch_lightning":
        if strategy := _new_class(f"{package}.strategies", "Strategy"):
            _wrap(strategy, "on_validation_start", before=average)
            _wrap(strategy, "on_train_end", before=finish)
        if trainer := _new_class(package, "Trainer"):
            _wrap(trainer, "save_checkpoint", before=average)


def _new_class(module: str, name: str) -> type | None:
    found: type | None = getattr(sys.modules.get(module), name, None)
    if found is None or found in _followed:
        return None
    _followed.add(found)
    return found


def _wrap(
    owner: type,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[Any], None] = lambda _: None,
) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **keywords: Any) -> Any:
        before()
        after(result := original(*arguments, **keywords))
        return result

    setattr(owner, name, method)

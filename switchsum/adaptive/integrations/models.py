"""The DDPs of an unedited script that have been taken over, for its framework's callback."""

from __future__ import annotations

import weakref

from torch import nn

from switchsum.adaptive.controller import ModeController


class Models:
    """In the order that all ranks share."""

    def __init__(self) -> None:
        self._controllers: list[weakref.ref[ModeController]] = []

    def add(self, controller: ModeController) -> None:
        self._controllers.append(weakref.ref(controller))

    def unite(self) -> None:
        for controller in self._awaited():
            controller.unite()

    def finish(self, module: nn.Module | None = None) -> None:
        """All, or those that train some of this module's weights."""
        for controller in self._awaited():
            if module is None or controller.trains(module):
                controller.finish()

    def _awaited(self) -> list[ModeController]:
        alive = (reference() for reference in self._controllers)
        return [each for each in alive if each is not None and each.is_awaited]


models = Models()

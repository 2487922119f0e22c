"""Hooks that last for as long as their objects do."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from switchsum import compat


class Listeners:
    """Methods to call, in the order of their arrival. It keeps none of their objects alive."""

    def __init__(self) -> None:
        self._methods: list[weakref.WeakMethod[Callable[..., None]]] = []

    def __bool__(self) -> bool:
        return bool(self._methods)

    def add(self, method: Callable[..., None]) -> None:
        self._methods = [each for each in self._methods if each() is not None]
        self._methods.append(weakref.WeakMethod(method))

    @compat.hide_from_compiler
    def call(self, *arguments: object) -> None:
        for reference in self._methods:
            if (method := reference()) is not None:
                method(*arguments)

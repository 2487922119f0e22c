"""The agent's one event loop, which serves the connections and heartbeats of all its groups.

Nothing that runs on it may block. Its thread starts with the first group, and sleeps while there
is none.
"""

from __future__ import annotations

import asyncio
import functools
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from hostagent import threads

T = TypeVar("T")

_NAME = "event loop"
_starting = threading.Lock()


def get() -> asyncio.AbstractEventLoop:
    """Raises OSError or RuntimeError if it cannot start."""
    with _starting:
        return _start()


def is_current() -> bool:
    return threading.current_thread().name == _NAME


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """From another thread: run it on the loop, and return its result or raise its exception."""
    return asyncio.run_coroutine_threadsafe(work, get()).result()


@functools.cache
def _start() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    try:
        threads.start(_NAME, loop.run_forever, None)
    except RuntimeError:
        loop.close()
        raise
    return loop

"""Starts the agent's threads, each with a name and with somebody to hear of its failure."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

Failed = Callable[[Exception], None]
"""For a thread of a process group, it ends the group with that error."""


@contextlib.contextmanager
def reporting(failed: Failed | None) -> Iterator[None]:
    """Log an exception, and pass it to `failed` in place of raising it."""
    try:
        yield
    except Exception as error:
        log.exception("the thread %s failed", threading.current_thread().name)
        if failed is not None:
            failed(error)


def start(name: str, work: Callable[[], object], failed: Failed | None) -> threading.Thread:
    """`failed` is None only for a thread that no group depends on."""
    thread = threading.Thread(target=reporting(failed)(work), name=name, daemon=True)
    thread.start()
    return thread

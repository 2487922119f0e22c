"""Starts the agent's threads, each with a name and with somebody to hear of its failure."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

Failed = Callable[[Exception], None]
"""For a thread of a process group, it ends the group with that error."""


def report(error: Exception, failed: Failed | None) -> None:
    log.error("work on the thread %s failed", threading.current_thread().name, exc_info=error)
    if failed is not None:
        failed(error)


class OutOfThreads(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "the agent cannot start another thread; raise the limit on processes (ulimit -u, "
            "or the cgroup's pids.max), or destroy the groups that are no longer used"
        )


@contextlib.contextmanager
def reporting(failed: Failed | None) -> Iterator[None]:
    """Log an exception, and pass it to `failed` in place of raising it."""
    try:
        yield
    except Exception as error:
        report(error, failed)


def start(name: str, work: Callable[[], object], failed: Failed | None) -> threading.Thread:
    """`failed` is None only for a thread that no group depends on. Raises OutOfThreads."""
    thread = threading.Thread(target=reporting(failed)(work), name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        raise OutOfThreads from None
    return thread

"""Frees an agent from the cores of the one rank that happened to start it."""

from __future__ import annotations

import contextlib
import os
import threading

_lock = threading.Lock()


def include(pid: int) -> None:
    """Let every thread of this process also run wherever that process may."""
    with _lock, contextlib.suppress(OSError):  # the rank may have gone
        own = os.sched_getaffinity(os.getpid())
        if (cores := own | os.sched_getaffinity(pid)) == own:
            return
        done: set[str] = set()
        # A thread that starts meanwhile may inherit the old cores.
        while threads := set(os.listdir("/proc/self/task")) - done:
            for thread in threads:
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)
            done |= threads

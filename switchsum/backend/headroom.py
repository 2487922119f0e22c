"""Makes sure that a rank has the descriptors and threads for one more group, before it forms.

Gloo aborts the process that runs out of either halfway, and leaves the other ranks waiting.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from hostagent.ipc import descriptors
from switchsum.backend.connection import Failure

_THREADS = 6  # for the new group, and for what the earlier ones start on demand
_DESCRIPTORS = 24  # the same, beside one for each rank
_SCRIPTS_DESCRIPTORS = 256  # that the script should have left for its own files


def require_descriptors(ranks: int) -> None:
    """Raises Failure. The soft limit stays while it suffices: `select` fails above 1,024."""
    needed = _DESCRIPTORS + ranks
    if descriptors.free() < needed + 2 * ranks + _SCRIPTS_DESCRIPTORS:
        descriptors.lift_limit()
        if descriptors.free() < needed:
            raise Failure(
                "the rank has run out of file descriptors; raise its hard limit (ulimit -Hn), "
                "or destroy the groups that are no longer used"
            )


@contextlib.contextmanager
def threads_held() -> Iterator[None]:
    """Hold threads in reserve, as ranks that share a cap must do at once. Raises Failure."""
    over, held = threading.Event(), []
    try:
        try:
            for _ in range(_THREADS):
                thread = threading.Thread(target=over.wait, name="switchsum-reserve", daemon=True)
                thread.start()
                held.append(thread)
        except RuntimeError:
            raise Failure(
                "the rank cannot start another thread; raise the limit on processes (ulimit -u, "
                "or the cgroup's pids.max), or destroy the groups that are no longer used"
            ) from None
        yield
    finally:
        over.set()
        for thread in held:
            thread.join()

"""The handles that collectives return."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from switchsum.backend.connection import Failure

_NO_TIMEOUT = timedelta(0)
_SLICE_SECONDS = 0.1


class Work(dist.Work):
    """A collective's outcome. A failure is raised by `wait`, and by the future.

    The thread that finishes it never waits for a lock, which an interrupted caller could hold.
    """

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        # Lets the thread that is to finish the work do so, if that is the one that asks about it.
        # With True, it raises on a thread that could never see the work end.
        self.hurry: Callable[[Work, bool], None] = lambda *_: None
        self._outputs = outputs
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self.settled = False
        self._promises: list[torch.futures.Future[Any]] = []
        self._future: torch.futures.Future[Any] | None = None

    def settle(self, error: BaseException | None) -> None:
        self._error, self.settled = error, True

    def announce(self) -> None:
        """After `settle`: wake those that wait, and run the future's callbacks."""
        self._running.release()
        self._keep_promises()

    def finish(self) -> Work:
        self.settle(None)
        self.announce()
        return self

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        if not self.settled:
            self._block(timeout)
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        if not self.settled:
            self.hurry(self, True)  # a wait for the future would pass this class by
        if self._future is None:
            devices: list[Any] = list({t.device for t in self._outputs if t.is_cuda})
            promise: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            # Only an exception out of a callback marks a future as failed for C++, where DDP waits.
            future = promise.then(lambda _: self.result())
            self._promises.append(promise)
            self._future = future
        if self.settled:
            self._keep_promises()
        return self._future

    def _block(self, timeout: timedelta | None) -> None:
        self.hurry(self, True)
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        while not self.settled:
            if (left := deadline - time.monotonic()) <= 0:
                raise Failure(f"the collective has not finished after {timeout}")
            # In slices: Python runs no handler for a signal that another thread has taken.
            if self._running.acquire(timeout=min(left, _SLICE_SECONDS)):
                self._running.release()

    def _keep_promises(self) -> None:
        while self._promises:
            try:
                promise = self._promises.pop()
            except IndexError:  # another thread was quicker
                return
            promise.set_result(None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        if not self.settled:
            self.hurry(self, False)
        return self.settled

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error


class Transfer(dist.Work):
    """A send or a receive that Gloo carries."""

    def __init__(
        self, inner: dist.Work, after: Callable[[], None], explain: Callable[[Exception], Exception]
    ) -> None:
        super().__init__()
        self._inner, self._after, self._explain = inner, after, explain

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        try:
            finished = self._inner.wait(timeout or _NO_TIMEOUT)
        except RuntimeError as error:
            raise self._explain(error) from None
        self._after()
        return finished

    def is_completed(self) -> bool:
        return self._inner.is_completed()

    def _source_rank(self) -> int:
        return self._inner._source_rank()

    source_rank = _source_rank

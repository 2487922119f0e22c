"""The handles that collectives return."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from switchsum.backend.connection import Failure

_NO_TIMEOUT = timedelta(0)


class Work(dist.Work):
    """A collective's outcome. A failure is raised by `wait`, and by the future."""

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._outputs = outputs
        self._error: BaseException | None = None
        self._lock = threading.Lock()
        self._running = threading.Lock()
        self._running.acquire()
        self._over = False
        self._promise: torch.futures.Future[Any] | None = None
        self._future: torch.futures.Future[Any] | None = None

    def finish(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._error, self._over, promise = error, True, self._promise
        self._running.release()
        if promise is not None:
            promise.set_result(None)

    def wait(self, timeout: timedelta | None = _NO_TIMEOUT) -> bool:
        if not self._over:
            if not self._running.acquire(timeout=timeout.total_seconds() if timeout else -1):
                raise Failure(f"the collective has not finished after {timeout}")
            self._running.release()
        if self._error is not None:
            raise self._error
        return True

    def get_future(self) -> torch.futures.Future[Any]:
        # Only an exception out of a callback marks a future as failed for C++, where DDP waits.
        with self._lock:
            if self._future is not None:
                return self._future
            devices: list[Any] = list({t.device for t in self._outputs if t.is_cuda})
            promise: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
            self._promise = promise
            self._future = promise.then(lambda _: self.result())
            over = self._over
        if over:
            promise.set_result(None)
        return self._future

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def is_completed(self) -> bool:
        return self._over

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

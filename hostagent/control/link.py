"""The agent's link to its controllers: one thread, and one connection for each endpoint."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from controlplane.api.client import AsyncClient, ControllerError, Endpoint
from hostagent import threads

T = TypeVar("T")

_RETRY_SECONDS = 0.25


class Connection(AsyncClient):
    """Shared by all groups that name one endpoint."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self.users = 0
        self._asking: asyncio.Task[None] | None = None

    async def outlast(self, outage: ControllerError) -> None:
        """Wait until the controller answers, or fails in another way. One task asks for all."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(outage))
        await asyncio.shield(self._asking)

    async def close(self) -> None:
        if self._asking is not None:
            self._asking.cancel()
        await super().close()

    async def _ask(self, outage: ControllerError) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                return await self.ping()
            except ControllerError as error:
                if error.args != outage.args:
                    return None


class Link:
    """Its thread starts with the first use, and owns the connections."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards `_loop`
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connections: dict[Endpoint, Connection] = {}

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run it on the link's thread. Raises OSError or OutOfThreads if that cannot start."""
        with self._lock, contextlib.ExitStack() as undo:
            if self._loop is None:
                undo.callback(work.close)
                undo.callback((loop := asyncio.new_event_loop()).close)
                threads.start("controller", loop.run_forever, None)
                undo.pop_all()
                self._loop = loop
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    @contextlib.asynccontextmanager
    async def connected(self, endpoint: Endpoint) -> AsyncIterator[Connection]:
        """For work that was submitted. Raises ControllerError if the endpoint is malformed."""
        if endpoint not in self._connections:
            self._connections[endpoint] = Connection(endpoint)
        connection = self._connections[endpoint]
        connection.users += 1
        try:
            yield connection
        finally:
            connection.users -= 1
            if not connection.users:
                await self._connections.pop(endpoint).close()


link = Link()

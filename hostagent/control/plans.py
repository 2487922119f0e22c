"""Keeps one group in touch with the controller, off the path of its collectives."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import ControllerError, Endpoint
from hostagent import threads
from hostagent.control.link import Connection, link
from hostagent.control.ways import Origin, Ways

_REFUSED_RETRY_SECONDS = 10.0
_KEPT_SECONDS = 0.2  # for which a plan stays, while the ways of the next are tried
# Having no controller is a fault only in a job that insists on a switch.
_NO_CONTROLLER = "no controller is set (SWITCHSUM_CONTROLLER)"
_NO_SWITCH = "it runs without a switch or server"

_Call = Callable[[Connection], Awaitable[None]]


class PlanWatcher:
    """`plan` is the controller's last word, once this host's ways to its trees are open. It
    outlives the controller, as its leases do.

    Any thread may call its methods, and only `wait` and `close` wait. Its coroutines run on the
    link's thread.
    """

    def __init__(
        self,
        endpoint: Endpoint | None,
        request: pb.AttendRequest,
        changed: Callable[[], None],
        failed: threads.Failed,
        origin: Origin,
    ) -> None:
        """`changed` is called after each new plan, on the link's thread, so it must not block."""
        self._changed, self._failed = changed, failed
        self.plan = pb.Plan(reason="the controller has not answered")
        self.error: ControllerError | None = None  # why the controller is out of reach, if it is
        self._request = request
        self._granted = self.plan  # the controller's last word, whatever the ways
        self._withholding: asyncio.TimerHandle | None = None
        self._ways: Ways | None = None
        self._abandoned = pb.AbandonRequest()
        self._settled = threading.Event()
        self._lock = threading.Lock()  # guards `_closed`, so that no callback follows `close`
        self._closed = False
        self._connection: Connection | None = None
        self._gossip: pb.Gossip | None = None
        self._activity: pb.Activity | None = None
        self._published = self._status()  # what the controller is known to have
        self._publishing = asyncio.Lock()
        self._watching: Future[None] | None = None
        if endpoint is None:
            self._miss(ControllerError(_NO_CONTROLLER if request.insists else _NO_SWITCH))
        else:
            self._ways = Ways(origin, endpoint, request, self._obstruct, self._show, self._fail)
            self._watching = link.submit(self._watch(endpoint, self._ways))

    def wait(self, timeout: float) -> None:
        """Wait for leases, or for a reason to expect none soon."""
        self._settled.wait(timeout)

    def abandon(self, version: int, reason: str, silent: Sequence[str] = ()) -> None:
        """Ask for new leases in place of those of a plan that the hosts have left.

        `silent` has the addresses of the servers that are to blame.
        """
        job, group = self._request.job, self._request.group
        self._abandoned = pb.AbandonRequest(
            job=job, group=group, version=version, reason=reason[:200], silent=silent
        )
        if self._granted.version == version:
            self._soon(self._abandon)

    def suspect(self, trees: Sequence[pb.Tree]) -> None:
        """Sums through these have stalled. Find out why, before a plan uses them again."""
        if self._watching is not None:
            link.submit(self._suspect(trees))

    @property
    def warning(self) -> str:
        """An obstacle that keeps the group off some switch or server, if there is one."""
        return self._granted.warning

    def publish(self, gossip: pb.Gossip | None) -> None:
        """Have the controller show that the group gossips, or no longer does."""
        self._gossip = gossip
        self._soon(self._publish)

    def publish_activity(self, activity: pb.Activity) -> None:
        """The controller also tells from this whether the group is busy enough for leases."""
        if activity != self._published.activity or activity != self._activity:
            self._activity = activity
            self._soon(self._publish)

    def report_rates(self, rates: pb.MeasureRequest) -> None:
        rates.job, rates.group = self._request.job, self._request.group
        self._soon(lambda connection: connection.measure(rates))

    def close(self) -> None:
        """Give the leases back."""
        with self._lock:
            self._closed = True
        if self._watching is not None:
            self._watching.cancel()
            self._watching = None  # it refers to the call, and that keeps the connection open
        if self._ways is not None:
            self._ways.await_port()

    def _soon(self, call: _Call) -> None:
        if self._watching is not None:
            link.submit(self._try(call))

    async def _try(self, call: _Call) -> None:
        with threads.reporting(self._fail), contextlib.suppress(ControllerError):
            if self._connection is not None:
                await call(self._connection)

    async def _abandon(self, connection: Connection) -> None:
        # A controller that misses this sends the plan again when it is back, and hears it then.
        await connection.abandon(self._abandoned)

    async def _suspect(self, trees: Sequence[pb.Tree]) -> None:
        with threads.reporting(self._fail):
            if self._ways is not None:
                self._ways.suspect(trees)
                self._show()

    async def _obstruct(self, request: pb.ObstructRequest) -> None:
        if self._connection is None:
            raise ControllerError("the group does not attend")
        await self._connection.obstruct(request)

    async def _publish(self, connection: Connection) -> None:
        async with self._publishing:
            if self._connection is not None and (status := self._status()) != self._published:
                self._published = pb.PublishRequest()  # a call that fails may have arrived
                await connection.publish(status)
                self._published = status

    def _status(self) -> pb.PublishRequest:
        job, group = self._request.job, self._request.group
        return pb.PublishRequest(job=job, group=group, gossip=self._gossip, activity=self._activity)

    async def _watch(self, endpoint: Endpoint, ways: Ways) -> None:
        with threads.reporting(self._fail), contextlib.closing(ways):
            try:
                async with link.connected(endpoint) as connection:
                    await self._keep_attending(connection)
            except ControllerError as error:
                self._miss(error)

    async def _keep_attending(self, connection: Connection) -> None:
        while True:
            try:
                await self._attend(connection)
            except ControllerError as error:
                self._miss(error)
                if error.refused:
                    await asyncio.sleep(_REFUSED_RETRY_SECONDS)
                else:
                    await connection.outlast(error)

    async def _attend(self, connection: Connection) -> None:
        try:
            async with contextlib.aclosing(connection.attend(self._request)) as plans:
                async for plan in plans:
                    if self._connection is None:
                        self._connection = connection
                        self._publish_again()
                    self._take(plan)
        finally:
            self._connection = None

    def _publish_again(self) -> None:
        """A controller that has restarted knows nothing."""
        if self._gossip is not None or self._activity is not None:
            self._published = pb.PublishRequest()
            self._soon(self._publish)

    def _take(self, plan: pb.Plan) -> None:
        assert self._ways is not None
        self._granted, self.error = plan, None
        self._ways.follow(plan.trees)
        self._show()
        self._request.last_version = max(self._request.last_version, plan.version)
        if plan.trees and plan.version == self._abandoned.version:
            self._soon(self._abandon)

    def _show(self, patient: bool = True) -> None:
        """Make the controller's plan this host's, unless one of its ways is in doubt."""
        assert self._ways is not None
        plan, doubted = self._granted, self._ways.doubted(self._granted.trees)
        if doubted is not None and patient:
            if self._withholding is None:
                loop = asyncio.get_running_loop()
                self._withholding = loop.call_later(_KEPT_SECONDS, self._show, False)
            return
        if self._withholding is not None:
            self._withholding.cancel()
            self._withholding = None
        if doubted is not None:
            reason = f"{self._request.name} is trying the way to {doubted.switch}"
            plan = pb.Plan(reason=reason, waiting=True)
        self.plan = plan
        with self._lock:
            if not self._closed:
                self._changed()
        if not plan.waiting:
            self._settled.set()

    def _miss(self, error: ControllerError) -> None:
        self.error = error
        if not self._granted.trees:
            self.plan = self._granted = pb.Plan(reason=self._request.declines or str(error))
        self._settled.set()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            if not self._closed:
                self._failed(error)

"""Keeps one group in touch with the controller, off the path of its collectives."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Client, ControllerError, Endpoint, Plans
from hostagent import threads

_RETRY_SECONDS = 0.25
_REFUSED_RETRY_SECONDS = 10.0


class PlanWatcher:
    """`plan` is the controller's last word. It outlives the controller, as its leases do."""

    def __init__(
        self,
        endpoint: Endpoint | None,
        request: pb.AttendRequest,
        changed: Callable[[], None],
        failed: threads.Failed,
    ) -> None:
        """`changed` is called, on the watcher's thread, after each new plan."""
        self._changed, self._failed = changed, failed
        self.plan = pb.Plan(reason="the controller has not answered")
        self._request = request
        self._abandoned = pb.AbandonRequest()
        self._settled, self._closed = threading.Event(), threading.Event()
        self._client: Client | None = None
        self._plans: Plans | None = None
        self._gossip: pb.Gossip | None = None
        self._activity: pb.Activity | None = None
        self._publisher = ThreadPoolExecutor(1, "status")
        try:
            if endpoint is None:
                raise ControllerError("no controller is set (SWITCHSUM_CONTROLLER)")
            self._client = Client(endpoint)
        except ControllerError as error:
            self._miss(error)
        else:
            threads.start("plans", functools.partial(self._attend, self._client), failed)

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
        if self.plan.version == version:
            threads.start("abandon", self._report, self._failed)

    def publish(self, gossip: pb.Gossip | None) -> None:
        """Have the controller show that the group gossips, or no longer does. It never waits."""
        self._gossip = gossip
        self._publish_soon()

    def publish_activity(self, activity: pb.Activity) -> None:
        self._activity = activity
        self._publish_soon()

    def report_rates(self, rates: pb.MeasureRequest) -> None:
        """It never waits."""
        rates.job, rates.group = self._request.job, self._request.group
        with contextlib.suppress(RuntimeError):  # closed
            self._publisher.submit(self._measure, rates)

    def _measure(self, rates: pb.MeasureRequest) -> None:
        if self._client is not None:
            with contextlib.suppress(ControllerError):
                self._client.measure(rates)

    def _publish_soon(self) -> None:
        with contextlib.suppress(RuntimeError):  # closed
            self._publisher.submit(self._publish)

    def close(self) -> None:
        """Give the leases back."""
        self._closed.set()
        self._publisher.shutdown(wait=False, cancel_futures=True)
        if self._plans is not None:
            self._plans.cancel()
        if self._client is not None:
            self._client.close()

    def _report(self) -> None:
        # A controller that misses this sends the plan again when it is back, and hears it then.
        if self._client is not None:
            with contextlib.suppress(ControllerError):
                self._client.abandon(self._abandoned)

    def _publish(self) -> None:
        job, group = self._request.job, self._request.group
        if self._client is not None:
            with contextlib.suppress(ControllerError):
                self._client.publish(
                    pb.PublishRequest(
                        job=job, group=group, gossip=self._gossip, activity=self._activity
                    )
                )

    def _miss(self, error: ControllerError) -> None:
        if not self.plan.trees:
            self.plan = pb.Plan(reason=self._request.declines or str(error))
        self._settled.set()

    def _attend(self, client: Client) -> None:
        while not self._closed.is_set():
            try:
                self._plans = client.attend(self._request)
                for plan in self._plans:
                    self.plan = plan
                    self._changed()
                    self._request.last_version = max(self._request.last_version, plan.version)
                    if not plan.waiting:
                        self._settled.set()
                    if plan.trees and plan.version == self._abandoned.version:
                        self._report()
            except ControllerError as error:
                self._miss(error)
                self._closed.wait(_REFUSED_RETRY_SECONDS if error.refused else _RETRY_SECONDS)

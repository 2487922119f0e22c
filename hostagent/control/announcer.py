"""Tells a group's first rank which path the group is on, and what its user has to put right."""

from __future__ import annotations

import logging

from controlplane.api.client import Topic
from hostagent.control.plans import PlanWatcher
from hostagent.group.layout import Layout
from hostagent.group.requests import RequestQueue
from hostagent.ipc import messages
from hostagent.ipc.request import Path

log = logging.getLogger(__name__)

_MAX_NAMES = 4


class Announcer:
    """A START says that all is as it was set up, and may be silenced. A NOTE is a warning."""

    def __init__(
        self,
        join: messages.Join,
        layout: Layout,
        requests: RequestQueue,
        plans: PlanWatcher,
        has_controller: bool,
    ) -> None:
        self._job, self._jobs, self._forced = join.job, join.jobs, join.forced
        self._layout, self._requests, self._plans = layout, requests, plans
        self._wants_switch = (
            has_controller and len(layout.hosts) > 1 and join.forced in (None, "switch")
        )
        self._started = self._obstructed = self._idle = False
        self._last_reason = self._told_lockout = ""

    def path_taken(self, path: Path, reason: str) -> None:
        """For the group's first path, and each later one."""
        self._last_reason, start = reason, ""
        # An idle group makes room for its job's busy ones. That is no news, nor is its return.
        was_idle, self._idle = self._idle, path == Path.PEER and self._plans.plan.idle
        if self._idle or was_idle:
            pass
        elif self._jobs and not self._started:
            jobs = ", ".join(self._jobs)
            self._tell(messages.NOTE, f"a group that joins the jobs {jobs} takes the peer path")
        elif path == Path.PEER and (self._started or self._wants_switch):
            self._tell(messages.NOTE, f"job {self._job} is on the peer path: {reason}")
        elif self._started:
            self._tell(messages.NOTE, f"job {self._job} is back on the switch path")
        else:
            start = f"job {self._job} starts on {self._describe(path)}"
        if not self._started:
            self._started = True
            self._tell(messages.START, start)

    def tick(self) -> None:
        """An obstacle on the way to a switch needs the user, and so do other credentials."""
        if not (self._started and self._wants_switch):
            return
        if (warning := self._plans.warning) not in ("", self._last_reason) and not self._obstructed:
            self._tell(messages.NOTE, f"job {self._job}: {warning}")
        self._obstructed = bool(warning)
        if (error := self._plans.error) is None:
            self._told_lockout = ""
        elif error.topic == Topic.CREDENTIALS and (text := str(error)) != self._told_lockout:
            self._told_lockout = text
            if text not in self._last_reason:
                self._tell(messages.NOTE, f"job {self._job} gets no more slots: {text}")

    def _describe(self, path: Path) -> str:
        layout = self._layout
        if (hosts := len(layout.hosts)) == 1:
            return "one host, so its ranks' sums cross no network"
        lanes = f"in {layout.codec.precision}-bit lanes"
        if path == Path.PEER:
            asked = f", as SWITCHSUM_PATH is {self._forced}" if self._forced else ""
            return f"the peer path{asked}: its {hosts} hosts sum among themselves, {lanes}"
        plan = self._plans.plan
        names = list(dict.fromkeys(t.address if plan.on_servers else t.switch for t in plan.trees))
        kinds = ("the server at", "the servers at") if plan.on_servers else ("switch", "switches")
        through = f"{kinds[len(names) > 1]} {', '.join(names[:_MAX_NAMES])}"
        if more := len(names[_MAX_NAMES:]):
            through += f" and {more} more"
        if plan.on_servers and not self._forced:  # their share follows the rates
            through = f"through {through}, as far as that is quicker than among themselves"
        elif (share := sum(tree.share for tree in plan.trees)) < 0.995 and not self._forced:
            through = f"{share:.0%} of each tensor through {through} and the rest among themselves"
        else:
            through = f"through {through}"
        return f"the switch path: its {hosts} hosts sum {through}, {lanes}"

    def _tell(self, kind: bytes, text: str) -> None:
        if text:
            log.info("%s", text)
        if self._layout.local[0] == 0:
            self._requests.tell(0, kind + text.encode())

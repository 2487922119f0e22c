"""The process group for torchft's Manager, which forms a new one of ours for each quorum."""

from __future__ import annotations

import numbers
import secrets
from datetime import timedelta

from torchft.process_group import ProcessGroupWrapper

from switchsum import compat
from switchsum.backend import patches, rendezvous
from switchsum.backend.calls import duration
from switchsum.backend.connection import Failure
from switchsum.backend.group import ProcessGroupSwitchsum
from switchsum.backend.registration import Asked


class QuorumGroup(ProcessGroupWrapper):  # type: ignore[misc]
    """A failed collective fails its work, and the Manager then asks for a new quorum."""

    _pg: ProcessGroupSwitchsum | None

    def __init__(self, timeout: timedelta | float) -> None:
        if not isinstance(timeout, timedelta | numbers.Real):
            raise TypeError(f"timeout must be a timedelta or seconds, not {timeout!r}")
        if duration(timeout) <= timedelta(0):
            raise ValueError(f"timeout is {timeout!r}; give a time above zero")
        super().__init__(duration(timeout))
        self._job = ""

    def getBackendName(self) -> str:
        return "torchft-switchsum"

    def errored(self) -> Exception | None:
        cause = self._pg and self._pg.cause
        return Failure(cause) if cause else None

    def abort(self, errored: bool = True) -> None:
        if self._pg is not None:
            self._pg.hang_up("this replica has left the quorum's group")
        super().abort(errored)

    def shutdown(self) -> None:
        if self._pg is not None:
            self._pg.shutdown()
        super().shutdown()

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if self._pg is not None:
            self._pg.set_timeout(timeout)

    def _create_pg(self, store: compat.Store, rank: int, size: int) -> ProcessGroupSwitchsum:
        patches.install()
        # Errors name ranks by their replicas' numbers, if the script has given those numbers.
        labels = list(self._global_ranks or ())
        labels = labels if len(labels) == len(set(labels)) == size else list(range(size))
        # The job keeps its name, and so its agents, for as long as any replica lives.
        store.set(f"known job/{rank}", self._job)
        known = filter(None, rendezvous.gather(store, "known job", labels, self._timeout))
        name = next(known, None) or store.compare_set("new job", "", f"job-{secrets.token_hex(3)}")
        self._job = bytes(name).decode()
        return ProcessGroupSwitchsum(store, rank, size, self._timeout, labels, Asked(job=self._job))

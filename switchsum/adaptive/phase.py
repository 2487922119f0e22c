"""One phase of gossip, as a rank lives it."""

from __future__ import annotations

import time

from hostagent.ipc.signals import Word
from switchsum.adaptive.client import GossipClient
from switchsum.adaptive.replica import Replica, Weights
from switchsum.backend.connection import Failure
from switchsum.backend.group import ProcessGroupSwitchsum

MOST_STEPS_ALONE = 8  # since a rank's last exchange


class GossipPhase:
    def __init__(
        self, group: ProcessGroupSwitchsum, client: GossipClient, weights: Weights
    ) -> None:
        """Publish the weights. All ranks must have, before any takes a step."""
        self._group, self._client, self._status = group, client, client.copy.status
        self._replica = Replica(weights, client.copy)
        self.count = self._replica.count
        self._exchanges, self._steps_alone = self._status.exchanges, 0
        # Others call an odd rank about once a step. It asks for an exchange only if none has.
        self._request_after = (2,) if group.rank() % 2 else range(MOST_STEPS_ALONE + 1)
        self._status.stepped_at = time.monotonic()
        client.begin(self.count)

    def stepped(self) -> None:
        """The optimizer has changed the weights."""
        client, status = self._client, self._status
        client.receive()
        if self._steps_alone + 1 >= MOST_STEPS_ALONE:
            self._await_exchange()
        if status.exchanges != self._exchanges:
            self._exchanges, self._steps_alone = status.exchanges, 0
        self._steps_alone += 1
        self._replica.merge()
        if self._steps_alone in self._request_after:
            client.send(Word.EXCHANGE)
        self._update_stats()

    def pause(self) -> None:
        """Start no more exchanges. Once all ranks have, `end` takes in the last."""
        self._client.request(Word.PAUSE)

    def end(self) -> None:
        self._replica.merge()
        self._update_stats()
        del self._replica
        self._client.copy.discard()

    def _update_stats(self) -> None:
        counters = self._group.counters
        counters.gossip_bytes = max(counters.gossip_bytes, self._status.sent)
        counters.distance = self._status.distance

    def _await_exchange(self) -> None:
        status, timeout = self._status, self._group.timeout
        deadline = time.monotonic() + timeout
        self._client.wait(
            lambda: status.exchanges != self._exchanges or time.monotonic() > deadline
        )
        if status.exchanges == self._exchanges:
            raise Failure(
                f"gossip failed: the exchange with rank {status.partner} has not ended after "
                f"{timeout:g} s; the agents are alive, so a rank is frozen or the network too slow"
            )

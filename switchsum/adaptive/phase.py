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
        self._group, self._client, self._board = group, client, client.copy.board
        self._replica = Replica(weights, client.copy)
        self.count = self._replica.count
        self._exchanges, self._alone = self._board.exchanges, 0
        # Others call an odd rank about once a step. It asks for an exchange only if none has.
        self._wishes = (2,) if group.rank() % 2 else range(MOST_STEPS_ALONE + 1)
        self._board.stepped_at = time.monotonic()
        client.begin(self.count)

    def stepped(self) -> None:
        """The optimizer has changed the weights."""
        client, board = self._client, self._board
        client.listen()
        if self._alone + 1 >= MOST_STEPS_ALONE:
            self._await_exchange()
        if board.exchanges != self._exchanges:
            self._exchanges, self._alone = board.exchanges, 0
        self._alone += 1
        self._replica.merge()
        if self._alone in self._wishes:
            client.say(Word.STEPPED)
        self._count()

    def pause(self) -> None:
        """Start no more exchanges. Once all ranks have, `end` takes in the last."""
        self._client.ask(Word.PAUSE)

    def end(self) -> None:
        self._replica.merge()
        self._count()
        del self._replica
        self._client.copy.discard()

    def _count(self) -> None:
        counters = self._group.counters
        counters.gossip_bytes = max(counters.gossip_bytes, self._board.sent)
        counters.distance = self._board.distance

    def _await_exchange(self) -> None:
        board, timeout = self._board, self._group.timeout
        deadline = time.monotonic() + timeout
        self._client.wait(lambda: board.exchanges != self._exchanges or time.monotonic() > deadline)
        if board.exchanges == self._exchanges:
            raise Failure(
                f"gossip failed: the exchange with rank {board.partner} has not ended after "
                f"{timeout:g} s; the agents are alive, so a rank is frozen or the network too slow"
            )

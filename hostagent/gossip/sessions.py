"""Serves the gossip connections of one process group on this host."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping

from hostagent.gossip.member import Calls
from hostagent.gossip.session import GossipSession, route
from hostagent.ipc.connection import RankConnection, RankGone
from hostagent.ipc.model import Copy
from hostagent.ipc.signals import Attach, Signal, Word
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import GOSSIP_KINDS, Mesh


class GossipSessions:
    """A session for each model. `_lock` guards the adding and removing of sessions and ranks."""

    def __init__(self, mesh: Mesh, create: Callable[[Attach], GossipSession]) -> None:
        self._create = create
        self._lock = threading.Lock()
        self._by_model: dict[int, GossipSession] = {}
        mesh.handlers.update(dict.fromkeys(GOSSIP_KINDS, self._deliver))

    def serve(
        self,
        connection: RankConnection,
        attach: Attach,
        copy: Copy,
        calls: Callable[[], Mapping[str, Calls]],
    ) -> None:
        """Return when the rank drops its model, or the group ends. Raises ValueError."""
        with self._lock:
            session = self._by_model.get(attach.model) or self._create(attach)
            if attach.rank in session.members:
                raise ValueError(f"two processes claim to be rank {attach.rank}")
            self._by_model[attach.model] = session
            session.add_rank(attach.rank, connection, copy, calls)
        try:
            connection.send(Signal(Word.OK).pack())
            with contextlib.suppress(RankGone):
                while True:
                    session.handle(attach.rank, Signal.unpack(connection.receive_any()))
        finally:
            with self._lock:
                session.remove_rank(attach.rank)
                if not session.members:
                    del self._by_model[attach.model]

    def _deliver(self, host: int, tag: Tag, body: Bytes) -> bool:
        if (session := self._by_model.get(route(tag)[0])) is not None:
            session.deliver(tag, body)
        return True

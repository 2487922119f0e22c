"""Finishes between the hosts what the switch left unfinished.

A host either finishes an attempt on the switch or calls a failover, never both, and tells every
host that calls which it did. So all callers hear the same answers. If some host finished, they
copy its result. Otherwise they copy each block that any of them has, and the rest is summed anew.
"""

from __future__ import annotations

import threading

from hostagent.collectives import kinds
from hostagent.collectives.collective import Collective, Group, Objection, Statement, compare
from hostagent.transport.connection import Bytes, Tag
from hostagent.transport.mesh import Kind

_FINISHED = b"\0"


class Failover:
    """Other hosts' calls come on the reading threads; the lock guards what they note."""

    def __init__(self, group: Group) -> None:
        self._group, self._mesh = group, group.detector.mesh
        self._lock = threading.Lock()
        self._callers: list[tuple[int, Tag]] = []
        self.given_up = Objection()  # to the newest plan that some host has given up
        self._mesh.handlers.update({Kind.FAILOVER: self._on_call, Kind.FETCH: self._on_fetch})

    def answer_callers(self) -> bool:
        """Tell those that ask about a collective that has ended here. True if others wait."""
        requests = self._group.requests
        with self._lock:
            ended = [(h, tag) for h, tag in self._callers if requests.kept(tag.collective)]
            self._callers = [caller for caller in self._callers if caller not in ended]
            waiting = bool(self._callers)
        for host, tag in ended:
            self._mesh.send(host, tag, _FINISHED)
        return waiting

    def call(self, collective: Collective, objection: Objection) -> list[Statement] | None:
        """Return every host's statement, or None if a finished host's result was copied."""
        layout, tag = self._group.layout, collective.tag(Kind.FAILOVER)
        own = Statement(collective.description, *objection, collective.holdings())
        with self._lock:
            self._note(own)
        answers = self._mesh.exchange(tag, own.pack())
        with self._lock:  # this host's own call has answered theirs
            self._callers = [(host, theirs) for host, theirs in self._callers if theirs > tag]

        if finished := [host for host, answer in answers.items() if len(answer) == len(_FINISHED)]:
            source = finished[layout.index % len(finished)]
            self._mesh.send(source, collective.tag(Kind.FETCH), own.body)
            collective.receive_result(source)
            return None
        theirs = {host: Statement.unpack(answer) for host, answer in answers.items()}
        return compare(layout, {**theirs, layout.index: own})

    def _note(self, said: Statement) -> None:
        if said.version > self.given_up.version:
            self.given_up = said.objection

    def _on_call(self, host: int, tag: Tag, message: Bytes) -> bool:
        if len(message) != len(_FINISHED):
            said = Statement.unpack(message)
            with self._lock:
                self._note(said)
                self._callers.append((host, tag))
            # If the collective ends in C just after this look, the group's thread answers.
            self._group.requests.interrupt()
            self.answer_callers()
        return False

    def _on_fetch(self, host: int, tag: Tag, holdings: Bytes) -> bool:
        if (kept := self._group.requests.kept(tag.collective)) is None:
            raise ValueError("a peer asked for a result that was never promised")
        kinds.view(self._group, kept).send_result(host, holdings)
        return True

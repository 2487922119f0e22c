"""Finishes between the hosts what the switch left unfinished.

A host either finishes an attempt on the switch or calls for a failover, never both, and tells every
host that calls which it did. So all callers hear the same answers. If some host finished, they
copy its result. Otherwise they copy each block that any of them has, and the rest is summed anew.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hostagent.collectives.collective import Collective
from hostagent.collectives.tensor import Blocks, Bytes, Tensor
from hostagent.group.layout import Layout
from hostagent.transport.connection import Tag
from hostagent.transport.mesh import Kind, Mesh

_PIECE_BLOCKS = 1 << 15
_FINISHED = b"\0"
_HEAD = struct.Struct("!QHH")


class Statement(NamedTuple):
    """What a host says to the others about a collective."""

    description: bytes
    version: int  # of a plan: the one on offer, or the one given up; otherwise 0
    reason: str = ""  # for giving it up
    body: bytes = b""

    def pack(self) -> bytes:
        reason = self.reason.encode()
        head = _HEAD.pack(self.version, len(self.description), len(reason))
        return head + self.description + reason + self.body

    @staticmethod
    def unpack(message: Bytes) -> Statement:
        version, described, reasoned = _HEAD.unpack_from(message.data)
        text = message[_HEAD.size :].tobytes()
        end = described + reasoned
        return Statement(text[:described], version, text[described:end].decode(), text[end:])


def compare(layout: Layout, statements: Mapping[int, Statement]) -> list[Statement]:
    """Put the statements in the order of their hosts, if they are about the same collective."""
    ordered = sorted(statements.items())
    layout.require_agreement((layout.ranks[host], said.description) for host, said in ordered)
    return [said for _, said in ordered]


def _unpack_bits(bits: bytes, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count).view(np.bool_)


class Failover:
    def __init__(self, layout: Layout, mesh: Mesh) -> None:
        self._layout, self._mesh = layout, mesh
        self._lock = threading.Lock()
        self._kept: Collective | None = None
        self._callers: list[tuple[int, Tag]] = []
        self.given_up = (0, "")  # the newest plan that some host has given up, and why
        mesh.handlers.update({Kind.FAILOVER: self._on_call, Kind.FETCH: self._on_fetch})

    def keep(self, collective: Collective) -> None:
        """This host finished on the switch. It keeps the result until the others have it."""
        with self._lock:
            self._kept = collective
            if not self._callers:
                return
            tag = Tag(Kind.FAILOVER, collective.number, collective.attempt)
            callers = self._take_callers(tag)
        for host in callers:
            self._mesh.send(host, tag, _FINISHED)

    def kept(self) -> int | None:
        kept = self._kept
        return None if kept is None else kept.number

    def release(self, number: int) -> None:
        with self._lock:
            if self.kept() == number:
                self._kept = None

    def call(self, collective: Collective, version: int, reason: str) -> list[Statement] | None:
        """Give up plan `version` (0: none). Return None if a finished host's result was copied.

        Otherwise return every host's statement, with `collective.blocks` cut down to those that no
        host has.
        """
        tensor, blocks, me = collective.tensor, collective.blocks, self._layout.index
        body = collective.payload if tensor is None else np.packbits(tensor.done[blocks]).tobytes()
        own = Statement(collective.description, version, reason, body)
        with self._lock:
            self._note(own)
        tag = Tag(Kind.FAILOVER, collective.number, collective.attempt)
        answers = self._mesh.exchange(tag, own.pack())
        with self._lock:
            self._take_callers(tag)

        copy = tag._replace(kind=Kind.COPY)
        if finished := [host for host, answer in answers.items() if len(answer) == len(_FINISHED)]:
            source = finished[me % len(finished)]
            self._mesh.send(source, tag._replace(kind=Kind.FETCH), body)
            if tensor is None:
                collective.gathered = self._mesh.receive(source, copy).tobytes()
            else:
                self._receive(source, copy, tensor, blocks[~tensor.done[blocks]])
            return None

        theirs = {host: Statement.unpack(answer) for host, answer in answers.items()}
        statements = compare(self._layout, {**theirs, me: own})
        if tensor is not None and not any(said.body.strip(b"\0") for said in statements):
            # Some hosts may not have heard that other sums joined this one, so those leave again.
            if collective.attempt == 0 and len(tensor.parts) > 1:
                collective.take(tensor.with_parts(tensor.parts[:1]))
        elif tensor is not None:
            has = [_unpack_bits(said.body, len(blocks)) for said in statements]
            unclaimed, claims = ~np.logical_and.reduce(has), []
            for done in has:  # the first host that has a block sends it to those that lack it
                claims.append(np.flatnonzero(done & unclaimed))
                unclaimed &= ~done
            for host in self._layout.others:
                lacking = claims[me][~has[host][claims[me]]]
                self._send(host, copy, tensor, blocks[lacking])
            for host in self._layout.others:
                lacking = claims[host][~has[me][claims[host]]]
                self._receive(host, copy, tensor, blocks[lacking])
            collective.blocks = blocks[unclaimed]
        return statements

    def _send(self, host: int, tag: Tag, tensor: Tensor, blocks: Blocks) -> None:
        for start in range(0, len(blocks), _PIECE_BLOCKS):
            self._mesh.send(host, tag, tensor.results(blocks[start : start + _PIECE_BLOCKS]))

    def _receive(self, host: int, tag: Tag, tensor: Tensor, blocks: Blocks) -> None:
        for start in range(0, len(blocks), _PIECE_BLOCKS):
            tensor.store(blocks[start : start + _PIECE_BLOCKS], self._mesh.receive(host, tag))

    def _note(self, said: Statement) -> None:
        if said.version > self.given_up[0]:
            self.given_up = said.version, said.reason

    def _take_callers(self, tag: Tag) -> list[int]:
        callers = [host for host, theirs in self._callers if theirs == tag]
        self._callers = [(host, theirs) for host, theirs in self._callers if theirs > tag]
        return callers

    def _on_call(self, host: int, tag: Tag, message: Bytes) -> bool:
        if len(message) == len(_FINISHED):
            return False
        said = Statement.unpack(message)
        with self._lock:
            self._note(said)
            if self.kept() != tag.collective:
                self._callers.append((host, tag))
                return False
        self._mesh.send(host, tag, _FINISHED)
        return True

    def _on_fetch(self, host: int, tag: Tag, has: Bytes) -> bool:
        kept, copy = self._kept, tag._replace(kind=Kind.COPY)
        if kept is None or kept.number != tag.collective:
            raise ValueError("a peer asked for a result that was never promised")
        if kept.tensor is None:
            self._mesh.send(host, copy, kept.gathered)
        else:
            lacking = kept.blocks[~_unpack_bits(has.tobytes(), len(kept.blocks))]
            self._send(host, copy, kept.tensor, lacking)
        return True

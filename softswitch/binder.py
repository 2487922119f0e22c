"""Decides who may send to a guarded UDP port: those that answer a challenge with a valid key.

`p4src.binding` has the messages. Nothing is kept for a sender until it has answered.
"""

import contextlib
import secrets
import socket
import struct
import time
from collections.abc import Callable
from typing import NamedTuple

from p4src import binding
from p4src.binding import Kind, Message
from softswitch.datapath import Datapath

_DIVERTED = struct.Struct("!16sHI")  # as in port.c: the sender, and the size of its datagram
_CHALLENGE_NS = 10 * 10**9  # for which one may be answered
_QUIET_NS = 50 * 10**6  # between two challenges that a sender has not asked for
_LIFETIME_NS = int(binding.LIFETIME_SECONDS * 10**9)
_SWEEP_SECONDS = 5.0


class _Bound(NamedTuple):
    outer: bytes
    stamp: int


class Binder:
    """It belongs to the thread that is in `run`. Any other may call `stop`."""

    def __init__(
        self,
        datapath: Datapath,
        port: int,
        link: socket.socket,
        secret: bytes,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        """Adds the UDP socket `link` to the datapath, as a port that only bound senders pass."""
        self._datapath, self._port, self._link, self._secret = datapath, port, link, secret
        self._clock, self._began = clock, clock()
        self._cookie_key = secrets.token_bytes(binding.SECRET_BYTES)
        self._bound: dict[bytes, _Bound] = {}  # by inner address
        self._inner_of: dict[bytes, bytes] = {}
        self._challenged: set[bytes] = set()
        self._quiet_until = self._next_sweep = 0
        datapath.add_port(port, link)
        own = binding.pack_inner(binding.SERVER_ADDRESS, binding.SERVER_PORT)
        self._diverted = datapath.guard_port(port, own)
        self._diverted.settimeout(_SWEEP_SECONDS)

    def run(self) -> None:
        """Until `stop`."""
        while True:
            with contextlib.suppress(TimeoutError):
                if not (record := self._diverted.recv(256)):
                    return
                self._take(record)
            self._sweep()

    def stop(self) -> None:
        self._diverted.shutdown(socket.SHUT_RD)

    def _now(self) -> int:
        return self._clock() - self._began

    def _take(self, record: bytes) -> None:
        address, port, size = _DIVERTED.unpack_from(record)
        outer, message = address + port.to_bytes(2), Message.parse(record[_DIVERTED.size :])
        if message is None:
            # Perhaps a host whose NAT has given it another address.
            if size >= binding.MESSAGE_BYTES and self._may_prompt(outer):
                self._challenge(outer)
        elif message.kind is Kind.HELLO:
            self._challenge(outer)
        elif message.kind is Kind.ANSWER:
            key = binding.key_for(self._secret, message.inner)
            if self._is_fresh(outer, message) and message.proves(key):
                self._accept(outer, message, key, size)

    def _may_prompt(self, outer: bytes) -> bool:
        if (now := self._now()) >= self._quiet_until:
            self._challenged, self._quiet_until = set(), now + _QUIET_NS
        first = outer not in self._challenged
        self._challenged.add(outer)
        return first

    def _cookie(self, outer: bytes, stamp: int) -> bytes:
        return binding.digest(self._cookie_key, outer + stamp.to_bytes(8))

    def _challenge(self, outer: bytes) -> None:
        now = self._now()
        self._send(outer, Message(Kind.CHALLENGE, b"", now, self._cookie(outer, now)).pack())

    def _is_fresh(self, outer: bytes, answer: Message) -> bool:
        """Whether its challenge went to that address, and after those of the bindings it ends."""
        rivals = map(self._bound.get, (answer.inner, self._inner_of.get(outer, b"")))
        oldest = max([self._now() - _CHALLENGE_NS, *(each.stamp for each in rivals if each)])
        expected = self._cookie(outer, answer.stamp)
        return answer.stamp >= oldest and secrets.compare_digest(answer.cookie, expected)

    def _accept(self, outer: bytes, answer: Message, key: bytes, size: int) -> None:
        inner = answer.inner
        if self._inner_of.get(outer) != inner:
            if not self._datapath.bind(self._port, outer, inner):
                return
            self._forget(inner)
            self._forget(self._inner_of.get(outer, b""))
        self._bound[inner], self._inner_of[outer] = _Bound(outer, answer.stamp), inner
        self._send(outer, answer._replace(kind=Kind.ACCEPT).signed(key).pack(size))

    def _forget(self, inner: bytes) -> None:
        if old := self._bound.pop(inner, None):
            del self._inner_of[old.outer]

    def _sweep(self) -> None:
        if (now := self._now()) >= self._next_sweep:
            self._next_sweep = now + int(_SWEEP_SECONDS * 10**9)
            for inner, bound in list(self._bound.items()):
                if bound.stamp < now - _LIFETIME_NS:
                    self._datapath.unbind(self._port, inner)
                    self._forget(inner)

    def _send(self, outer: bytes, datagram: bytes) -> None:
        family = self._link.family
        address = socket.inet_ntop(family, outer[12 if family == socket.AF_INET else 0 : 16])
        with contextlib.suppress(OSError):  # as good as lost
            self._link.sendto(datagram, socket.MSG_DONTWAIT, (address, int.from_bytes(outer[16:])))

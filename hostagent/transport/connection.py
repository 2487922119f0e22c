"""Intact, ordered messages to one other agent, over whichever of the routes to it works.

A message is cut into numbered frames, which are kept until the other end acknowledges them. The
receiver drops what is damaged or what it already has, and puts the rest in order.

Every frame echoes the last serial that its sender has read on that route. TCP keeps the order, so
a frame that the echo has passed and the acknowledgement has not was damaged, and is sent again.
While frames are unacknowledged a timer asks for echoes, which finds a damaged last one too.

The fabric's route crosses the very switch that may fail, so hosts that share a second network keep
a spare there. When the route changes, all unacknowledged frames are sent again on the new one.
"""

from __future__ import annotations

import asyncio
import functools
import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hostagent import threads
from hostagent.transport import frames, loop
from hostagent.transport.damage import DamageRecord
from hostagent.transport.frames import BODY_BYTES, HEADER_BYTES, Flag, Header
from hostagent.transport.frames import Bytes as Bytes
from hostagent.transport.route import Route

MAX_MESSAGE_BYTES = 256 << 20
WINDOW_BYTES = 8 << 20  # sent and not yet acknowledged
DETOUR_SECONDS = 1.0  # for which a route owes an echo while another gives them, to be left
PROBE_SECONDS = 0.1

# Of one frame: those repaired without waiting for the timer, those that make its route one to
# avoid, and those that end the trying.
_QUICK_LOSSES, _ROUTE_LOSSES, _MAX_LOSSES = 3, 12, 32
_AVOID_SECONDS = 30.0


class Tag(NamedTuple):
    kind: int
    collective: int
    attempt: int = 0


class Events(NamedTuple):
    """What a connection tells its owner, on the event loop."""

    deliver: Callable[[Tag, Bytes], None]
    lost: Callable[[], None]  # every route has closed
    garbled: Callable[[], None]  # damage goes on, and nothing gets through
    rerouted: Callable[[], None]
    failed: threads.Failed  # one of the above has raised


@dataclass(slots=True)
class _Frame:
    tag: Tag
    body: bytes | memoryview
    check: int
    flags: int
    number: int = 0
    serial: int = 0  # with which it was last sent; 0 while it waits to be sent again
    losses: int = 0

    @property
    def size(self) -> int:
        return HEADER_BYTES + len(self.body)


_ECHO, _PROBE = (_Frame(Tag(0, 0), b"", frames.check(b""), flags) for flags in (0, Flag.ASK))


class PeerConnection:
    """It belongs to the event loop. Any thread may read it, and call `send`.

    The loop always reads, so two hosts that send to each other cannot jam.
    """

    def __init__(self, streams: Sequence[socket.socket]) -> None:
        """`streams` come in the order of preference."""
        self._loop = loop.get()
        self._routes = [Route(stream, self._loop) for stream in streams]
        self._route = self._routes[0]
        self._events: Events | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.asked: float | None = None  # since when the other end owes a sign of life

        self._room = threading.Condition()  # guards the next three
        self._queued: deque[_Frame] = deque()  # never sent yet
        self._held = 0  # bytes, queued or unacknowledged
        self._hopeless = False  # no sender waits any longer
        self._unacknowledged: deque[_Frame] = deque()
        self._repeats: deque[_Frame] = deque()  # those of them that are to be sent again
        self._numbered = self._flying = 0
        self._drained: asyncio.Future[None] | None = None

        self._received = 0  # all frames up to this number
        self._early: dict[int, tuple[Header, Bytes]] = {}
        self._message = bytearray()  # as far as it has come
        self._damage = DamageRecord()

    @property
    def damaged(self) -> int:
        """Frames that arrived damaged."""
        return sum(route.decoder.damaged for route in self._routes)

    @property
    def detoured(self) -> bool:
        return self._route is not self._routes[0]

    @property
    def heard_on_first_route(self) -> float:
        return self._routes[0].heard

    def start(self, events: Events) -> None:
        self._events = events
        for route in self._routes:
            route.start(
                functools.partial(self._guard, self._read, route),
                functools.partial(self._guard, self._flush, route),
            )
        self._pump()

    def send(self, tag: Tag, body: bytes, wait: bool = True) -> int:
        """Return the bytes that it takes on the wire.

        With `wait`, first wait until less than a window is held. The loop itself never waits.
        """
        if len(body) > MAX_MESSAGE_BYTES:
            raise ValueError(f"a message cannot have over {MAX_MESSAGE_BYTES} bytes")
        view = memoryview(body)
        parts = [view[at : at + BODY_BYTES] for at in range(0, len(body) or 1, BODY_BYTES)]
        cut = [_Frame(tag, part, frames.check(part), 0) for part in parts]
        cut[-1].flags = Flag.LAST
        size = len(body) + HEADER_BYTES * len(cut)
        with self._room:
            if wait and not loop.is_current():
                self._room.wait_for(lambda: self._held < WINDOW_BYTES or self._hopeless)
            if not any(route.open for route in self._routes):
                return size
            self._queued.extend(cut)
            self._held += size
        self._loop.call_soon_threadsafe(self._guard, self._pump)
        return size

    def pulse(self, tag: Tag, body: bytes) -> None:
        """Send a short message that may be lost, on every route, and ask for a sign of life."""
        self._ask(_Frame(tag, body, frames.check(body), Flag.LAST | Flag.ASK))

    def shun_first_route(self, shunned: bool) -> None:
        """Keep to the spare, if there is one, or no longer."""
        self._routes[0].avoided_until = math.inf if shunned else 0.0
        self._choose_route()
        self._guard(self._pump)

    def drained(self) -> asyncio.Future[None]:
        """Done once the other end has all that was sent, or can no longer get it."""
        self._drained = self._loop.create_future()
        self._release(0)
        return self._drained

    def close(self) -> None:
        """Drop what is unsent. Threads that wait to send return, and no event follows."""
        self._events = self.asked = None
        if self._timer is not None:
            self._timer.cancel()
        for route in self._routes:
            route.close()
        self._unacknowledged.clear()
        self._repeats.clear()
        self._early.clear()
        self._message = bytearray()
        with self._room:
            self._queued.clear()
            self._release(self._held)

    def _guard(self, work: Callable[..., None], *arguments: Route) -> None:
        if (events := self._events) is None:
            return
        try:
            work(*arguments)
        except Exception as error:
            threads.report(error, events.failed)  # before the hang-up is taken for a death
            self.close()
            events.lost()

    # ---- Sending ----

    def _pump(self) -> None:
        """Frames are made only as the kernel takes them, so echoes and heartbeats pass them."""
        route = self._route
        while route.open and not route.backlog:
            if self._repeats:
                frame = self._repeats.popleft()
            elif self._queued and self._flying < WINDOW_BYTES:
                self._numbered += 1
                frame = self._queued.popleft()
                frame.number = self._numbered
                self._unacknowledged.append(frame)
                self._flying += frame.size
            else:
                break
            self._write(route, frame)
            frame.serial = route.written
        if self._held:
            self._set_timer()

    def _flush(self, route: Route) -> None:
        route.flush()
        self._pump()

    def _write(self, route: Route, frame: _Frame) -> None:
        """A frame without a number is dropped where the route is stuck."""
        if not route.open or (not frame.number and route.backlog > 2 * BODY_BYTES):
            return
        route.written += 1
        counts = route.written, route.read, frame.number, self._received
        header = Header(route.salt, *counts, frame.flags, *frame.tag, len(frame.body), frame.check)
        route.write(header.pack(), frame.body)

    def _ask(self, frame: _Frame) -> None:
        now = time.monotonic()
        for route in self._routes:
            if route.open:
                self.asked, route.asked = self.asked or now, route.asked or now
                self._write(route, frame)

    def _set_timer(self) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(PROBE_SECONDS, self._guard, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._choose_route()
        if self._unacknowledged and not self._unacknowledged[0].serial and not self._repeats:
            self._repeats.append(self._unacknowledged[0])
        self._pump()
        if self._held:
            self._ask(_PROBE)

    def _acknowledge(self, route: Route, header: Header, now: float) -> None:
        if header.echo > route.echoed:
            route.echoed, route.asked, route.answered = header.echo, None, now
        waiting, freed = self._unacknowledged, 0
        while waiting and waiting[0].number <= header.acknowledged:
            freed += waiting.popleft().size
        while self._repeats and self._repeats[0].number <= header.acknowledged:
            self._repeats.popleft()
        if freed:
            self._flying -= freed
            self._release(freed)
        if waiting and route is self._route and 0 < waiting[0].serial <= header.echo:
            self._repair(waiting[0], now)

    def _repair(self, frame: _Frame, now: float) -> None:
        frame.serial = 0
        frame.losses += 1
        if frame.losses <= _QUICK_LOSSES:
            self._repeats.appendleft(frame)
        elif frame.losses >= _MAX_LOSSES:
            self._give_up()
        elif frame.losses % _ROUTE_LOSSES == 0:
            self._route.avoided_until = now + _AVOID_SECONDS

    def _release(self, size: int) -> None:
        with self._room:
            self._held -= size
            self._room.notify_all()
        if not self._held and self._drained is not None and not self._drained.done():
            self._drained.set_result(None)

    def _give_up(self) -> None:
        with self._room:
            reported, self._hopeless = self._hopeless, True
            self._room.notify_all()
        if not reported and self._events is not None:
            self._events.garbled()

    # ---- The choice of route ----

    def _best_route(self) -> Route:
        routes = [route for route in self._routes if route.open]
        overdue = max((route.answered for route in routes), default=0) - DETOUR_SECONDS
        alive = [route for route in routes if route.asked is None or route.asked >= overdue]
        now = time.monotonic()
        return min(alive, key=lambda route: max(route.avoided_until, now), default=self._route)

    def _choose_route(self) -> None:
        if (best := self._best_route()) is self._route:
            return
        self._route, self._repeats = best, self._unacknowledged.copy()
        for frame in self._repeats:
            frame.serial = 0
        if self._events is not None:
            self._events.rerouted()

    # ---- Receiving ----

    def _read(self, route: Route) -> None:
        try:
            arrived = route.receive()
        except EOFError:
            return self._hang_up(route)
        if arrived is None:
            return None
        now = route.heard = time.monotonic()
        self.asked = None
        damaged, owes_echo = route.decoder.damaged, False
        for header, body in arrived:
            route.read = header.serial
            owes_echo |= bool(header.number or header.flags & Flag.ASK)
            self._acknowledge(route, header, now)
            if body is not None:
                self._damage.note_intact()
                self._accept(header, body)
            if self._events is None:
                return None
        if route.decoder.searching or route.decoder.damaged > damaged:
            self._damage.note_damage(now)
            if self._damage.hopeless:
                self._give_up()
        written = route.written
        self._pump()
        if owes_echo and route.written == written:
            self._write(route, _ECHO)
        # A peer that stood still answers on both routes at once, so the choice can wait a moment.
        if len(self._routes) > 1 and self._best_route() is not self._route:
            self._set_timer()
        return None

    def _accept(self, header: Header, body: Bytes) -> None:
        if header.number > self._received:
            self._early[header.number] = header, body
        elif not header.number and header.flags & Flag.LAST:
            self._deliver(header, body)
        while self._received + 1 in self._early:
            self._received += 1
            self._damage.note_progress()
            header, body = self._early.pop(self._received)
            if header.flags & Flag.LAST and not self._message:
                self._deliver(header, body)
                continue
            self._message += body.data
            if len(self._message) > MAX_MESSAGE_BYTES:
                raise ValueError(f"a peer sent a message of over {MAX_MESSAGE_BYTES} bytes")
            if header.flags & Flag.LAST:
                message, self._message = self._message, bytearray()
                self._deliver(header, np.frombuffer(message, np.uint8))

    def _deliver(self, header: Header, body: Bytes) -> None:
        if self._events is not None:
            tag = Tag(header.kind, header.collective, header.attempt)
            self._events.deliver(tag, body)

    def _hang_up(self, route: Route) -> None:
        route.close()
        if any(each.open for each in self._routes):
            return self._set_timer()  # an agent that leaves closes the others too
        if self._damage.explains_hang_up(time.monotonic()):
            self._give_up()
        events = self._events
        self.close()
        return None if events is None else events.lost()

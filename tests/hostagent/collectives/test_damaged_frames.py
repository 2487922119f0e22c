"""Every field of the peer path's frames is damaged. No bit of a result changes."""

import contextlib
import random
import select
import socket
import struct
import threading
from typing import NamedTuple

import pytest

from tests.support import damage
from tests.support.hosts import Ended, Hosts

PART, TOTAL, FOLDED = range(3)
FRAME = struct.Struct("<QQQIIIIQ")


class Frame(NamedTuple):
    """As in engine/native/link.h."""

    number: int
    check: int
    digest: int
    first: int
    end: int
    collective: int
    kind: int
    seal: int


def fields_of(frame, message):
    """The bytes of each field of a frame, and of what follows it."""
    sizes = dict(zip(Frame._fields, map(struct.calcsize, FRAME.format[1:]), strict=True))
    sizes["bulk"] = 4 * (frame.end - frame.first)
    sizes |= {name: 4 * len(words) for name, words in damage.public_fields(message).items()}
    sizes |= {"exponents": 2 * message.peaks, "padding": 2 * (message.peaks % 2)}
    sizes["folded"] = 4 * message.folded * (frame.kind == FOLDED)
    fields, start = {}, 0
    for name, size in sizes.items():
        if size:
            fields[name] = range(start, start := start + size)
    return fields


class Wires(contextlib.ExitStack):
    """The connections for sums. `tamper(sender, frame, fields, data)` may change each frame."""

    def __init__(self):
        super().__init__()
        self._ways, self.tamper = {}, lambda *frame: None

    def connect(self, a, b):
        (end_a, near_a), (end_b, near_b) = socket.socketpair(), socket.socketpair()
        for sender, source, sink in (a, near_a, near_b), (b, near_b, near_a):
            self._ways[self.enter_context(source)] = sender, sink, bytearray()
        return end_a, end_b

    def start(self, hosts):
        over = threading.Event()
        (thread := threading.Thread(target=self._run, args=[hosts, over])).start()
        hosts.callback(thread.join)
        hosts.callback(over.set)

    def _run(self, hosts, over):
        unsent = {source: bytearray() for source in self._ways}
        while not over.is_set():
            sinks = [sink for sink, data in unsent.items() if data]
            readable, writable, _ = select.select(self._ways, sinks, [], 0.02)
            for sink in writable:
                del unsent[sink][: sink.send(unsent[sink], socket.MSG_DONTWAIT)]
            for source in readable:
                sender, sink, stream = self._ways[source]
                stream += source.recv(1 << 20)
                while data := self._take(sender, hosts.each[sender].journal, stream):
                    unsent[sink] += data

    def _take(self, sender, journal, stream):
        """All that is ever under way fits a socket, so no regrouping cuts a frame short."""
        if len(stream) < FRAME.size:
            return None
        frame = Frame(*FRAME.unpack_from(stream))
        fields = fields_of(frame, damage.message_of(journal, frame.number))
        if len(stream) < (size := max(at.stop for at in fields.values())):
            return None
        data = stream[:size]
        del stream[:size]
        self.tamper(sender, frame, fields, data)
        return data


@contextlib.contextmanager
def wired(placement, precision):
    with Wires() as wires, Hosts(placement, precision, connect=wires.connect) as hosts:
        wires.start(hosts)
        yield wires, hosts


def flip(data, at, rng):
    data[rng.choice(at)] ^= 1 << rng.randrange(8)


def flip_top_bits(data, at, rng):
    for byte in rng.sample(at[3::4], 2):
        data[byte] ^= 0x80


def shift_exponents(step):
    def change(data, at, rng):
        for start in at[::2]:
            exponent = struct.unpack_from("<H", data, start)[0]
            struct.pack_into("<H", data, start, max(exponent + step, 0))

    return change


def changes_to(field):
    if field == "exponents":
        return [shift_exponents(step) for step in (1, -1, 0x4000)]
    return {"bulk": [flip, flip_top_bits], "padding": []}.get(field, [flip])


@pytest.mark.parametrize(("kind", "precision"), damage.cases())
def test_damage_to_any_field_is_counted_and_mended(kind, precision, monkeypatch):
    damage.forgive(monkeypatch)
    placement = damage.placement_for(kind, precision)
    spoil_every_field(kind, precision, placement, damage.stages_of(kind, precision))


def test_the_same_where_floats_go_straight_to_a_root(monkeypatch):
    damage.forgive(monkeypatch)
    seen = spoil_every_field("sum", 32, [0, 1], {"opening", "bulk"})
    assert not [field for field in seen if field[2] == "exponents"]


def spoil_every_field(kind, precision, placement, stages):
    """Returns the fields."""
    rng = random.Random(precision)
    collective, seen, aims = damage.draw(kind, len(placement), precision), set(), []

    def fields_in(sender, frame, fields):
        """Only the last host's exponents are sure to matter on their way up."""
        stage = damage.stage_of(hosts.each[sender].journal, frame.number)
        matter = frame.kind != PART or sender == 2
        return [(stage, frame.kind, name) for name in fields if matter or name != "exponents"]

    def note(sender, frame, fields, data):
        seen.update(fields_in(sender, frame, fields))

    def spoil(sender, frame, fields, data):
        """Frames of an earlier collective may still be on their way, and nobody reads those."""
        if aims and frame.number >= aims[0][2] and aims[0][0] in fields_in(sender, frame, fields):
            (_, _, name), change, _ = aims.pop()
            change(data, fields[name], rng)

    with wired(placement, precision) as (wires, hosts):
        wires.tamper = note
        hosts.run(collective)
        assert {stage for stage, *_ in seen} >= stages
        assert hosts.damaged() == 0
        wires.tamper = spoil
        for field in sorted(seen):
            for change in changes_to(field[2]):
                before = hosts.damaged()
                aims.append((field, change, hosts.each[0].journal.planned))
                for _ in hosts.each:  # roots take turns
                    if aims:
                        hosts.run(collective)
                assert not aims
                assert hosts.damaged() > before, field
    return seen


@pytest.mark.parametrize("placement", [[0, 1], [0, 0, 1, 1]], ids=["in ranks", "in agents"])
@pytest.mark.parametrize("field", ["seal", "bulk", "exponents"])
def test_damage_that_goes_on_ends_the_group(placement, field):
    precision = 16 if field == "exponents" else 32  # floats need none between two lone ranks
    rng, collective, errors = random.Random(1), damage.draw("sum", len(placement), precision), []

    def spoil(sender, frame, fields, data):
        if sender == 1 and field in fields:
            changes_to(field)[0](data, fields[field], rng)

    def be_rank(rank):
        with pytest.raises(Ended) as ended:
            hosts.call(collective, rank)
        errors.append(str(ended.value))

    with wired(placement, precision) as (wires, hosts):
        wires.tamper = spoil
        hosts.on_every_rank(be_rank)
    origin = "" if field == "exponents" else " from h1"
    assert len(errors) == len(placement)
    assert all(f"sums{origin} keep arriving damaged at h" in error for error in errors), errors

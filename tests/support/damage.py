"""What the tests of damage share: the collectives, and the fields of their messages."""

import itertools
import math

import numpy as np
import pytest

from hostagent.collectives import paths
from hostagent.engine._native import lib
from hostagent.engine.codecs import CODECS
from hostagent.ipc.request import Kind
from tests.support import workloads

BLOCKS = 34  # enough for the ring, and for a scatter to go to its owners
KINDS = "sum", "sparse sum", "scatter", "broadcast", "exact", "barrier"

# Words of the opening, and of a message with lanes.
_OPENING = {"followers": range(28), "wish": range(28, 29), "wanted": range(29, 1 << 16)}
_PROOFS = {"print": range(2), "objections": range(2, 3), "counts": range(3, 1 << 16)}


def cases(quick=(("scatter", 32), ("sparse sum", 8), ("broadcast", 16), ("exact", 32))):
    """Every kind in every precision. The others are in the slow tier."""
    return [
        pytest.param(*case, marks=[] if case in quick else [pytest.mark.slow])
        for case in itertools.product(KINDS, CODECS)
    ]


def draw(kind, world, precision):
    rng = np.random.default_rng([KINDS.index(kind), precision])
    if kind == "barrier":
        return workloads.barrier(world)
    if kind == "exact":
        return workloads.exact(rng, world)
    if kind == "broadcast":
        return workloads.broadcast(rng, world, BLOCKS * 1001)
    zeros, scatters = kind == "sparse sum", kind == "scatter"
    kind = Kind.SCATTER if scatters else Kind.SUM
    return workloads.summed(rng, world, precision, BLOCKS, kind, zeros, mixed=not zeros)


def placement_for(kind, precision):
    """Three hosts. In every other case, the first has two ranks."""
    return [0, 0, 1, 2][(KINDS.index(kind) + (precision == 16)) % 2 :]


def forgive(monkeypatch):
    """Keep a group on its path, however much damage it has seen."""
    monkeypatch.setattr(paths, "_SCORE_TO_MOVE", math.inf)


def message_of(journal, number):
    return journal.messages[number % lib.JOURNAL_MESSAGES]


def stage_of(journal, number):
    """Before the lanes come runs and tallies; after them, doubts and second sums."""
    if (message := message_of(journal, number)).opening or message.bulk:
        return "opening" if message.opening else "bulk"
    while not (message := message_of(journal, number)).opening and not message.bulk:
        number -= 1
    return "agreement" if message.opening else "second sum"


def public_fields(message):
    """Where each lies among the message's public words."""
    named = _OPENING if message.opening else _PROOFS if message.bulk else {"words": range(1 << 16)}
    fields = {name: range(at.start, min(at.stop, message.words)) for name, at in named.items()}
    return {name: at for name, at in fields.items() if at}


def stages_of(kind, precision):
    """That such a collective must have, for its test to show anything."""
    if kind in ("exact", "barrier"):
        return {"opening"}
    stages = {"opening", "bulk"}
    if kind == "sparse sum" or (precision == 8 and kind != "broadcast"):
        stages.add("agreement")
    if precision == 32 and kind in ("sum", "scatter"):
        stages.add("second sum")
    return stages

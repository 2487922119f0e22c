"""Says, once in a job, that most of its bytes pass the switch by, and what would change that."""

from __future__ import annotations

import enum
import logging
from collections import Counter

import torch

from hostagent.ipc.request import CODECS
from switchsum.backend.carriers import DELEGATES, REDUCTIONS, Carrier, Place, choose

log = logging.getLogger("switchsum")

_MOST = 0.6  # above a half, which DDP's broadcast on NCCL makes up after the first step
_HALVES = next(codec for codec in CODECS.values() if codec.carries_halves)


class Reason(enum.Enum):
    """Why a call was delegated: what to say, and the calls and bytes that make it worth saying."""

    HALVES = f"sums in half precision; set SWITCHSUM_PRECISION={_HALVES.precision}", 3, 0
    ONE_HOST = "collectives between GPUs of one host, where NCCL is faster", 100, 1 << 20
    TYPE = "reductions other than sums of dense float32; no setting changes that", 100, 1 << 20
    COLLECTIVE = "gathers and other transfers; no setting changes that", 100, 1 << 20
    BROADCAST = "broadcasts; no setting changes that", float("inf"), 1 << 20  # as jobs start

    def __init__(self, text: str, calls: float, size: int) -> None:
        self.text, self.calls, self.size = text, calls, size


def reason_for(collective: str, sample: torch.Tensor, values: int, op: str, place: Place) -> Reason:
    if place == Place.ONLY_NCCL:
        return Reason.ONE_HOST
    if collective not in REDUCTIONS:
        return Reason.BROADCAST if collective == "broadcast" else Reason.COLLECTIVE
    best = choose(collective, sample.dtype, values, op, sample.is_sparse, place, _HALVES)
    return Reason.TYPE if best in DELEGATES else Reason.HALVES


class Tally:
    """The bytes of the tensors that a process has handed to all its groups."""

    def __init__(self) -> None:
        self.speaks = False  # for the job, which its first rank does
        self.carried = 0  # by the agent
        self._bytes: Counter[Reason] = Counter()
        self._calls: Counter[Reason] = Counter()
        self._carriers: set[str] = set()
        self._said = False

    def delegated(self, carrier: Carrier, reason: Reason, size: int) -> None:
        self._bytes[reason] += size
        self._calls[reason] += 1
        self._carriers.add(str(carrier.value))
        if self._calls[reason] >= reason.calls and self._bytes.most_common(1)[0][0] == reason:
            self.advise()

    def advise(self) -> None:
        """Also called at the job's end, when few calls are all the evidence there will be."""
        if self._said or not self.speaks or not (delegated := self._bytes.total()):
            return
        # Among equals, the reason that a setting can cure.
        reason = max(Reason, key=lambda each: self._bytes[each] * (2 if not each.size else 1))
        share = delegated / (delegated + self.carried)
        if share > _MOST and delegated >= reason.size:
            self._said = True
            log.warning(
                "switchsum: %.0f%% of this job's bytes have gone to %s, not to the switch, "
                "mostly as %s",
                100 * share,
                " and ".join(sorted(self._carriers)),
                reason.text,
            )


tally = Tally()

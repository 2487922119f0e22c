"""Leaves runs of zeros out of a piece of a copy, such as a masked weight's."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from hostagent.ipc.model import RUN_VALUES

Values = NDArray[np.float32]


def pack(piece: Values) -> Values:
    """The piece itself, or something shorter: a bit for each run, then the runs that have one."""
    if len(piece) % RUN_VALUES or piece[::RUN_VALUES].all():
        return piece
    runs = piece.reshape(-1, RUN_VALUES)
    live = np.asarray(runs.view(np.uint64).any(axis=1))
    bits = np.packbits(np.pad(live, (0, -len(live) % 32))).view(np.uint32)
    if len(bits) + RUN_VALUES * np.count_nonzero(live) >= len(piece):
        return piece
    return np.concatenate([bits, runs.view(np.uint32)[live].ravel()]).view(np.float32)


def unpack(body: Values, count: int) -> Values:
    """Raises ValueError."""
    if len(body) == count:
        return body
    runs = np.zeros((count // RUN_VALUES, RUN_VALUES), np.float32)
    words = -(-len(runs) // 32)
    live = np.unpackbits(body[:words].view(np.uint8), count=len(runs)).view(np.bool_)
    runs[live] = body[words:].reshape(-1, RUN_VALUES)
    return runs.ravel()

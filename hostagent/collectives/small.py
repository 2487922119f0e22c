"""Reduces the ranks' raw values in rank order: small tensors, and blocks that lanes cannot hold."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

AVERAGE = b"/"
OPERATIONS: dict[bytes, np.ufunc] = {
    b"+": np.add,
    AVERAGE: np.add,
    b"*": np.multiply,
    b"<": np.minimum,
    b">": np.maximum,
    b"&": np.bitwise_and,
    b"|": np.bitwise_or,
    b"^": np.bitwise_xor,
}
DTYPES = {
    name.encode(): np.dtype(name) for name in ("b1", "u1", "i1", "i2", "i4", "i8", "f4", "f8")
}


def reduce_rows(rows: NDArray[Any], operation: bytes) -> NDArray[Any]:
    """Reduce over the first axis. Floats are combined in float64 and rounded once."""
    function = OPERATIONS[operation]
    # Unlike `reduce`, `accumulate` promises the order.
    if rows.dtype.kind != "f":
        whole: NDArray[Any] = function.accumulate(rows, dtype=rows.dtype)[-1]
        return whole
    with np.errstate(all="ignore"):
        total = function.accumulate(rows, dtype=np.float64)[-1]
        if operation == AVERAGE:
            total /= len(rows)
        result: NDArray[Any] = total.astype(rows.dtype)
    result[np.isnan(result)] = np.nan  # processors differ in a NaN's sign and payload
    return result

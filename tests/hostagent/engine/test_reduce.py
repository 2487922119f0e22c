"""The exact reduction in C, against numpy in rank order."""

import numpy as np
import pytest

from hostagent.engine._native import ffi, lib
from hostagent.ipc.request import Operation, Type

FUNCTIONS = {
    Operation.SUM: np.add,
    Operation.AVG: np.add,
    Operation.PRODUCT: np.multiply,
    Operation.MIN: np.minimum,
    Operation.MAX: np.maximum,
    Operation.BAND: np.bitwise_and,
    Operation.BOR: np.bitwise_or,
    Operation.BXOR: np.bitwise_xor,
}


def draw(dtype, ranks):
    random, shape = np.random.default_rng(ranks), (ranks, 700)
    if dtype.kind == "b":
        return random.random(shape) < random.random(700)
    rows = random.integers(0, 256, (ranks, 700 * dtype.itemsize), np.uint8).view(dtype)
    if dtype.kind == "f":
        rows[:, :300] = random.normal(size=(ranks, 300))
        rows[:, 300:400] = random.choice([0.0, -0.0], (ranks, 100))
        rows[:, 400:500] = random.choice([np.inf, -np.inf, -np.nan, 1, 0], (ranks, 100))
    return rows


def expected(rows, operation):
    if rows.dtype.kind != "f":
        return FUNCTIONS[operation].accumulate(rows, dtype=rows.dtype)[-1]
    with np.errstate(all="ignore"):
        total = FUNCTIONS[operation].accumulate(rows, dtype=np.float64)[-1]
        result = (total / len(rows) if operation == Operation.AVG else total).astype(rows.dtype)
    result[np.isnan(result)] = np.nan
    return result


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_every_operation_has_numpys_bits(kind):
    operations = list(filter(kind.allows, Operation))
    assert len(operations) == (5 if "FLOAT" in kind.name else 7)
    for ranks in 1, 2, 7, 300:
        rows = draw(np.dtype(kind.name.lower()), ranks)
        for operation in operations:
            result = np.empty_like(rows[0])
            source, target = ffi.from_buffer(rows), ffi.from_buffer(result)
            lib.reduce_rows(source, ranks, len(result), kind, operation, target)
            wanted = expected(rows, operation)
            if operation in (
                Operation.MIN,
                Operation.MAX,
            ):  # numpy's choice of a zero's sign varies
                assert np.array_equal(result, wanted, equal_nan=True)
            else:
                assert result.tobytes() == wanted.tobytes(), (ranks, operation)

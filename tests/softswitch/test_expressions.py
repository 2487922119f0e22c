"""Translated arithmetic against Python's integers, which are unbounded like BMv2's."""

import operator
import random

import pytest

from tests.support.bmv2_json import Builder, assign, op

OPERATORS = {"+": operator.add, "-": operator.sub, "&": operator.and_, "|": operator.or_}
OPERATORS |= {"^": operator.xor}
COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}


def cases(width):
    """Pairs of an expression over h.a, h.b and h.n, and the same in Python."""
    full = (1 << width) - 1
    for name, function in OPERATORS.items():
        yield op("&", op(name, "h.a", "h.b"), full), lambda a, b, n, f=function: f(a, b)
    for name, function in COMPARISONS.items():
        yield op("b2d", None, op(name, "h.a", "h.b")), lambda a, b, n, f=function: int(f(a, b))
    yield op("~", None, "h.a"), lambda a, b, n: ~a
    yield op("-", None, "h.a"), lambda a, b, n: -a
    yield op("+", "h.a", -3), lambda a, b, n: a - 3
    yield op("+", "h.a", "h.n"), lambda a, b, n: a + n
    yield op("<<", "h.a", "h.n"), lambda a, b, n: a << n
    yield op(">>", "h.a", "h.n"), lambda a, b, n: a >> n
    yield op(">>", op("+", "h.a", "h.b"), 1), lambda a, b, n: (a + b) >> 1
    yield op("&", op(">>", "h.a", 3), 0xFFF), lambda a, b, n: a >> 3 & 0xFFF
    yield op("|", op("<<", "h.n", width - 4), 5), lambda a, b, n: n << width - 4 | 5
    yield op("b2d", None, op(">", op("+", "h.a", "h.b"), full)), lambda a, b, n: int(a + b > full)
    yield op("?", "h.a", "h.b", cond=op(">", "h.a", "h.b")), lambda a, b, n: max(a, b)
    if width <= 64:
        yield op("*", "h.a", "h.b"), lambda a, b, n: a * b
        yield op("usat_cast", op("+", "h.a", "h.b"), width), lambda a, b, n: min(a + b, full)
        yield op("usat_cast", op("-", "h.a", "h.b"), width), lambda a, b, n: max(a - b, 0)


def pack(fields, values):
    number = 0
    for name, width in fields.items():
        number = number << width | values.get(name, 0) % (1 << width)
    return number.to_bytes(sum(fields.values()) // 8, "big")


@pytest.mark.parametrize("width", [13, 61, 64, 72, 2048])
def test_operators_agree_with_python(datapath, width):
    expressions, functions = zip(*cases(width), strict=True)
    fields = {"n": 16, "a": width, "b": width} | {f"r{i}": width for i in range(len(functions))}
    if spare := -sum(fields.values()) % 8:
        fields["padding"] = spare
    program = Builder(h=fields)
    program.run(*(assign(f"h.r{i}", each) for i, each in enumerate(expressions)))
    program.load(datapath)

    rng = random.Random(width)
    full = (1 << width) - 1
    without_carries = [rng.getrandbits(width) & int("7f" * 256, 16) for _ in range(2)]
    values = [0, 1, full, full >> 1, full & (1 << 64) - 1, *without_carries]
    values += [rng.getrandbits(width) for _ in range(5)]
    for a in values:
        for b in values:
            n = rng.choice([0, 1, 7, 8, 63, 64, 65, width - 1, width, 65535])
            given = {"a": a, "b": b, "n": n}
            results = {f"r{i}": function(a, b, n) for i, function in enumerate(functions)}
            (output,) = datapath.inject(1, pack(fields, given) + b"rest")
            assert output.frame == pack(fields, given | results) + b"rest"


def test_a_wide_value_survives_a_change_to_its_source(datapath):
    program = Builder(h={"a": 128, "b": 128})
    program.run(assign("h.b", "h.a"), assign("h.a", op("+", "h.a", 1)))
    program.load(datapath)
    (output,) = datapath.inject(1, (7).to_bytes(16) + bytes(16))
    assert output.frame == (8).to_bytes(16) + (7).to_bytes(16)

"""The gates that every number in the input passes, and the limits on a program."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NoReturn

from softswitch.errors import ProgramError

Json = Any

MAX_WIDTH = 2048  # bits in a field
MAX_VALUE_WIDTH = 8192  # bits in an intermediate result
MAX_STATE_BYTES = 32 << 10  # all headers and metadata
MAX_MEMORY_BYTES = 1 << 30  # all registers and counters
MAX_TABLES = 1024
MAX_TABLE_SIZE = 1 << 20
MAX_KEY_WORDS = 32  # as in table.h
MAX_PIECES = 256  # as in program.h
MAX_SOURCE_BYTES = 2 << 20


def quote(name: object) -> str:
    return repr(name)[:100]


def refuse(what: str) -> NoReturn:
    raise ProgramError(f"the native switch does not support {what}; run this program on BMv2")


def integer(value: Json, low: int, high: int, what: str) -> int:
    if type(value) is not int or not low <= value <= high:
        raise ProgramError(f"{what} must be an integer from {low} to {high}")
    return value


def hexadecimal(text: Json, width: int, what: str) -> int:
    value = int(text, 16)
    if value >> width:
        raise ProgramError(f"{what} does not fit in {width} bits")
    return value


def bit_width(value: Json, what: str) -> int:
    if value == "*":
        refuse(f"varbit ({what})")
    width = integer(value, 1, MAX_WIDTH, f"the width of {what}")
    if width > 64 and width % 8:
        refuse(f"a width above 64 bits that is not whole bytes ({what})")
    return width


def in_order(successors: Mapping[str, Iterable[str | None]], what: str) -> list[str]:
    """The nodes, each before its successors. Without loops, every packet's work is bounded."""
    graph = {node: [n for n in after if n is not None] for node, after in successors.items()}
    try:
        return list(TopologicalSorter(graph).static_order())[::-1]
    except CycleError as error:
        refuse(f"a loop in {what} (at {quote(error.args[1][0])})")

"""Expressions.

BMv2 computes with unbounded integers and truncates on assignment. Here each value knows its
bounds, and is computed only as wide as its use needs: in a uint64_t or, above that, with wide.h.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from softswitch.layout import WORD, ones
from softswitch.translate.checks import MAX_VALUE_WIDTH, Json, integer, quote, refuse
from softswitch.translate.storage import Field, Storage

HUGE = 1 << MAX_VALUE_WIDTH  # a bound this large stands for no bound
WIDE_FUNCTIONS = {"+": "add", "-": "subtract", "&": "and", "|": "or", "^": "xor"}
COMPARISONS = {  # C for two narrow values
    "==": "equal({0}, {1})",
    "!=": "!equal({0}, {1})",
    "<": "less({0}, {1})",
    ">": "less({1}, {0})",
    "<=": "!less({1}, {0})",
    ">=": "!less({0}, {1})",
}


@dataclass(frozen=True)
class Value:
    op: str  # an operator, "constant", or "code" for C that is ready
    low: int
    high: int
    operands: tuple["Value", ...] = ()
    code: str = ""  # a uint64_t if `high` fits one, else a pointer to as many bytes as `high` has

    @property
    def is_narrow(self) -> bool:
        return self.low >= 0 and self.high <= WORD

    @property
    def size(self) -> int:
        """Bytes that hold it exactly."""
        if self.low < 0 or self.high >= HUGE:
            refuse("comparing, shifting by or indexing with a negative or unbounded value")
        return -(-self.high.bit_length() // 8)


def constant(number: int) -> Value:
    if abs(number) >= HUGE:
        refuse(f"constants wider than {MAX_VALUE_WIDTH} bits")
    return Value("constant", number, number)


def ready(code: str, width: int) -> Value:
    return Value("code", 0, ones(width), code=code)


def _boolean(code: str) -> Value:
    return ready(f"(uint64_t)({code})", 1)


def _bounds(op: str, a: Value, b: Value) -> tuple[int, int]:
    natural = [value.high for value in (a, b) if value.low >= 0]
    if op == "&" and natural:
        return 0, min(natural)
    if max(-a.low, a.high, -b.low, b.high) >= HUGE:
        return -HUGE, HUGE
    match op:
        case "+":
            return a.low + b.low, a.high + b.high
        case "-":
            return a.low - b.high, a.high - b.low
        case "|" | "^" if len(natural) == 2:
            return 0, ones(max(natural).bit_length())
        case "*" if len(natural) == 2:
            return 0, a.high * b.high
        case "<<" if len(natural) == 2:
            return 0, a.high << min(b.high, MAX_VALUE_WIDTH)
        case ">>" if len(natural) == 2:
            return 0, a.high >> min(b.low, MAX_VALUE_WIDTH)
    return -HUGE, HUGE


def _arithmetic(op: str, a: Value, b: Value) -> Value:
    low, high = _bounds(op, a, b)
    return Value(op, max(low, -HUGE), min(high, HUGE), (a, b))


class Expressions:
    """Translates the expressions of one place, where `parameters` are in scope."""

    def __init__(self, storage: Storage, parameters: Sequence[Value] = ()) -> None:
        self._storage = storage
        self._parameters = parameters

    def read(self, node: Json) -> Value:
        while "op" not in node and node["type"] == "expression":
            node = node["value"]
        if "op" in node:
            return self._operation(node)
        match node["type"]:
            case "hexstr":
                return constant(int(node["value"], 16))
            case "bool":
                return constant(int(bool(node["value"])))
            case "field":
                field = self._storage.field(node["value"])
                return ready(field.get(), field.width)
            case "runtime_data" | "local":
                last = len(self._parameters) - 1
                return self._parameters[integer(node["value"], 0, last, "a parameter's index")]
        refuse(f"operands of type {quote(node['type'])}")

    def condition(self, node: Json) -> str:
        return self._truth(self.read(node))

    def assign(self, field: Field, value: Value) -> str:
        if field.width > 64:
            return field.set(self.wide(value, field.width // 8))
        return field.set(self.narrow(value))

    def exact(self, value: Value) -> str:
        """A uint64_t, for an index or a count, where truncating would be wrong."""
        if value.size > 8:
            refuse("indexes and shift counts wider than 64 bits")
        return self.narrow(value)

    def narrow(self, value: Value) -> str:
        """The low 64 bits."""
        match value.op, value.operands:
            case "constant", _:
                return f"UINT64_C({value.low & WORD:#x})"
            case "code", _:
                return value.code if value.is_narrow else f"load({self.wide(value, 8)}, 8)"
            case "?", (a, b):
                return f"({value.code} ? {self.narrow(a)} : {self.narrow(b)})"
            case "<<", (a, b):
                return f"shift_left({self.narrow(a)}, {self.exact(b)})"
            case ">>", (a, b) if a.is_narrow:
                return f"shift_right({self.narrow(a)}, {self.exact(b)})"
            case ">>", (a, b):
                return f"load({self._shift_right(a, b, 8)}, 8)"
        a, b = value.operands
        return f"({self.narrow(a)} {value.op} {self.narrow(b)})"

    def wide(self, value: Value, size: int) -> str:
        """A pointer to the low `size` bytes, at least 8."""
        buffer, mask = self._storage.buffer, ones(8 * size)
        if value.op == "constant":
            return self._storage.constant("uint8_t", list((value.low & mask).to_bytes(size, "big")))
        if value.is_narrow:
            return f"widen({buffer(size)}, {self.narrow(value)}, {size})"
        if value.op == "code":
            if size <= value.size:
                return f"({value.code} + {value.size - size})"
            return f"wide_extend({buffer(size)}, {value.code}, {value.size}, {size})"
        a, b = value.operands
        match value.op:
            case "?":
                return f"({value.code} ? {self.wide(a, size)} : {self.wide(b, size)})"
            case "&" if b.op == "constant" and b.low & mask == mask:
                return self.wide(a, size)
            case "<<":
                return f"wide_left({buffer(size)}, {self.wide(a, size)}, {self.exact(b)}, {size})"
            case ">>":
                return self._shift_right(a, b, size)
            case "*":
                refuse("multiplication with a result wider than 64 bits")
        operands = f"{self.wide(a, size)}, {self.wide(b, size)}"
        return f"wide_{WIDE_FUNCTIONS[value.op]}({buffer(size)}, {operands}, {size})"

    def _shift_right(self, a: Value, bits: Value, size: int) -> str:
        whole = max(a.size, 8)
        operands = f"{self.wide(a, whole)}, {whole}, {self.exact(bits)}"
        return f"wide_right({self._storage.buffer(size)}, {operands}, {size})"

    def _truth(self, value: Value) -> str:
        return self._compare("!=", value, constant(0))

    def _compare(self, op: str, a: Value, b: Value) -> str:
        size = max(a.size, b.size)
        if size <= 8:
            return COMPARISONS[op].format(self.narrow(a), self.narrow(b))
        return f"(memcmp({self.wide(a, size)}, {self.wide(b, size)}, {size}) {op} 0)"

    def _operation(self, node: Json) -> Value:
        op, left, right = node["op"], node.get("left"), node.get("right")
        match op:
            case "b2d" | "d2b":
                return _boolean(self.condition(right))
            case "not":
                return _boolean(f"!{self.condition(right)}")
            case "and" | "or":
                join = "&&" if op == "and" else "||"
                return _boolean(f"{self.condition(left)} {join} {self.condition(right)}")
            case "valid":
                return _boolean(self._storage.headers[right["value"]].valid)
            case "==" | "!=" | "<" | ">" | "<=" | ">=":
                return _boolean(self._compare(op, self.read(left), self.read(right)))
            case "~":
                return _arithmetic("-", constant(-1), self.read(right))
            case "-" if left is None:
                return _arithmetic("-", constant(0), self.read(right))
            case "+" | "-" | "*" | "&" | "|" | "^" | "<<" | ">>":
                return _arithmetic(op, self.read(left), self.read(right))
            case "?":
                a, b = self.read(left), self.read(right)
                low, high = min(a.low, b.low), max(a.high, b.high)
                return Value("?", low, high, (a, b), self.condition(node["cond"]))
            case "usat_cast":
                return self._saturate(self.read(left), self.read(right))
        refuse(f"the operator {quote(op)}")

    def _saturate(self, value: Value, width: Value) -> Value:
        """p4c's form of |+| and |-|."""
        if value.op not in ("+", "-") or width.op != "constant" or not 0 < width.low <= 64:
            refuse("the operator 'usat_cast' other than on a sum or difference of up to 64 bits")
        a, b = map(self.exact, value.operands)
        result = f"saturating_{WIDE_FUNCTIONS[value.op]}({a}, {b})"
        return ready(f"at_most({result}, {ones(width.low):#x}u)", width.low)

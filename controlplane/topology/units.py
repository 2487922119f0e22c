"""Rates and delays as people write them."""

import re

from controlplane.topology.model import TopologyError

_NUMBER = r"((?:[0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?)\s*"
_RATE = re.compile(_NUMBER + r"([kmgt]?)\s*(bits?(?:/s|/sec|ps)?|b(?:/s|/sec|ps)?|)", re.IGNORECASE)
_BYTES = re.compile(r".*[0-9kKMGT\s](B|B/s|B/sec|Bps|iB.*|[Bb]ytes?.*)")
_DELAY = re.compile(_NUMBER + r"([mnuµμ]?)(s|secs?|seconds?|)", re.IGNORECASE)
_MULTIPLES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_FRACTIONS = {"": 1.0, "m": 1e3, "n": 1e9}


def parse_rate(text: str) -> float:
    """Bits a second, from `500M`, `500mbit`, `0.5 Gbps` or `5e8`, in any letter case."""
    text = text.strip()
    if _BYTES.fullmatch(text):
        raise TopologyError(f"rate {text!r} looks like bytes; write bits, such as 500mbit")
    match = _RATE.fullmatch(text)
    if not match:
        raise TopologyError(f"{text!r} is not a rate; write one such as 500mbit or 2.5gbit")
    rate = round(float(match[1].replace("_", "")) * _MULTIPLES[match[2].lower()], 3)
    if not 1e4 <= rate <= 1e14:
        raise TopologyError(f"rate {text!r} is outside 10kbit to 100tbit; check its unit")
    return rate


def parse_delay(text: str) -> float:
    """Seconds, from `1ms`, `250 us` or `0.001s`. Only zero may come without a unit."""
    text = text.strip()
    match = _DELAY.fullmatch(text)
    if not match:
        raise TopologyError(f"{text!r} is not a delay; write one such as 1ms or 250us")
    delay = float(match[1].replace("_", "")) / _FRACTIONS.get(match[2].lower(), 1e6)
    if delay and not match[3]:
        raise TopologyError(f"delay {text!r} needs a unit, such as {match[1]}ms")
    if delay > 10:
        raise TopologyError(f"delay {text!r} is over 10 s; check its unit")
    return delay


def format_rate(rate: float) -> str:
    """Text that `parse_rate` reads back."""
    prefix = next((p for p in "tgmk" if rate >= _MULTIPLES[p] and rate % _MULTIPLES[p] == 0), "")
    return f"{rate / _MULTIPLES[prefix]:.17g}{prefix}bit"


def format_delay(delay: float) -> str:
    """Text that `parse_delay` reads back."""
    short = f"{delay * 1e3:g}"
    return f"{short}ms" if float(short) / 1e3 == delay else f"{delay!r}s"

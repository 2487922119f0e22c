"""Sizes as people write them."""

import re

BARRIER = 0
"""The size that stands for a barrier."""
MAX_BYTES = 16 << 30

_SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?(?:([kmg])i?)?b?", re.IGNORECASE)
_UNITS = ("B", "KiB", "MiB", "GiB")


def parse_sizes(text: str) -> list[int]:
    """Bytes from a list such as `barrier,4,1K,16MiB..1G`. K, M and G are powers of 1024.

    A range goes up by fours.
    """
    sizes = []
    for first, dots, last in (item.partition("..") for item in text.split(",")):
        size, end = _parse(first.strip()), _parse((last if dots else first).strip())
        if dots and not 0 < size <= end:
            raise ValueError(f"{first}..{last} is not a range from a smaller size to a larger one")
        while size < end:
            sizes.append(size)
            size *= 4
        sizes.append(end)
    return sizes


def _parse(text: str) -> int:
    if text.lower() == "barrier":
        return BARRIER
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(f"{text!r} is not a size; write one such as 4, 1KiB, 16MiB or barrier")
    size: float = float(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower())
    if size % 4 or not 0 < size <= MAX_BYTES:
        raise ValueError(
            f"{text} is not a multiple of 4 bytes from 4 B to {format_size(MAX_BYTES)}"
        )
    return int(size)


def format_size(size: float) -> str:
    """Bytes in the largest unit that leaves at least 1, to four digits."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"

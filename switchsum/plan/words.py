"""Labels that the terminal and the drawings share."""

import itertools
import re
from collections.abc import Sequence

from switchsum.plan.result import SubModel


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"


def hosts(names: Sequence[str], most: int = 8) -> str:
    """Such as `h1-h4, h7`, cut short after `most` items."""

    def run(item: tuple[int, str]) -> tuple[str, int]:
        match = re.fullmatch(r"(.*?)([0-9]+)", item[1])
        return (match[1], int(match[2]) - item[0]) if match else (item[1], 0)

    items = []
    for _, members in itertools.groupby(enumerate(names), run):
        row = [name for _, name in members]
        items += [f"{row[0]}-{row[-1]}"] if len(row) > 2 else row
    return ", ".join(items[:most]) + (f", ... ({len(names)} hosts)" if items[most:] else "")


def caption(part: SubModel) -> str:
    slots = f", {part.slots} slots" if part.slots else ""
    return f"{part.share:.1%} of the gradient{slots}, {size(part.traffic)} of traffic"

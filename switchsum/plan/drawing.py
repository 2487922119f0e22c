"""A plan's trees as a Graphviz or an SVG file."""

import itertools
import json
from collections.abc import Callable
from xml.etree import ElementTree

from switchsum.plan import words
from switchsum.plan.result import Result, Vertex

_LETTER, _BOX, _LEVEL, _GAP = 8, 24, 52, 16  # pixels
_SUMS, _SENDS = "#cfe3fa", "#eeeeee"


def graphviz(result: Result) -> str:
    lines = ["digraph plan {", "rankdir=BT; labelloc=b; node [shape=box, style=filled];"]
    numbers = itertools.count()

    def quote(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def node(label: str, colour: str) -> int:
        lines.append(f'{(number := next(numbers))} [label={quote(label)}, fillcolor="{colour}"];')
        return number

    def add(vertex: Vertex) -> int:
        own = node(vertex.name, _SUMS)
        senders = [node(words.hosts(vertex.hosts), _SENDS)] if vertex.hosts else []
        lines.extend([f"{sender} -> {own};" for sender in [*senders, *map(add, vertex.children)]])
        return own

    for group in result.groups:
        lines.append(f"subgraph cluster_{next(numbers)} {{ label={quote(group.name)};")
        for part in group.sub_models:
            caption = quote(words.caption(part))
            lines.append(f"subgraph cluster_{next(numbers)} {{ label={caption};")
            add(part.tree)
            lines.append("}")
        if group.peer_share:
            node(f"{group.peer_share:.1%} on the peer path", _SENDS)
        lines.append("}")
    return "\n".join([*lines, "}", ""])


def svg(result: Result) -> str:
    """One tree under another, each with its root on top."""
    canvas = _Canvas()
    for group in result.groups:
        canvas.line(f"{group.name}: {group.reason}", weight="bold")
        for part in group.sub_models:
            canvas.line(words.caption(part))
            canvas.tree(part.tree, _GAP, canvas.height + _GAP // 2)
        if group.peer_share:
            canvas.line(f"{group.peer_share:.1%} of the gradient on the peer path")
        canvas.height += _GAP
    return canvas.document()


FORMATS: dict[str, Callable[[Result], str]] = {".svg": svg, ".dot": graphviz, ".gv": graphviz}


class _Canvas:
    def __init__(self) -> None:
        self.width = self.height = 0
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self._root.set("style", "font: 13px monospace")
        self._add("rect", width="100%", height="100%", fill="white")

    def document(self) -> str:
        self._root.attrib |= {"width": str(self.width + _GAP), "height": str(self.height)}
        return ElementTree.tostring(self._root, encoding="unicode") + "\n"

    def line(self, text: str, weight: str = "normal") -> None:
        self.height += _BOX
        self.width = max(self.width, _GAP + _LETTER * len(text))
        self._add("text", x=_GAP, y=self.height, style=f"font-weight: {weight}").text = text

    def tree(self, vertex: Vertex, left: int, top: int) -> tuple[int, int]:
        """Draw it to the right of `left`. Returns its middle, and where the next one can start."""
        middles, right = [], left
        if vertex.hosts:
            label = words.hosts(vertex.hosts, most=4)
            middles.append(left + _width(label) // 2)
            right = self._box(label, middles[0], top + _LEVEL, _SENDS)
        for child in vertex.children:
            middle, right = self.tree(child, right, top + _LEVEL)
            middles.append(middle)
        middle = max(sum(middles) // max(len(middles), 1), left + _width(vertex.name) // 2)
        for below in middles:
            self._add("line", x1=middle, y1=top + _BOX, x2=below, y2=top + _LEVEL, stroke="gray")
        return middle, max(right, self._box(vertex.name, middle, top, _SUMS))

    def _box(self, label: str, middle: int, top: int, colour: str) -> int:
        width = _width(label)
        left = middle - width // 2
        self._add("rect", x=left, y=top, width=width, height=_BOX, rx=4, fill=colour, stroke="gray")
        self._add("text", x=middle, y=top + _BOX - 7, style="text-anchor: middle").text = label
        self.width, self.height = max(self.width, left + width), max(self.height, top + _BOX)
        return left + width + _GAP

    def _add(self, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(self._root, tag, {k: str(v) for k, v in attributes.items()})


def _width(label: str) -> int:
    return _LETTER * len(label) + _GAP

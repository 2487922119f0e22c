"""Rewrites other projects' topology files as ours, and keeps each value's line.

They are the `topology.json` of p4lang/tutorials and the `p4app.json` of p4-utils.
"""

import re
from collections.abc import Iterator

from controlplane.topology.document import LineError, Value
from controlplane.topology.mappings import Keys, keys_of, named

_PORT = re.compile(r"(.+)-p([0-9]+)")
_TUTORIALS_KEYS = {"ip", "commands", "runtime_json", "cli_input", "program"}


def adopt(document: Value) -> tuple[Value, list[str]]:
    """Return the document in our format, and the keys that it leaves out. Raises LineError."""
    if not isinstance(document.data, dict):
        return document, []
    reader = _Reader(document)
    top = keys_of(document, "the file")
    if "topology" in top:
        reader.p4app(top)
    elif _is_from_tutorials(top):
        reader.tutorial(top)
    else:
        return document, []
    return reader.document(), list(reader.unused)


def _is_from_tutorials(top: Keys) -> bool:
    """Whether it has something that our format, which may be JSON too, does not."""
    sections = [top[key].data for key in ("hosts", "switches") if key in top]
    nodes = [node for each in sections if isinstance(each, dict) for node in each.values()]
    return "version" not in top and any(
        isinstance(node.data, dict) and _TUTORIALS_KEYS & node.data.keys() for node in nodes
    )


def _measure(value: Value, unit: str) -> Value:
    """Both formats leave out the unit of a number, and write 0 for no limit."""
    if not isinstance(value.data, str) or not re.fullmatch(r"[0-9]*\.?[0-9]+", value.data):
        return value
    return Value(value.data + unit if float(value.data) else None, value.line)


class _Reader:
    def __init__(self, document: Value) -> None:
        self._line = document.line
        self._nodes: dict[str, Keys] = {"hosts": {}, "switches": {}}
        self._links: list[Value] = []
        self.unused: dict[str, None] = {}

    def document(self) -> Value:
        top = {key: Value(nodes, self._line) for key, nodes in self._nodes.items()}
        return Value(top | {"links": Value(self._links, self._line)}, self._line)

    def tutorial(self, top: Keys) -> None:
        for name, keys in self._section(top, "hosts"):
            self._add("hosts", name, _take(keys, address="ip", mac="mac"))
        for name, _ in self._section(top, "switches"):
            self._add("switches", name, {})
        for line, ends, rest in self._rows(top, '["h1", "s1-p1", DELAY, MBIT/S]', 2):
            link: Keys = {}
            for side, end in zip("ab", ends, strict=True):
                found = _PORT.fullmatch(str(end.data))
                switch = str(end.data).rpartition("-")[0]
                if not found and switch in self._nodes["switches"]:
                    raise LineError(end.line, f"{end.data!r}: write a port as in {switch}-p1")
                link[side] = Value(f"{found[1]}:{found[2]}", end.line) if found else end
            for (key, unit), value in zip((("delay", "ms"), ("rate", "mbit")), rest, strict=False):
                link[key] = _measure(value, unit)
            self._links.append(Value(link, line))
        self._leave(top)

    def p4app(self, top: Keys) -> None:
        topology = keys_of(top.pop("topology"), "topology")
        self._leave(top)
        hosts = {
            str(name.data): (name, _take(keys, address="ip", mac="mac"))
            for name, keys in self._section(topology, "hosts")
        }
        for name, _ in self._section(topology, "switches"):
            self._add("switches", name, {})
        for name, _ in self._section(topology, "routers"):
            self._add("switches", name, {"aggregates": Value("false", name.line)})
        defaults = keys_of(topology.pop("default", Value(None, self._line)), "default")
        for line, ends, rest in self._rows(topology, '["h1", "s1", {"bw": 10}]', 1):
            keys = defaults | (keys_of(rest[0], "a link's third item") if rest else {})
            link = dict(zip("ab", ends, strict=True))
            link |= _take(keys, a_port="port1", b_port="port2")
            # Mininet hands a delay to tc, which takes a bare number for microseconds.
            for ours, theirs, unit in ("rate", "bw", "mbit"), ("delay", "delay", "us"):
                if theirs in keys:
                    link[ours] = _measure(keys.pop(theirs), unit)
            for side, end in enumerate(ends, 1):
                if host := hosts.get(str(end.data)):
                    interface = keys_of(keys.pop(f"params{side}", Value(None, line)), "a host")
                    host[1].update(_take(keys, mac=f"addr{side}") | _take(interface, address="ip"))
                    self._leave(interface, "links")
            self._leave(keys, "links")
            self._links.append(Value(link, line))
        for name, keys in hosts.values():
            self._add("hosts", name, keys)
        self._leave(topology)

    def _add(self, section: str, name: Value, keys: Keys) -> None:
        if not isinstance(name.data, str):
            raise LineError(name.line, f"expected a name among the {section}")
        if any(name.data in nodes for nodes in self._nodes.values()):
            raise LineError(name.line, f"duplicate name {name.data!r}")
        self._nodes[section][name.data] = Value(keys, name.line)

    def _section(self, top: Keys, key: str) -> Iterator[tuple[Value, Keys]]:
        """Each node's name and keys. Those that the caller does not take are unused."""
        for keys, line in named(top.pop(key, Value(None, self._line)), key):
            yield keys.pop("name", Value(None, line)), keys
            self._leave(keys, key)

    def _rows(
        self, top: Keys, example: str, extras: int
    ) -> Iterator[tuple[int, list[Value], list[Value]]]:
        """Each link's line, its two ends, and what follows them."""
        links = top.pop("links", Value(None, self._line))
        for link in links.data if isinstance(links.data, list) else [links]:
            if not isinstance(link.data, list) or not 2 <= len(link.data) <= 2 + extras:
                raise LineError(link.line, f"expected `links`, a list with items such as {example}")
            yield link.line, link.data[:2], link.data[2:]

    def _leave(self, keys: Keys, section: str = "") -> None:
        self.unused |= dict.fromkeys(f"{key} of {section}" if section else key for key in keys)


def _take(keys: Keys, **names: str) -> Keys:
    """Remove those of their keys that are there, and return them under our names."""
    return {ours: keys.pop(theirs) for ours, theirs in names.items() if theirs in keys}

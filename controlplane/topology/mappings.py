"""Reads the mappings of topology and job files into models, and keeps each key's line."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from controlplane.topology.document import LineError, Value


class Entry(BaseModel):
    lines: dict[str, int] = {}
    """The line of each key that the file gave, and under "" the entry's own."""

    def line(self, key: str = "") -> int:
        return self.lines.get(key, self.lines.get("", 0))


_E = TypeVar("_E", bound=Entry)
Keys = dict[str, Value]


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def top_keys(document: Value, version: int, expected: str) -> Keys:
    """The keys of a whole file, which may state that version."""
    if not isinstance(document.data, dict):
        raise LineError(document.line, f"expected a mapping with {expected}")
    top = keys_of(document, "the file")
    stated = top.get("version")
    if stated and stated.data not in (None, str(version), f"{version}.0"):
        given = f"version {stated.data!r}" if isinstance(stated.data, str) else "this version"
        raise LineError(stated.line, f"cannot read {given}; this switchsum reads version {version}")
    return top


def keys_of(value: Value, what: str) -> Keys:
    """A mapping's keys, whatever their letter case and with `-` for `_`."""
    if not isinstance(value.data, dict | None):
        raise LineError(value.line, f"expected `key: value` pairs for {what}")
    keys: Keys = {}
    for written, item in (value.data or {}).items():
        key = written.lower().replace("-", "_")
        if key in keys:
            raise LineError(item.line, f"duplicate key {key!r}, first on line {keys[key].line}")
        keys[key] = item
    return keys


def named(section: Value, what: str) -> Iterator[tuple[Keys, int]]:
    """Nodes from a mapping by name, or a list of `h1`, `{name: h1, ...}` or `h1: {...}`."""
    if isinstance(section.data, str):
        raise LineError(section.line, f"{what} must be a list of names, or a mapping by name")
    items = section.data or []
    if isinstance(items, dict):
        items = [Value({name: value}, value.line) for name, value in items.items()]
    for item in items:
        if not isinstance(item.data, dict):
            yield {"name": item}, item.line
            continue
        if len(item.data) == 1:
            [(name, settings)] = item.data.items()
            if isinstance(section.data, dict) or not isinstance(settings.data, str):
                yield {"name": Value(name, item.line)} | keys_of(settings, name), item.line
                continue
        yield keys_of(item, what), item.line


def check_keys(keys: Keys, known: list[str], what: str) -> None:
    for key, value in keys.items():
        if key not in known:
            hint = suggestion(key, known) or f"; the keys are {', '.join(known)}"
            raise LineError(value.line, f"unknown key {key!r} in {what}{hint}")


def validated(model: type[_E], keys: Keys, line: int, what: str) -> _E:
    check_keys(keys, [key for key in model.model_fields if key != "lines"], what)
    lines = {"": line} | {key: value.line for key, value in keys.items()}
    fields: dict[str, Any] = {"lines": lines}
    for key, value in keys.items():
        if isinstance(value.data, list | dict):
            raise LineError(value.line, f"{key} takes a single value")
        if value.data is not None:
            fields[key] = value.data
    try:
        return model.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors()[0]
        key = str(error["loc"][0])
        if error["type"] == "missing":
            cause = f"{what} needs the key {key!r}"
        elif error["type"] == "value_error":
            cause = f"{key}: {error['ctx']['error']}"
        else:
            cause = f"{key}: {error['msg'].replace('Input', repr(error['input'])).split(', un')[0]}"
        raise LineError(lines.get(key, line), cause) from None

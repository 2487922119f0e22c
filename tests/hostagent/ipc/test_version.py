"""A layout that two processes share cannot change unless their version does."""

import enum
import hashlib
import importlib
import json
import re
import struct

import pydantic

from hostagent.engine import build
from hostagent.engine.codecs import CODECS
from hostagent.ipc import messages, model

# Add a line for each new version. Never edit one.
FINGERPRINTS = {2: "cf7ace6b5ed6b0be", 3: "d9fd3965375ae2cd", 4: "c290b1888590b3be"}

MODULES = [
    *("ipc.messages", "ipc.signals", "transport.connection", "transport.handshake"),
    *("transport.mesh", "collectives.collective"),
]


def layout_of(value):
    if isinstance(value, struct.Struct):
        return value.format
    if isinstance(value, bytes) and len(value) == 1:
        return value.hex()
    if isinstance(value, type) and value.__module__.startswith("hostagent"):
        if issubclass(value, enum.Enum):
            return {member.name: member.value for member in value}
        if issubclass(value, pydantic.BaseModel):
            fields = value.model_json_schema()["properties"]
            return {name: field.get("type") for name, field in fields.items()}
        return getattr(value, "_fields", None)
    return None


def fingerprint(header):
    layouts = {
        "queue": re.sub(r"(?s)/\*.*?\*/|\s", "", header),
        "codecs": [(codec.precision, codec.block_values) for codec in CODECS.values()],
        "model": [(name, kind._type_) for name, kind in model.SharedStatus._fields_],
    }
    for name in MODULES:
        module = importlib.import_module(f"hostagent.{name}")
        for key, value in vars(module).items():
            own = getattr(value, "__module__", module.__name__) in (module.__name__, "_struct")
            if own and (layout := layout_of(value)) is not None:
                layouts[f"{name}.{key}"] = layout
    return hashlib.sha256(json.dumps(layouts, sort_keys=True).encode()).hexdigest()[:16]


HEADER = (build.NATIVE / "queue.h").read_text()


def test_the_layouts_are_those_of_this_version():
    assert FINGERPRINTS.get(messages.VERSION) == fingerprint(HEADER), (
        "a layout has changed: raise messages.VERSION, and add its fingerprint here"
    )


def test_a_change_of_layout_shows_and_one_of_comments_does_not(monkeypatch):
    before = fingerprint(HEADER)
    assert fingerprint(HEADER + "/* a remark */") == before
    assert fingerprint(HEADER.replace("uint64_t count", "uint32_t count")) != before
    for name, changed in {
        "_LOSSES": struct.Struct("<cfI"),
        "BYE": b"b",
        "Hello": pydantic.create_model("Hello", __module__=messages.__name__, protocol=(int, ...)),
    }.items():
        with monkeypatch.context() as patch:
            patch.setattr(messages, name, changed)
            assert fingerprint(HEADER) != before, name

"""The file of exchanges recorded from BMv2: JSON, compressed with xz."""

import hashlib
import json
import lzma
from pathlib import Path
from typing import Any

from p4src.pipeline import Pipeline

PATH = Path(__file__).parents[1] / "p4src" / "bmv2_exchanges.json.xz"


def pipeline_hash(pipeline: Pipeline) -> str:
    text = pipeline.config.read_text() + pipeline.p4info.read_text()
    return hashlib.sha256(text.encode()).hexdigest()


def save(recording: dict[str, Any]) -> None:
    PATH.write_bytes(lzma.compress(json.dumps(recording).encode()))


def load() -> dict[str, Any]:
    """`pipeline` is its hash. `cases` are `Tester.log`s by name, each from an empty switch."""
    return json.loads(lzma.decompress(PATH.read_bytes()))

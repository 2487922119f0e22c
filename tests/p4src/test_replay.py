"""The native switch does what BMv2 was recorded doing, byte for byte. Needs no privileges."""

from collections import Counter

import finsy as fy
import pytest
from finsy.proto import p4r

from p4src import pipeline
from p4src.drops import COUNTERS, DropReason
from softswitch.datapath import Datapath
from softswitch.p4runtime.pipeline import Pipeline
from tests.p4src import test_packets
from tests.support import recording
from tests.support.targets import PORTS

BUILTIN = pipeline.builtin()
RECORDING = recording.load()
CURE = "record again, as root with BMv2 installed: `python -m tests.p4src.record`"


def test_the_recording_is_of_this_pipeline_and_this_suite():
    assert RECORDING["pipeline"] == recording.pipeline_hash(BUILTIN), CURE
    suite = {name.removeprefix("test_") for name in vars(test_packets) if name.startswith("test_")}
    assert set(RECORDING["cases"]) == suite | {"random_run"}, CURE


def test_the_recording_has_every_drop_reason():
    steps = [step for case in RECORDING["cases"].values() for step in case]
    assert {name for step in steps for name in step.get("drops", {})} == set(DropReason.__members__)


@pytest.mark.parametrize("case", RECORDING["cases"])
def test_replay(case):
    schema = fy.P4Schema(BUILTIN.p4info)
    counters = [schema.counters[alias].name for alias in COUNTERS]
    with Datapath() as switch:
        for port in PORTS:
            switch.add_port(port)
        tables = Pipeline(switch, schema.p4info, BUILTIN.config.read_bytes())
        tables.commit()
        drops = Counter()
        for number, step in enumerate(RECORDING["cases"][case]):
            if "update" in step:
                tables.write(p4r.Update.FromString(bytes.fromhex(step["update"])))
                continue
            outputs = switch.inject(step["port"], bytes.fromhex(step["frame"]))
            frames = sorted([output.port, output.frame.hex()] for output in outputs)
            assert frames == step["frames"], f"step {number}"
            drops.update(step["drops"])
            for reason in DropReason:
                counted = sum(switch.read_counter(name, reason)[0] for name in counters)
                assert counted == drops[reason.name], f"step {number}: {reason.name}"

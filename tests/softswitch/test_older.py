"""Programs in the JSON of older compilers, which declares less and has other primitives."""

import pytest
from finsy.proto import p4r

from softswitch.datapath import Output
from softswitch.errors import ProgramError
from softswitch.p4runtime.pipeline import Pipeline
from softswitch.translate.storage import SUPPLIED
from tests.support.bmv2_json import Builder, argument, assign, call, named


def declaring(program, names):
    standard = program.config["header_types"][0]
    standard["fields"] = [row[:2] for row in standard["fields"] if row[0] in names]
    return program


def older():
    """Counts `h.hops` down and `h.seen` up, and sends to the port that `ports` has for `h.to`."""
    program = Builder(h={"to": 8, "hops": 8, "seen": 8})
    send = program.action(
        "send",
        call("modify_field", "std.egress_spec", argument(0)),
        call("add_to_field", "h.hops", named("hexstr", "-0x1")),
        call("subtract_from_field", "h.seen", 0xFF),
        port=9,
    )
    table = program.table("ports", {"h.to": "exact"}, [send, program.action("deny", call("drop"))])
    del table["action_ids"], table["default_entry"], program.config["errors"]
    table["actions"] = ["send", "deny"]
    program.config["__meta__"]["version"] = [2, 0]
    return declaring(program, {"ingress_port", "egress_spec", "egress_port"})


def test_an_older_program_runs_and_is_written_to(datapath):
    program = older()
    pipeline = Pipeline(datapath, program.p4info, program.encoded())
    pipeline.commit()
    table_id = program.p4info.tables[0].preamble.id
    for to, (action, params) in enumerate(
        zip(program.p4info.actions, ([{"param_id": 1, "value": b"\2"}], []), strict=True), 1
    ):
        entry = {
            "table_id": table_id,
            "match": [{"field_id": 1, "exact": {"value": bytes([to])}}],
            "action": {"action": {"action_id": action.preamble.id, "params": params}},
        }
        pipeline.write(p4r.Update(type=p4r.Update.INSERT, entity={"table_entry": entry}))
    assert datapath.inject(1, b"\1\0\7") == [Output(2, b"\1\xff\x08")]
    assert datapath.inject(1, b"\2\0\7") == []
    assert datapath.inject(1, b"\3\0\7") == [Output(0, b"\3\0\7")]
    query = p4r.Entity(table_entry={"table_id": table_id, "is_default_action": True})
    (default,) = pipeline.read(query)
    assert not default.table_entry.HasField("action")


@pytest.mark.parametrize("missing", [{name} for name in ("mcast_grp", "egress_rid")] + [SUPPLIED])
def test_a_field_that_is_not_declared_is_unused(datapath, missing):
    program = declaring(Builder(h={"a": 8}), SUPPLIED.keys() - missing)
    program.run(assign("h.a", 5))
    program.load(datapath)
    assert datapath.inject(1, b"\1") == [Output(0, b"\5")]


def test_a_group_in_intrinsic_metadata_multicasts(datapath):
    program = declaring(Builder(h={"a": 8}), {"egress_spec"})
    program.header("intrinsic_metadata", {"mcast_grp": 16, "lf_field_list": 32}, metadata=True)
    program.run(assign("intrinsic_metadata.mcast_grp", 1))
    program.load(datapath)
    datapath.set_group(1, [(2, 1), (3, 1)])
    assert [output.port for output in datapath.inject(1, b"\1")] == [2, 3]
    program.run(assign("intrinsic_metadata.lf_field_list", 1))
    with pytest.raises(ProgramError, match="the standard metadata field 'lf_field_list'"):
        program.load(datapath)

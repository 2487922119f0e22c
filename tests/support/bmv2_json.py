"""Writes small pipelines in p4c's JSON format, so that the translator's tests need no p4c."""

import json
from typing import Any

from finsy.proto import p4i

from softswitch.datapath import Datapath
from softswitch.translate import translate

Json = Any

STANDARD = [
    ["ingress_port", 9],
    ["egress_spec", 9],
    ["egress_port", 9],
    ["instance_type", 32],
    ["packet_length", 32],
    ["enq_qdepth", 19],
    ["mcast_grp", 16],
    ["egress_rid", 16],
    ["checksum_error", 1],
    ["parser_error", 32],
]
ERRORS = [["NoError", 0], ["PacketTooShort", 1], ["ParserInvalidArgument", 6]]
IPV4 = {"version": 4, "ihl": 4, "tos": 8, "length": 16, "id": 16, "flags": 3, "fragment": 13}
IPV4 |= {"ttl": 8, "protocol": 8, "checksum": 16, "src": 32, "dst": 32}


def operand(value: Json) -> Json:
    """An integer is a constant, "header.name" a field, and "std.name" standard metadata."""
    if isinstance(value, int):
        return {"type": "hexstr", "value": hex(value)}
    if isinstance(value, str):
        header, name = value.split(".", 1)
        return {
            "type": "field",
            "value": ["standard_metadata" if header == "std" else header, name],
        }
    return value


def op(name: str, left: Json, right: Json, **more: Json) -> Json:
    value = {"op": name, "left": operand(left), "right": operand(right), **more}
    return {"type": "expression", "value": value}


def named(kind: str, name: Json) -> Json:
    return {"type": kind, "value": name}


def argument(index: int) -> Json:
    return named("runtime_data", index)


def call(name: str, *parameters: Json) -> Json:
    return {"op": name, "parameters": [operand(each) for each in parameters]}


def assign(target: str, value: Json) -> Json:
    return call("assign", target, value)


class Builder:
    """A program that extracts its headers in order, and applies its tables in order."""

    def __init__(self, **headers: dict[str, int]) -> None:
        self.state: Json = {
            "name": "start",
            "parser_ops": [call("extract", named("regular", name)) for name in headers],
            "transition_key": [],
            "transitions": [{"type": "default", "value": None, "mask": None, "next_state": None}],
        }
        self.config: Json = {
            "__meta__": {"version": [2, 23]},
            "header_types": [],
            "headers": [],
            "errors": ERRORS,
            "parsers": [{"init_state": "start", "parse_states": [self.state]}],
            "deparsers": [{"order": list(headers)}],
            "actions": [],
            "register_arrays": [],
            "counter_arrays": [],
            "pipelines": [
                {"name": name, "init_table": None, "tables": [], "conditionals": []}
                for name in ("ingress", "egress")
            ],
        }
        self.p4info = p4i.P4Info()
        self.header("standard_metadata", dict(STANDARD), metadata=True)
        for name, fields in headers.items():
            self.header(name, fields)

    def header(self, name: str, fields: dict[str, int], metadata: bool = False) -> None:
        rows = [[field, width, False] for field, width in fields.items()]
        self.config["header_types"].append({"name": f"{name}_t", "fields": rows})
        self.config["headers"].append(
            {"name": name, "header_type": f"{name}_t", "metadata": metadata}
        )

    def register(self, name: str, width: int, size: int) -> Json:
        self.config["register_arrays"].append({"name": name, "size": size, "bitwidth": width})
        info = self.p4info.registers.add(size=size)
        info.type_spec.bitstring.bit.bitwidth = width
        _describe(info, name, 0x16, len(self.p4info.registers))
        return named("register_array", name)

    def counter(self, name: str, size: int) -> Json:
        self.config["counter_arrays"].append({"name": name, "size": size, "is_direct": False})
        _describe(self.p4info.counters.add(size=size), name, 0x12, len(self.p4info.counters))
        return named("counter_array", name)

    def action(self, name: str, *primitives: Json, **parameters: int) -> int:
        number = len(self.config["actions"])
        data = [{"name": key, "bitwidth": width} for key, width in parameters.items()]
        self.config["actions"].append(
            {"name": name, "id": number, "runtime_data": data, "primitives": list(primitives)}
        )
        info = self.p4info.actions.add()
        _describe(info, name, 0x01, number + 1)
        for index, parameter in enumerate(data, 1):
            info.params.add(id=index, **parameter)
        return number

    def table(
        self,
        name: str,
        keys: dict[str, str],
        actions: list[int],
        egress: bool = False,
        **more: Json,
    ) -> Json:
        """The first action is the default."""
        pipeline = self.config["pipelines"][egress]
        if pipeline["tables"]:
            pipeline["tables"][-1]["base_default_next"] = name
        else:
            pipeline["init_table"] = name
        table = {
            "name": name,
            "type": "simple",
            "max_size": 8,
            "key": [{"match_type": k, "target": operand(f)["value"]} for f, k in keys.items()],
            "action_ids": actions,
            "next_tables": {},
            "base_default_next": None,
            "default_entry": {"action_id": actions[0], "action_data": []},
            **more,
        }
        pipeline["tables"].append(table)

        info = self.p4info.tables.add(size=table["max_size"])
        _describe(info, name, 0x02, len(self.p4info.tables))
        types = {kind["name"]: kind["fields"] for kind in self.config["header_types"]}
        for index, key in enumerate(table["key"], 1):
            header, field = key["target"]
            width = next(row[1] for row in types[f"{header}_t"] if row[0] == field)
            kind = key["match_type"].upper()
            info.match_fields.add(id=index, name=field, bitwidth=width, match_type=kind)
        for number in actions:
            info.action_refs.add(id=self.p4info.actions[number].preamble.id)
        return table

    def run(self, *primitives: Json, egress: bool = False) -> Json:
        name = f"step{len(self.config['actions'])}"
        return self.table(name, {}, [self.action(name, *primitives)], egress)

    def encoded(self) -> bytes:
        return json.dumps(self.config).encode()

    def load(self, datapath: Datapath) -> None:
        datapath.load(translate(self.encoded()))


def _describe(info: Json, name: str, kind: int, number: int) -> None:
    info.preamble.id = kind << 24 | number
    info.preamble.name = info.preamble.alias = name


def router() -> Builder:
    """A plain IPv4 router, with the table `routes` and its action `forward(port, mac)`."""
    program = Builder(ethernet={"dst": 48, "src": 48, "type": 16}, ipv4=IPV4)
    start = program.state
    ipv4 = {**start, "name": "ipv4", "parser_ops": [start["parser_ops"].pop()]}
    program.config["parsers"][0]["parse_states"].append(ipv4)
    start["transition_key"] = [operand("ethernet.type")]
    start["transitions"] = [{"type": "hexstr", "value": "0x0800", "next_state": "ipv4"}]

    fields = [operand(f"ipv4.{name}") for name in IPV4 if name != "checksum"]
    program.config["calculations"] = [{"name": "sum", "algo": "csum16", "input": fields}]
    program.config["checksums"] = [{"target": ["ipv4", "checksum"], "calculation": "sum"}]

    routed = program.counter("routed", 4)
    last_source = program.register("last_source", 32, 4)
    drop = program.action("drop", call("mark_to_drop", named("header", "standard_metadata")))
    forward = program.action(
        "forward",
        assign("std.egress_spec", argument(0)),
        assign("ethernet.dst", argument(1)),
        assign("ipv4.ttl", op("&", op("+", "ipv4.ttl", 0xFF), 0xFF)),
        call("count", routed, argument(0)),
        call("register_write", last_source, argument(0), "ipv4.src"),
        port=9,
        mac=48,
    )
    program.table("routes", {"ipv4.dst": "lpm"}, [drop, forward])["next_tables"] = {"forward": None}
    program.table("discard", {}, [drop])
    sound = op("and", op("d2b", None, "ipv4.$valid$"), op("==", "std.checksum_error", 0))
    ingress = program.config["pipelines"][0]
    ingress["init_table"] = "sound"
    ingress["conditionals"] = [
        {"name": "sound", "expression": sound, "true_next": "routes", "false_next": "discard"}
    ]
    ingress["tables"][0]["next_tables"]["drop"] = None
    return program


def reflector() -> Builder:
    """Returns each UDP packet to its sender, with one added to the payload's first word."""
    program = Builder(
        ethernet={"dst": 48, "src": 48, "type": 16},
        ipv4=IPV4,
        udp={"src": 16, "dst": 16, "length": 16, "checksum": 16},
        data={"word": 32},
    )
    program.header("meta", {"kept": 48}, metadata=True)
    swaps = [
        assign(target, source)
        for header in ("ethernet", "ipv4", "udp")
        for target, source in (
            ("meta.kept", f"{header}.src"),
            (f"{header}.src", f"{header}.dst"),
            (f"{header}.dst", "meta.kept"),
        )
    ]
    program.run(
        *swaps,
        assign("udp.checksum", 0),
        assign("data.word", op("+", "data.word", 1)),
        assign("std.egress_spec", "std.ingress_port"),
    )
    return program

"""Topology files in the formats of p4lang/tutorials and p4-utils."""

import json
import shutil
from pathlib import Path

import pytest

from controlplane.topology import Host, Link, TopologyError, dump_topology, load_topology

FILES = Path(__file__).with_name("foreign")


def test_the_tutorials_format(tmp_path, caplog):
    path = shutil.copy(FILES / "topology.json", tmp_path)
    topology = load_topology(path)
    assert topology.hosts[1] == Host("h2", "10.7.2.6", "08:00:00:07:02:06")
    assert topology.links == (
        Link("h1", 0, "s1", 4),
        Link("s2", 7, "h2", 0, None, 0.0005),
        Link("h3", 0, "s2", 2, 250e6),
        Link("s1", 9, "s2", 1, 1e9, 0.0001),
    )
    assert load_topology(path) == topology
    assert caplog.messages == [
        f"{path}: switchsum does not use commands of hosts, runtime_json of switches"
    ]


def test_the_format_of_p4_utils(tmp_path, caplog):
    topology = load_topology(shutil.copy(FILES / "p4app.json", tmp_path))
    assert topology.hosts[0] == Host("left", "10.9.0.4", "02:00:00:09:00:04")
    assert [switch.aggregates for switch in topology.switches] == [True, True, False]
    assert topology.links == (
        Link("left", 0, "s1", 5, 200e6),
        Link("s2", 1, "right", 0, 200e6, 0.001),
        Link("s1", 1, "r1", 1, 1e9, 0.0003),
        Link("r1", 2, "s2", 2, 200e6),
    )
    (message,) = caplog.messages
    assert set(message.partition("does not use ")[2].split(", ")) == {
        *("p4_src", "cli", "assignment_strategy", "scheduler of hosts", "cli_input of switches"),
        *("ospfd of routers", "loss of links", "auto_arp_tables of links"),
    }


def test_our_own_format_may_still_be_json(tmp_path, caplog):
    ours = {"hosts": {"h-p1": {"mac": "02:00:00:00:00:09"}}, "switches": {"s1": {"slots": 8}}}
    (path := tmp_path / "topology.json").write_text(json.dumps(ours | {"links": [["h-p1", "s1"]]}))
    topology = load_topology(path)
    assert (topology.hosts[0].name, topology.switches[0].slots) == ("h-p1", 8)
    assert not caplog.messages


@pytest.mark.parametrize("name", ["topology.json", "p4app.json"])
def test_it_can_be_written_in_our_format(name, tmp_path):
    (path := tmp_path / "net.yaml").write_text(dump_topology(load_topology(FILES / name)))
    assert load_topology(path) == load_topology(FILES / name)


@pytest.mark.parametrize(
    ("name", "old", "new", "said"),
    [
        ("topology.json", '"s1-p4"', '"s5-p4"', ":12: unknown node 's5'"),
        ("topology.json", '"s2-p7"', '"s2-p2"', ":14: duplicate port s2:2"),
        ("topology.json", "10.7.2.6/24", "10.7.2", ":4: address: '10.7.2' is not an IPv4"),
        ("topology.json", '"s2": {}', '"h2": {}', ":9: duplicate name 'h2'"),
        ("topology.json", ", 250]", ", 250, 1]", ":14: expected `links`, a list"),
        ("topology.json", "250", '"fast"', ":14: rate: 'fast' is not a rate"),
        ("p4app.json", '["r1", "s2"]', '["left", "s2"]', ":14: host left already has its one"),
        ("p4app.json", '["r1", "s2"]', '["r1", "s2", 5]', ":14: expected `key: value` pairs"),
        ("p4app.json", '"links"', '"wires"', "expected `links`"),
        ("topology.json", '"s1-p4"', '"s1-4"', ":12: 's1-4': write a port as in s1-p1"),
        ("topology.json", '"s1-p4"],', '"s1-p4"]', ":13: not valid JSON: Expecting ','"),
    ],
)
def test_a_mistake_is_named_with_its_line(name, old, new, said, tmp_path):
    (path := tmp_path / name).write_text((FILES / name).read_text().replace(old, new))
    with pytest.raises(TopologyError, match=said):
        load_topology(path)

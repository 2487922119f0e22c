import dataclasses
import itertools
import random

import pytest

from controlplane.scheduling.model import Fabric, Group, GroupKey, Member, slots_per_block
from controlplane.scheduling.schedule import schedule
from controlplane.scheduling.sizes import useful_blocks
from controlplane.scheduling.slots import allocate
from controlplane.topology import Switch, Topology, load_topology
from tests.support.topologies import cables, random_topology, with_switches


def network(spec, **changes):
    return with_switches(load_topology(spec), p4runtime="127.0.0.1:1", **changes)


def group(hosts, job="a", name="g"):
    return Group(GroupKey(job, name), tuple(Member(h.name, h.address, 4000) for h in hosts))


def grants(topology, groups, current=None, down=()):
    fabric = Fabric(topology)
    return schedule(fabric, fabric.switches.keys() - set(down), groups, current or {})


def only_tree(topology, hosts=None, down=()):
    [grant] = grants(topology, [group(hosts or topology.hosts)], down=down).values()
    [tree] = grant.trees
    return tree


def families(tree):
    return {node.switch: len(node.children) for node in tree.shape.nodes}


def sizes(result):
    return [sum(tree.slots for tree in grant.trees) for grant in result.values()]


def test_leaves_sum_their_hosts_and_send_one_copy_up():
    topology = network("leafspine:2x2x4")
    tree = only_tree(topology)
    assert (families(tree), tree.share) == ({"s3": 2, "s1": 4, "s2": 4}, 1.0)
    assert tree.shape.first == ("s1",) * 4 + ("s2",) * 4
    assert families(only_tree(topology, topology.hosts[:3])) == {"s1": 3}
    assert families(only_tree(topology, down=["s3"])) == {"s4": 2, "s1": 4, "s2": 4}


def test_a_tree_passes_through_switches_that_cannot_sum_for_it():
    topology = network("leafspine:2x2x4")
    assert families(only_tree(with_switches(topology, ["s1"], aggregates=False))) == {
        "s3": 5,
        "s2": 4,
    }
    assert families(only_tree(with_switches(topology, ["s1"], words=64))) == {"s3": 5, "s2": 4}
    no_spines = with_switches(topology, ["s3", "s4"], aggregates=False)
    assert families(only_tree(no_spines)) == {"s1": 5, "s2": 4}


def test_hosts_past_a_leafs_fan_in_go_to_the_spine():
    assert families(only_tree(network("leafspine:1x1x40"))) == {"s2": 9, "s1": 32}


def test_a_thousand_hosts_make_one_tree():
    assert sorted(families(only_tree(network("fattree:16"))).values()) == [8] * 144 + [16]


def test_groups_spread_over_the_spines():
    topology = network("leafspine:2x2x2")
    result = grants(topology, [group(topology.hosts, job) for job in "ab"])
    assert [grant.trees[0].shape.switches[0] for grant in result.values()] == ["s3", "s4"]


def test_a_socket_switch_serves_hosts_that_the_topology_lacks():
    topology = Topology((), (Switch("s1", socket=True),), ())
    tree = only_tree(topology, load_topology("star:3").hosts)
    assert [child.port for child in tree.shape.nodes[0].children] == [0, 0, 0]


@pytest.mark.parametrize(
    ("topology", "hosts", "down", "reason"),
    [
        (network("star:33"), 33, [], "s1 would have 33 children, and sums at most 32"),
        (network("star:2"), 3, [], "h3 sends from 10.0.0.3, which no host of the topology has"),
        (network("star:2"), 2, ["s1"], "switch s1 is down"),
        (network("star:2"), 1, [], "the group has one host"),
        (network("star:2", slots=1), 2, [], "switch s1 has no free slots"),
        (network("star:2", aggregates=False), 2, [], "no switch of the topology aggregates"),
        (network("leafspine:2x2x1"), 2, ["s3", "s4"], "switch s3 is down"),
        (load_topology("star:2"), 2, ["s1"], "switch s1 has no p4runtime address"),
    ],
)
def test_a_group_without_trees_is_told_why(topology, hosts, down, reason):
    [grant] = grants(topology, [group(load_topology(f"star:{hosts}").hosts)], down=down).values()
    assert not grant.trees
    assert reason in grant.reason


@pytest.mark.parametrize(
    ("rate", "delay", "words", "kibibytes"),
    [
        (None, 0, 256, 2048),
        (1e7, 0, 256, 256),
        (1e10, 0, 256, 2048),
        (256e6, 0, 256, 1000),
        (256e6, 0.016, 256, 2000),
        (256e6, 0, 64, 1000),
    ],
)
def test_a_group_gets_no_more_than_it_can_use(rate, delay, words, kibibytes):
    topology = network("star:2", words=words)
    links = tuple(dataclasses.replace(link, rate=rate, delay=delay) for link in topology.links)
    tree = only_tree(dataclasses.replace(topology, links=links))
    assert tree.slots // 2 * words * 4 == kibibytes * 1024


def test_jobs_share_equally_and_divide_their_share_among_their_groups():
    topology = network("star:2", slots=1200)
    groups = [group(topology.hosts, job, name) for job, name in ["a1", "b1", "b2", "b3"]]
    assert sizes(grants(topology, groups)) == [600, 200, 200, 200]


def test_a_share_that_one_switch_holds_back_goes_to_others():
    topology = with_switches(network("leafspine:1x2x2", slots=1000), ["s3"], slots=100)
    groups = [group(topology.hosts, "a"), group(topology.hosts[:2], "b")]
    assert sizes(grants(topology, groups)) == [100, 900]


def test_on_a_full_switch_a_new_job_comes_before_another_jobs_second_group():
    topology = network("star:2", slots=4)
    groups = [group(topology.hosts, job, name) for job, name in ["a1", "a2", "b1", "c1"]]
    assert sizes(after := grants(topology, groups, grants(topology, groups[:2]))).count(2) == 2
    assert {key for key, grant in after.items() if grant.trees} == {("a", "1"), ("b", "1")}


def test_arrivals_and_departures_leave_other_grants_alone():
    topology = network("star:2")
    a, b, c, d = (group(topology.hosts, job) for job in "abcd")
    before = grants(topology, [a, b, c])
    after = grants(topology, [c, b, d], before)
    assert all(after[g.key].trees is before[g.key].trees for g in (b, c))
    assert after[d.key].trees


def test_a_pinned_grant_is_not_shrunk_for_a_newcomer():
    topology = network("star:2", slots=5000)
    a, b = (group(topology.hosts, job) for job in "ab")
    pinned = dataclasses.replace(a, pinned=True)
    assert sizes(grants(topology, [pinned, b], grants(topology, [a]))) == [4096, 904]


def test_the_allocator_moves_a_lease_only_to_close_a_gap():
    kept = {"large": range(6), "small": range(8, 10)}
    assert allocate(12, {"large": 6, "small": 2, "new": 2}, kept) == kept | {"new": range(6, 8)}
    moved = allocate(12, {"large": 6, "small": 2, "new": 4}, kept)
    assert moved == {"large": range(6), "new": range(6, 10), "small": range(10, 12)}
    assert allocate(12, {"new": 6}, {}, pinned=[range(4, 8)]) == {}


def check_tree(topology, fabric, healthy, members, tree):
    """Follow every packet of the tree through the cables and the route tables."""
    plugs = cables(topology)
    nodes = {node.switch: node for node in tree.shape.nodes}
    names = {node.address: node.name for node in topology.hosts + topology.switches}

    def arrival(source, port, address):
        at, port = plugs[source, port]
        while at != names[address]:
            assert at in healthy and at in tree.shape.crossed
            [route] = [r for r in fabric.routing.table(at) if r.prefix == f"{address}/32"]
            at, port = plugs[at, route.port]
        return port

    def hosts_below(name):
        node, switch = nodes[name], fabric.switches[name]
        assert name in healthy and switch.aggregates and switch.words == tree.shape.words
        assert len(node.children) <= fabric.fan_in
        for child in node.children:
            sender = names[child.address]
            uplink = nodes[sender].parent.port if sender in nodes else 0
            assert arrival(sender, uplink, switch.address) == child.port
            assert arrival(name, child.port, child.address) == uplink
            if sender in nodes:
                assert nodes[sender].parent.address == switch.address
                yield from hosts_below(sender)
            else:
                yield sender, name

    assert tree.shape.nodes[0].parent is None
    expected = zip((member.name for member in members), tree.shape.first, strict=True)
    assert sorted(hosts_below(tree.shape.switches[0])) == sorted(expected)
    blocks, rest = divmod(tree.slots, slots_per_block(tree.shape.words))
    assert 0 < blocks <= useful_blocks(tree.shape) and not rest


@pytest.mark.parametrize("seed", range(60))
def test_no_history_of_arrivals_departures_and_failures_breaks_a_constraint(seed):
    rng = random.Random(seed)
    topology = random_topology(rng)
    fabric = Fabric(topology, fan_in=rng.choice([3, 32]))
    groups, current = [], {}
    for step in range(15):
        healthy = {name for name in fabric.switches if rng.random() < 0.95}
        groups = [g for g in groups if rng.random() < 0.85]
        hosts = rng.sample(topology.hosts, rng.randint(2, len(topology.hosts)))
        groups.append(group(hosts, rng.choice("abc"), str(step)))
        current = schedule(fabric, healthy, groups, current)
        assert current.keys() == {g.key for g in groups}
        taken = {name: [] for name in fabric.switches}
        for g in groups:
            assert current[g.key].reason
            for tree in current[g.key].trees:
                check_tree(topology, fabric, healthy, g.members, tree)
                for name, slots in tree.ranges().items():
                    taken[name].append((slots.start, slots.stop))
        for name, ranges in taken.items():
            edges = [0, *itertools.chain(*sorted(ranges)), fabric.switches[name].slots]
            assert edges == sorted(edges)
        again = schedule(fabric, healthy, groups, current)
        assert all(again[key].trees == current[key].trees for key in current)

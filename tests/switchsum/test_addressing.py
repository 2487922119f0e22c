"""The address rule, on machines that are only described."""

import ipaddress

import pytest

from controlplane.api import nic
from switchsum import addressing

VARIABLES = "SWITCHSUM_ADDRESS GLOO_SOCKET_IFNAME MASTER_ADDR NCCL_SOCKET_IFNAME NCCL_SOCKET_FAMILY"


def chosen(*machines, **shared):
    """A machine lists its addresses by interface. In capitals it has variables, what its own NAME
    resolves to, the interface of its DEFAULT route, and one that is DOWN."""
    surveys = [survey(index, shared | machine) for index, machine in enumerate(machines)]
    return [addressing.choose(surveys, rank) for rank in range(len(surveys))]


def survey(index, machine):
    cards = [
        (name, ipaddress.ip_interface(text))
        for name, texts in ({"lo": "127.0.0.1/8"} | machine).items()
        if name.islower()
        for text in texts.split()
    ]

    def source_for(address):
        target = ipaddress.ip_address(address)
        near = [card for _, card in cards if target in card.network]
        far = [c for n, c in cards if n == machine.get("DEFAULT") and c.version == target.version]
        return next((str(card.ip) for card in near + far), None)

    assigned = [nic.Assigned(name, str(card.ip), card.network.prefixlen) for name, card in cards]
    with pytest.MonkeyPatch.context() as patch:
        for name in VARIABLES.split():
            patch.setenv(name, machine.get(name, ""))
        patch.setenv("NCCL_CONF_FILE", machine.get("NCCL_CONF_FILE", "/dev/null"))
        patch.setattr(nic, "assigned", lambda: assigned)
        patch.setattr(nic, "running", lambda: set(machine) - {machine.get("DOWN")})
        patch.setattr(nic, "source_for", source_for)
        patch.setattr(nic, "resolve", lambda host: host.split())
        patch.setattr(addressing.socket, "gethostname", lambda: machine.get("NAME", "127.0.1.1"))
        patch.setattr(addressing, "_kernel_identity", lambda: str(index))
        return addressing.survey()


def mains(*machines, **shared):
    return [each.main for each in chosen(*machines, **shared)]


def twins(**cards):
    """Two machines that differ in their addresses' last digit."""
    return [{name: text.replace("N", n) for name, text in cards.items()} for n in "12"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("eth", "eth0 eth1 eth10"),
        ("eth1", "eth1 eth10"),
        ("=eth1", "eth1"),
        ("=eth0,ib0", "eth0 ib0"),
        ("ib,eth0,", "eth0 ib0"),
        ("^docker,eth1", "eth0 ib0"),
        ("^=docker0,eth1", "eth0 eth10 ib0"),
        ("^=docker", "eth0 eth1 eth10 ib0 docker0"),
    ],
)
def test_nccls_patterns(pattern, matched):
    names = ["eth0", "eth1", "eth10", "ib0", "docker0"]
    assert [name for name in names if addressing.matches_nccl(pattern, name)] == matched.split()


def test_each_variable_goes_before_the_next():
    machines = twins(a="10.1.0.N/24", b="10.2.0.N/24", c="10.3.0.N/24", d="10.4.0.N/24")
    variables = {}
    for name, value, expected in [
        ("MASTER_ADDR", "10.4.0.1", "10.4.0.1"),
        ("NCCL_SOCKET_IFNAME", "c", "10.3.0.1"),
        ("GLOO_SOCKET_IFNAME", "b,a", "10.2.0.1"),
        ("SWITCHSUM_ADDRESS", "10.1.0.1", "10.1.0.1"),
    ]:
        variables[name] = value
        assert chosen(*machines, **variables)[0][1:] == (expected, "10.4.0.1")


def test_nccls_file_counts(tmp_path):
    (path := tmp_path / "nccl.conf").write_text("# fast\nNCCL_SOCKET_IFNAME==b\n")
    machines = twins(a="10.1.0.N/24", b="10.2.0.N/24")
    assert mains(*machines, NCCL_CONF_FILE=str(path)) == ["10.2.0.1", "10.2.0.2"]


def test_a_pattern_that_matches_nothing_is_ignored_with_a_complaint():
    assert mains(*twins(a="10.1.0.N/24"), NCCL_SOCKET_IFNAME="=none") == ["10.1.0.1", "10.1.0.2"]
    own = survey(0, {"a": "10.1.0.1/24", "NCCL_SOCKET_IFNAME": "=none"})
    assert "NCCL_SOCKET_IFNAME==none matches no interface" in own.complaint


def test_the_meeting_host_learns_its_address_from_another_subnet():
    first = {"a": "192.168.0.1/24", "b": "10.1.0.1/24", "DEFAULT": "a", "MASTER_ADDR": "127.0.1.1"}
    second = {"b": "10.2.0.2/24", "DEFAULT": "b", "MASTER_ADDR": "10.1.0.1"}
    assert [each[1:] for each in chosen(first, second)] == [("10.1.0.1",) * 2, ("10.2.0.2",) * 2]


def test_a_machine_whose_name_is_loopback_joins_one_whose_name_is_not():
    first, second = twins(a="10.1.0.N/24", b="10.2.0.N/24", DEFAULT="a")
    assert mains(first, second | {"NAME": "10.2.0.2"}) == ["10.2.0.1", "10.2.0.2"]


def test_names_beat_a_store_behind_a_forwarded_port():
    machines = twins(eth0="172.18.N.2/24", eth1="10.N.0.2/24", DEFAULT="eth0", NAME="10.N.0.2")
    assert mains(*machines, MASTER_ADDR="192.0.2.7") == ["10.1.0.2", "10.2.0.2"]


def test_an_address_that_both_have_is_passed_by():
    machines = twins(nat0="10.0.2.15/24", eth1="192.168.56.N/24", DEFAULT="nat0", NAME="10.0.2.15")
    assert mains(*machines) == ["192.168.56.1", "192.168.56.2"]


def test_without_hints_infiniband_wins_unless_it_is_down():
    machines = twins(docker0="172.17.N.1/16", eth0="10.1.0.N/24", ib0="10.2.0.N/24")
    assert mains(*machines) == ["10.2.0.1", "10.2.0.2"]
    assert mains(machines[0], machines[1] | {"DOWN": "ib0"}) == ["10.1.0.1", "10.1.0.2"]


def test_all_take_one_family():
    first, second = twins(a="10.1.0.N/24 fd00::N/64")
    four, six = ["10.1.0.1", "10.1.0.2"], ["fd00::1", "fd00::2"]
    assert mains(first, second, MASTER_ADDR="fd00::1 10.1.0.1") == four
    assert mains(first, second, MASTER_ADDR="fd00::1") == six
    assert mains(first, second, NCCL_SOCKET_FAMILY="AF_INET6") == six
    assert mains(first, {"a": "fd00::2/64"}) == six

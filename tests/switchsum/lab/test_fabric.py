"""FABRIC flags, and the topologies that come with the package."""

import pytest

from switchsum.lab.fabric import READY_TOPOLOGIES, Fabric


def test_flags_win_over_a_files_values_and_leave_the_rest():
    plain = Fabric("two-sites.yaml").topology()
    assert {(link.rate, link.delay) for link in plain.links} == {(1e9, 0), (1e8, 0.002)}
    changed = Fabric("two-sites.yaml", rate="20mbit", slots=64).topology()
    assert {(link.rate, link.delay) for link in changed.links} == {(2e7, 0), (2e7, 0.002)}
    assert {switch.slots for switch in changed.switches} == {64}


def test_a_users_file_wins_over_a_ready_one_of_the_same_name(tmp_path, monkeypatch):
    assert len(Fabric("rack.yaml").topology().hosts) == 8
    (tmp_path / "rack.yaml").write_text("hosts: [a]\nswitches: [s]\nlinks: [[a, s]]\n")
    monkeypatch.chdir(tmp_path)
    assert [host.name for host in Fabric("rack.yaml").topology().hosts] == ["a"]


@pytest.mark.parametrize("name", sorted(path.name for path in READY_TOPOLOGIES.iterdir()))
def test_ready_topologies_load(name):
    assert len(Fabric(name).topology().hosts) >= 4

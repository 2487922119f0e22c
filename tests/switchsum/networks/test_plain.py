"""Machines on one plain network, with nothing but torch's own variables."""

from tests.support.machines import needs_machines

pytestmark = needs_machines


def test_hosts_sum_among_themselves(launcher, machines):
    machines.wire("eth0", {"h1": "10.9.0.11/24", "h2": "10.9.0.12/24"})
    places = machines.places(["h1", "h2"])
    assert min(launcher.start_at(places, 50_000, 3).outcome().peer_bytes) > 4 * 50_000

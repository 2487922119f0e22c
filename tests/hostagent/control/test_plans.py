"""An agent's groups share their link to a real controller."""

import contextlib
import gc
import threading

import psutil

from controlplane.api import controller_pb2 as pb
from controlplane.api.client import Endpoint
from hostagent.control.plans import PlanWatcher
from hostagent.control.ways import Origin
from hostagent.ipc.udp import open_socket
from tests.support.control_plane import PATIENCE, ControlPlane, request, until

GROUPS = 100


def connections(plane):
    port = int(plane.address.rpartition(":")[2])
    return sum(c.raddr.port == port for c in psutil.Process().net_connections() if c.raddr)


def test_groups_share_a_thread_and_a_connection_and_outlast_the_controller(tmp_path):
    failures, threads = [], threading.active_count()
    with ControlPlane(tmp_path) as plane, contextlib.ExitStack() as stack:
        controller, watchers = plane.controller(), []
        origin = Origin(stack.enter_context(open_socket("127.0.0.1")), None)
        for number in range(GROUPS):
            asked = request(hosts=1, group=str(number))
            endpoint = Endpoint(plane.address)
            watchers.append(PlanWatcher(endpoint, asked, int, failures.append, origin))
            stack.callback(watchers[-1].close)
            watchers[-1].wait(PATIENCE)
            watchers[-1].publish_activity(pb.Activity(collectives=number + 1))
        assert threading.active_count() <= threads + 2  # the link's, and gRPC's poller
        assert connections(plane) == 1

        def shown():
            with plane.client() as client:
                groups = [group for job in client.status().jobs for group in job.groups]
            return sorted(group.activity.collectives for group in groups)

        until(lambda: shown() == list(range(1, GROUPS + 1)))
        controller.kill()
        until(lambda: all("nothing listens there" in each.plan.reason for each in watchers))
        plane.controller()
        until(lambda: shown() == list(range(1, GROUPS + 1)))
        stack.close()
        until(lambda: not shown())
        until(lambda: gc.collect() >= 0 and not connections(plane))
    assert not failures

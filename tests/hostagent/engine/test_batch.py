"""A batch that the kernel refuses goes as single packets."""

import errno
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

from hostagent.engine import build
from hostagent.ipc.request import Path as Way
from tests.support import workloads
from tests.support.fabrics import Fabric
from tests.support.hosts import Hosts

PACKETS = 100
SO_NO_CHECK, UDP_SEGMENT = 11, 103


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    """Gives the error that the engine reports, the refused calls, and the others' packets."""
    folder, source = tmp_path_factory.mktemp("batch"), Path(__file__).with_name("refusing_kernel.c")
    (folder / "protocol.h").write_text(build.protocol_header())
    flags = [*build.FLAGS, f"-I{folder}", f"-I{build.NATIVE}"]
    subprocess.run(["cc", *flags, source, "-o", folder / "send"], check=True)

    def send(refusal, most):
        command = [folder / "send", *map(str, (refusal, most, PACKETS))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        calls = [list(map(int, line.split())) for line in done.stdout.splitlines()]
        sent = [packets for error, *packets in calls if not error]
        return done.returncode, len(calls) - len(sent), sent

    return send


@pytest.mark.parametrize("name", ["EMSGSIZE", "EINVAL", "EIO"])
def test_a_refused_batch_goes_as_single_packets_and_so_do_later_ones(send, name):
    error, refused, sent = send(getattr(errno, name), 1)
    assert sent == [[number] for number in range(2 * PACKETS)]
    assert (error, refused) == (0, 2 if name == "EINVAL" else 1)


def test_an_older_kernel_gets_batches_of_64(send):
    error, refused, sent = send(errno.EINVAL, 64)
    assert (error, refused, list(map(len, sent))) == (0, 1, [64, PACKETS - 64] * 2)
    assert [number for packets in sent for number in packets] == list(range(2 * PACKETS))


def test_a_single_packet_that_is_refused_is_lost_and_reported(send):
    assert send(errno.EMSGSIZE, 0) == (errno.EMSGSIZE, 1 + 2 * PACKETS, [])


def test_another_error_loses_the_batch_and_keeps_batching(send):
    assert send(errno.ENOBUFS, 1) == (errno.ENOBUFS, 2, [])


def test_a_sum_stays_on_the_switch_when_the_real_kernel_refuses():
    """It segments nothing for a socket without checksums."""
    with Hosts([0, 1], 32, Fabric()) as hosts:
        for udp in hosts.udps:
            udp.setsockopt(socket.SOL_SOCKET, SO_NO_CHECK, 1)
        with pytest.raises(OSError, match="Invalid argument"):
            segments = [(socket.IPPROTO_UDP, UDP_SEGMENT, np.uint16(8).tobytes())]
            udp.sendmsg([bytes(16)], segments, 0, udp.getsockname())
        hosts.run(workloads.summed(np.random.default_rng(1), 2, 32, 200))
        assert [totals.path for totals in hosts.totals()] == [Way.SWITCH] * 2

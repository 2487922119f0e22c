"""Why a client has no connection, against gRPC servers on loopback."""

import contextlib
import datetime
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from controlplane.api import credentials
from controlplane.api.client import Client, ControllerError, Endpoint, Topic
from controlplane.api.reach import Obstacle, find_obstacle

KEYS = credentials.generate(["127.0.0.1"])
CA = KEYS.ca.decode()


@contextlib.contextmanager
def listening(keys):
    server = grpc.server(ThreadPoolExecutor(1))
    if keys is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        tls = grpc.ssl_server_credentials([(keys.key, keys.cert)])
        port = server.add_secure_port("127.0.0.1:0", tls)
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize(
    ("keys", "ca", "name", "obstacle"),
    [
        (KEYS, None, None, Obstacle.NEEDS_TLS),
        (None, CA, None, Obstacle.NO_TLS),
        (credentials.generate(["127.0.0.1"]), CA, None, Obstacle.OTHER_AUTHORITY),
        (KEYS, CA, "elsewhere.invalid", Obstacle.OTHER_NAME),
        (KEYS, CA[:200] + CA[300:], None, Obstacle.BAD_AUTHORITY),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_trouble_with_credentials_is_named(keys, ca, name, obstacle):
    with (
        listening(keys) as address,
        Client(Endpoint(address, None, ca, name)) as client,
        pytest.raises(ControllerError) as caught,
    ):
        client.status()
    assert (caught.value.obstacle, caught.value.topic) == (obstacle, Topic.CREDENTIALS)


def test_a_certificate_out_of_date_is_not_taken_for_new_credentials(monkeypatch):
    monkeypatch.setattr(credentials, "_LIFETIME", datetime.timedelta(hours=-1))
    with listening(old := credentials.generate(["127.0.0.1"])) as address:
        assert find_obstacle(address, old.ca.decode(), None) == Obstacle.CLOCK


def test_a_sound_controller_has_no_obstacle():
    with listening(KEYS) as address:
        assert find_obstacle(address, CA, None) is None
        assert (
            find_obstacle(address, credentials.trust_anchor(KEYS.authority).decode(), None) is None
        )
    with listening(None) as address:
        assert find_obstacle(address, None, None) is None


def test_one_that_is_down_or_stuck_is_told_apart():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        assert find_obstacle(address, CA, None) == Obstacle.NOT_LISTENING
        port.listen()
        assert find_obstacle(address, CA, None) == Obstacle.SILENT

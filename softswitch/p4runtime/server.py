"""Listens for P4Runtime clients."""

import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from finsy.proto import p4r_grpc

from p4src import segments
from softswitch.datapath import Datapath
from softswitch.errors import ListenError, SwitchError
from softswitch.p4runtime.arbitration import MAX_CLIENTS
from softswitch.p4runtime.service import Service
from softswitch.sockets import split_address

MAX_MESSAGE_BYTES = 16 << 20
MAX_CALLS = 4 * MAX_CLIENTS  # at once, streams included
OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    # A controller that vanished must not stay primary.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


@contextlib.contextmanager
def listening(
    datapath: Datapath,
    address: str,
    device_id: int = 1,
    credentials: Path | grpc.ServerCredentials | None = None,
    insecure: bool = False,
) -> Iterator[str]:
    """Serves `datapath`, and yields the address, in which a port of 0 has been filled in."""
    if not _probe(address) and credentials is None and not insecure:
        raise SwitchError(
            f"{address} can be reached from other machines; give --credentials DIR, or --insecure"
        )
    tls = _mutual_tls(credentials) if isinstance(credentials, Path) else credentials
    with ThreadPoolExecutor(MAX_CALLS, "p4runtime") as pool:
        server = grpc.server(pool, options=OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        p4r_grpc.add_P4RuntimeServicer_to_server(Service(datapath, device_id), server)
        try:
            port = (
                server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
            )
        except RuntimeError as error:
            raise ListenError("serve P4Runtime on", address) from error
        segments.shorten(port)
        server.start()
        try:
            yield f"{address.rpartition(':')[0]}:{port}"
        finally:
            server.stop(grace=None).wait()


def _probe(address: str) -> bool:
    """Whether the address is loopback only. Also tries it, since gRPC does not say what failed."""
    host, port = split_address(address, "the P4Runtime address")
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, first = min(found)
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(first)
    except (OSError, UnicodeError) as error:
        raise ListenError("serve P4Runtime on", address, error) from error
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def _mutual_tls(folder: Path) -> grpc.ServerCredentials:
    authority, certificate, key = (folder / name for name in ("ca.pem", "cert.pem", "key.pem"))
    try:
        trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trial.load_verify_locations(authority)
        trial.load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials(
            [(key.read_bytes(), certificate.read_bytes())],
            root_certificates=authority.read_bytes(),
            require_client_auth=True,
        )
    except OSError as error:
        raise SwitchError(
            f"{folder} does not hold a usable ca.pem, cert.pem and key.pem ({error.strerror})"
        ) from error

"""An aggregation server: a native switch on each core, offered to one controller."""

import contextlib
import logging
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from controlplane.api import controller_pb2 as pb
from controlplane.api import credentials, nic
from controlplane.api.address import split_address
from controlplane.api.client import Client, ControllerError, Endpoint, Topic
from p4src.binding import SECRET_BYTES
from p4src.protocol import VERSION
from softswitch import sockets
from softswitch.binder import Binder
from softswitch.datapath import Datapath
from softswitch.errors import ListenError, SwitchError
from softswitch.p4runtime.server import listening
from switchsum.serve import identity

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_CURES = {
    True: "stop the `serve` that runs here already, or change --port",
    False: "change --port or --address",
}


@dataclass(frozen=True)
class Options:
    address: str
    """Where it takes gradients."""
    control_address: str
    """Where it serves P4Runtime."""
    port: int
    """Of the first core, for UDP and for P4Runtime. The others follow. 0 takes free ones."""
    cores: int
    rate: float | None = None
    """Of its link, as its owner says, in bits a second."""
    advertised: str | None = None
    """The IP address at which others reach `address`, if they go through NAT."""

    @property
    def public_address(self) -> str:
        """Where hosts send to."""
        return self.advertised or self.address


class Server(contextlib.ExitStack):
    """It serves until it is closed. Only the holder of `authority`'s certificate may program it."""

    def __init__(self, options: Options, authority: bytes) -> None:
        """`authority` is PEM. Raises SwitchError."""
        super().__init__()
        self._options = options
        # The first machine's own server is programmed over loopback.
        outside = options.advertised if options.control_address == options.address else None
        own = credentials.generate(filter(None, (options.control_address, outside)))
        tls = grpc.ssl_server_credentials([(own.key, own.cert)], authority, True)
        self._request = pb.JoinRequest(
            protocol=VERSION,
            name=socket.gethostname().partition(".")[0],
            address=options.public_address,
            secret=secrets.token_bytes(SECRET_BYTES),
            ca=own.ca,
            rate=options.rate or 0.0,
            nominal_rate=nic.nominal_rate(options.address),
            machine_id=identity.machine_id(),
            cards=identity.cards(options.address),
        )
        self._closed = threading.Event()
        with contextlib.ExitStack() as parts:
            threads = parts.enter_context(ThreadPoolExecutor(2 * options.cores, "datapath"))
            for core in range(options.cores):
                port = options.port and options.port + core
                datapath = parts.enter_context(Datapath())
                try:
                    link = sockets.open_udp(nic.with_port(options.address, port), guarded=True)
                    binder = Binder(datapath, 0, link, self._request.secret)
                    control = nic.with_port(options.control_address, port)
                    p4runtime = parts.enter_context(listening(datapath, control, 1, tls))
                except ListenError as error:
                    raise SwitchError(f"{error.cause}; {_CURES[error.busy]}") from None
                for part in datapath, binder:
                    parts.callback(threads.submit(part.run).result)
                    parts.callback(part.stop)
                added = self._request.cores.add(udp_port=link.getsockname()[1], p4runtime=p4runtime)
                if outside:
                    added.forwarded = nic.with_port(outside, split_address(p4runtime)[1])
                self._request.buffer_bytes = sockets.buffer_bytes(link)
            self.push(parts.pop_all())

    @property
    def udp_ports(self) -> list[int]:
        return [core.udp_port for core in self._request.cores]

    def join(
        self, endpoint: Endpoint, up: Callable[[str], None], refused: Callable[[str], None]
    ) -> None:
        """Stay joined to the controller, through its restarts, on a thread of its own.

        `up` is given the server's name when it is first programmed. `refused` is given the reason
        if the controller will not have it, which ends the tries.
        """
        client = Client(endpoint)
        thread = threading.Thread(target=self._stay, args=(client, up, refused), name="join")
        thread.start()
        self.callback(thread.join)
        self.callback(client.close)
        self.callback(self._closed.set)

    def _stay(
        self, client: Client, up: Callable[[str], None], refused: Callable[[str], None]
    ) -> None:
        announced, complaint = False, ""
        while not self._closed.is_set():
            try:
                for reply in client.join(self._request):
                    complaint = ""
                    if reply.reason:
                        self._warn_unreached(reply)
                    elif announced:
                        log.info("serving again, as %s", reply.name)
                    else:
                        announced = True
                        up(reply.name)
                        sockets.warn_of_small_buffers(self._request.buffer_bytes)
            except ControllerError as error:
                if error.refused or (error.topic == Topic.CREDENTIALS and not announced):
                    return refused(str(error))
                if not self._closed.wait(_RETRY_SECONDS) and complaint != str(error):
                    log.warning("%s; trying on", complaint := str(error))

    def _warn_unreached(self, reply: pb.JoinReply) -> None:
        cure = f"it needs TCP to {', '.join(reply.p4runtime)}"
        if self._options.advertised is None:
            cure += " (behind NAT, forward those ports for TCP and UDP, and give --advertise)"
        log.warning("the controller cannot program this server: %s; %s", reply.reason, cure)

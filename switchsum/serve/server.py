"""An aggregation server: a native switch on each core, offered to one controller."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from controlplane.api import controller_pb2 as pb
from controlplane.api import credentials, nic
from controlplane.api.client import Client, ControllerError, Endpoint, Topic
from p4src.protocol import VERSION
from softswitch import sockets
from softswitch.datapath import Datapath
from softswitch.errors import SwitchError
from softswitch.p4runtime.server import listening
from switchsum.serve import identity

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Options:
    address: str
    """Where hosts send to."""
    control_address: str
    """Where the controller reaches it."""
    port: int
    """Of the first core, for UDP and for P4Runtime. The others follow. 0 takes free ones."""
    cores: int
    rate: float | None = None
    """Of its link, as its owner says, in bits a second."""


class Server(contextlib.ExitStack):
    """It serves until it is closed. Only the holder of `authority`'s certificate may program it."""

    def __init__(self, options: Options, authority: bytes) -> None:
        """`authority` is PEM. Raises SwitchError."""
        super().__init__()
        own = credentials.generate([options.control_address])
        tls = grpc.ssl_server_credentials([(own.key, own.cert)], authority, True)
        self._request = pb.JoinRequest(
            protocol=VERSION,
            name=socket.gethostname().partition(".")[0],
            address=options.address,
            ca=own.ca,
            rate=options.rate or 0.0,
            nominal_rate=nic.nominal_rate(options.address),
            machine_id=identity.machine_id(),
            cards=identity.cards(options.address),
        )
        self._closed = threading.Event()
        with contextlib.ExitStack() as parts:
            threads = parts.enter_context(ThreadPoolExecutor(options.cores, "datapath"))
            for core in range(options.cores):
                port = options.port and options.port + core
                datapath = parts.enter_context(Datapath())
                try:
                    datapath.add_port(0, link := sockets.open_udp(f"{options.address}:{port}"))
                    serving = listening(datapath, f"{options.control_address}:{port}", 1, tls)
                    p4runtime = parts.enter_context(serving)
                except SwitchError as error:
                    cause = str(error).rpartition("; choose")[0] or error
                    raise SwitchError(f"{cause}; change --port or --address") from None
                parts.callback(threads.submit(datapath.run).result)
                parts.callback(datapath.stop)
                self._request.cores.add(udp_port=link.getsockname()[1], p4runtime=p4runtime)
            self.push(parts.pop_all())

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
                        ports = ", ".join(core.p4runtime for core in self._request.cores)
                        log.warning(
                            "the controller cannot program this server: %s; it needs TCP to %s",
                            *(reply.reason, ports),
                        )
                    elif announced:
                        log.info("serving again, as %s", reply.name)
                    else:
                        announced = True
                        up(reply.name)
            except ControllerError as error:
                if error.refused or (error.topic == Topic.CREDENTIALS and not announced):
                    return refused(str(error))
                if not self._closed.wait(_RETRY_SECONDS) and complaint != str(error):
                    log.warning("%s; trying on", complaint := str(error))

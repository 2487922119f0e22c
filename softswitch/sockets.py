"""Opens the sockets behind ports."""

import contextlib
import errno
import ipaddress
import logging
import platform
import re
import socket
import struct

from softswitch.errors import SwitchError

log = logging.getLogger(__name__)

BUFFER_BYTES = 32 << 20

# Linux's constants that the socket module lacks.
ETH_P_ALL = 3
SOL_PACKET = 263
PACKET_ADD_MEMBERSHIP = 1
PACKET_MR_PROMISC = 1
PACKET_VNET_HDR = 15
PACKET_IGNORE_OUTGOING = 23
SO_SNDBUFFORCE = 32
SO_RCVBUFFORCE = 33
UDP_GRO = 104


def kernel_passes_udp_batches() -> bool:
    """Whether a packet socket can read a UDP batch. Before Linux 6.2 it loses them."""
    return [int(part) for part in re.findall(r"\d+", platform.release())[:2]] >= [6, 2]


def split_address(text: str, what: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise SwitchError(f"{what} {text!r} is not HOST:PORT, such as 127.0.0.1:9559")
    return host.strip("[]"), int(port)


def open_interface(name: str) -> socket.socket:
    """A packet socket that reads and writes frames with their offloads."""
    try:
        index = socket.if_nametoindex(name)
    except (OSError, ValueError) as error:
        raise SwitchError(f"there is no interface {name!r}; `ip link` lists them") from error
    try:
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
            link.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
            link.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
            promiscuous = struct.pack("=iHH8x", index, PACKET_MR_PROMISC, 0)
            link.setsockopt(SOL_PACKET, PACKET_ADD_MEMBERSHIP, promiscuous)
            _enlarge_buffers(link)
            link.bind((name, ETH_P_ALL))
            on_failure.pop_all()
    except OSError as error:
        cure = "; run as root, or use --udp" if error.errno == errno.EPERM else ""
        raise SwitchError(f"cannot open interface {name!r}: {error.strerror}{cure}") from error
    if not kernel_passes_udp_batches():
        log.warning(
            "this kernel loses UDP batches on %s; at the link's other end, run "
            "`ethtool -K INTERFACE tx-udp-segmentation off`",
            name,
        )
    return link


def open_udp(address: str) -> socket.socket:
    host, port = split_address(address, "the UDP address")
    try:
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            host = socket.gethostbyname(host)
            if ipaddress.ip_address(host).is_unspecified:
                raise SwitchError(f"--udp needs the address that hosts send to, not {host}")
            with contextlib.suppress(OSError):  # without it, datagrams come one by one
                link.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
            _enlarge_buffers(link)
            link.bind((host, port))
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise SwitchError(f"cannot listen on UDP {address} ({error}); choose another") from error
    return link


def _enlarge_buffers(link: socket.socket) -> None:
    for forced, capped in ((SO_RCVBUFFORCE, socket.SO_RCVBUF), (SO_SNDBUFFORCE, socket.SO_SNDBUF)):
        try:
            link.setsockopt(socket.SOL_SOCKET, forced, BUFFER_BYTES)
        except PermissionError:
            link.setsockopt(socket.SOL_SOCKET, capped, BUFFER_BYTES)

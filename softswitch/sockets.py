"""Opens the sockets behind ports."""

import contextlib
import errno
import ipaddress
import logging
import platform
import re
import socket
import struct

from p4src.buffers import SERVER_BUFFER_BYTES, SERVER_BUFFER_CURE
from softswitch.errors import ListenError, SwitchError

log = logging.getLogger(__name__)

# Linux's constants that the socket module lacks.
ETH_P_ALL = 3
IP_MTU_DISCOVER = 10
IP_PMTUDISC_PROBE = 3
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


def open_udp(address: str, guarded: bool = False) -> socket.socket:
    """Only a port that will be guarded can be IPv6, as its program sees IPv4."""
    host, port = split_address(address, "the UDP address")
    family = socket.AF_INET6 if guarded and ":" in host else socket.AF_INET
    try:
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            host = str(socket.getaddrinfo(host, None, family)[0][4][0])
            if ipaddress.ip_address(host).is_unspecified:
                raise SwitchError(f"--udp needs the address that hosts send to, not {host}")
            with contextlib.suppress(OSError):  # without it, datagrams come one by one
                link.setsockopt(socket.SOL_UDP, UDP_GRO, 1)
            # Fragments for one receiver would end the port's batches for all.
            with contextlib.suppress(OSError):
                link.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE)
            _enlarge_buffers(link)
            link.bind((host, port))
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise ListenError("listen on UDP", address, error) from error
    return link


def buffer_bytes(link: socket.socket) -> int:
    """Of the smaller of its two buffers. The kernel reports twice that, for its own overhead."""
    sizes = (link.getsockopt(socket.SOL_SOCKET, k) for k in (socket.SO_RCVBUF, socket.SO_SNDBUF))
    return min(sizes) // 2


def warn_of_small_buffers(size: int) -> None:
    if size < SERVER_BUFFER_BYTES:
        log.warning(
            "the kernel gave this server socket buffers of %d KiB, which limits it on fast or long "
            "links; run `%s`, and start it again",
            size >> 10,
            SERVER_BUFFER_CURE,
        )


def _enlarge_buffers(link: socket.socket) -> None:
    for forced, capped in ((SO_RCVBUFFORCE, socket.SO_RCVBUF), (SO_SNDBUFFORCE, socket.SO_SNDBUF)):
        try:
            link.setsockopt(socket.SOL_SOCKET, forced, SERVER_BUFFER_BYTES)
        except PermissionError:
            link.setsockopt(socket.SOL_SOCKET, capped, SERVER_BUFFER_BYTES)

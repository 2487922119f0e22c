"""Keeps the control connections' packets so short that they pass any tunnel.

A tunnel that drops full-size packets would stop TLS, and with it jobs whose gradients' packets fit.
Those whose packets do not fit would never learn why.
"""

import contextlib
import ipaddress
import socket

import psutil

_SEGMENT_BYTES = 536  # which every IPv4 network must carry


def shorten(port: int) -> None:
    """In both directions of what this process accepts at that port. gRPC has no option for it."""
    with contextlib.suppress(OSError, psutil.Error):  # a sandbox may hide /proc/net
        for each in psutil.Process().net_connections("tcp"):
            listens = each.status == psutil.CONN_LISTEN and each.laddr.port == port
            if listens and not _is_loopback(each.laddr.ip):
                with socket.fromfd(each.fd, each.family, each.type) as listener:
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)


def _is_loopback(address: str) -> bool:
    """gRPC listens for IPv4 on an IPv6 socket."""
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

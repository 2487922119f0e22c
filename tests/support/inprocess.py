"""The real compiled pipeline in this process, without sockets."""

import copy
import functools
import socket
import struct

import finsy as fy

from p4src import pipeline
from softswitch.datapath import Datapath
from softswitch.p4runtime.pipeline import Pipeline

MAC = "02:00:00:00:00:01"


@functools.cache
def _schema(build):
    return fy.P4Schema(build.p4info)


class Switch:
    def __init__(self, ports, build=None, datapath=None):
        build = build or pipeline.builtin()
        self.datapath, self._schema = datapath or Datapath(), _schema(build)
        self._config = build.config.read_bytes()
        for port in ports:
            self.datapath.add_port(port)
        self.restart()

    def restart(self):
        self._tables = Pipeline(self.datapath, self._schema.p4info, self._config)
        self._tables.commit()

    def insert(self, entries):
        for entry in entries:
            self._tables.write((+copy.copy(entry)).encode_update(self._schema))

    def delete(self, entries):
        for entry in reversed(entries):
            self._tables.write((-copy.copy(entry)).encode_update(self._schema))


def frame(source, destination, payload):
    """A UDP datagram between two (address, port) pairs. Scapy is too slow for thousands."""
    addresses = socket.inet_aton(source[0]) + socket.inet_aton(destination[0])
    head = struct.pack("!HHIBB", 0x4500, 28 + len(payload), 0x4000, 64, 17)
    checksum = struct.pack("!H", -sum(struct.unpack("!9H", head + addresses)) % 0xFFFF)
    udp = struct.pack("!4H", source[1], destination[1], 8 + len(payload), 0)
    return bytes(12) + b"\x08\x00" + head + checksum + addresses + udp + payload


def unframe(data):
    """The source, destination and payload."""
    ports = struct.unpack_from("!HH", data, 34)
    ends = zip(map(socket.inet_ntoa, (data[26:30], data[30:34])), ports, strict=True)
    return *ends, data[42:]

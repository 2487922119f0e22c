"""The C runtime, which moves packets between ports through a translated program."""

import ctypes
import functools
import os
import socket
import struct
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_int64, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import NamedTuple, Self

from softswitch import library
from softswitch.errors import SwitchError
from softswitch.layout import Call, Match, Program, Table, cell_size

MAX_PORT = 510  # the next one means "drop"
MAX_SEGMENTS = 128  # as in frame.h
MAX_FRAME = 65536 + 256
_INTERFACE, _UDP, _MEMORY = range(3)
_PORT_CONFIG = struct.Struct("=IIiI6Q")  # as in port.h
_PORT_COUNTS = struct.Struct("=4Q")
_OFFLOAD = struct.Struct("=BBHHHH")


@dataclass(frozen=True)
class Impairment:
    """What happens to each packet that crosses a port in one direction."""

    loss: float = 0.0  # the probability of a drop
    delay: float = 0.0  # seconds


CLEAN = Impairment()


class Offload(NamedTuple):
    """The kernel's `struct virtio_net_hdr`: what is still to be done to a frame."""

    flags: int = 0  # 1: the transport checksum is partial
    gso_type: int = 0  # 1: a TCP batch, 5: a UDP batch
    hdr_len: int = 0
    gso_size: int = 0  # payload bytes in each packet of a batch
    csum_start: int = 0
    csum_offset: int = 0


PLAIN = Offload()


class Output(NamedTuple):
    port: int
    frame: bytes
    offload: Offload = PLAIN


class PortCounts(NamedTuple):
    """In frames, so a batch counts once."""

    received: int
    sent: int
    dropped: int  # too large, or no room in a queue, or refused by the kernel
    unreadable: int  # batches that the kernel could not describe


@functools.cache
def _runtime() -> ctypes.CDLL:
    runtime = library.load_runtime()
    runtime.datapath_new.restype = c_void_p
    signatures: dict[str, list[type]] = {
        "free": [],
        "add_port": [c_char_p],
        "port_counts": [c_uint32, c_char_p],
        "guard_port": [c_uint32, c_char_p, ctypes.c_int32],
        "bind": [c_uint32, c_char_p],
        "unbind": [c_uint32, c_char_p],
        "load": [c_void_p],
        "set_entry": [c_uint32, c_void_p, c_int64, c_void_p, c_uint32],
        "set_default": [c_uint32, c_void_p, c_uint32],
        "set_group": [c_uint16, c_void_p, c_uint32],
        "read": [c_uint64, c_char_p, c_uint64],
        "write": [c_uint64, c_char_p, c_uint64],
        "run": [],
        "stop": [],
        "inject": [c_uint32, c_char_p, c_char_p, c_uint32],
        "collect": [POINTER(c_uint32), c_char_p, c_char_p],
    }
    for name, arguments in signatures.items():
        getattr(runtime, f"datapath_{name}").argtypes = [c_void_p, *arguments]
    return runtime


def _words(values: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(values))(*values)


def _encode_call(table: Table, call: Call | None) -> tuple[ctypes.Array[c_uint64] | None, int]:
    if call is None:
        return None, 0
    words = table.call_words(call)
    return _words(words), 8 * len(words)


class Datapath:
    """Any method may be called while another thread is in `run`, except `close`."""

    def __init__(self) -> None:
        self._runtime = _runtime()
        self._handle: int | None = self._runtime.datapath_new()
        if not self._handle:
            raise SwitchError("cannot start the switch: out of memory or file descriptors")
        self._sockets: list[socket.socket] = []
        self._program: Program | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._handle:
            self._runtime.datapath_free(self._handle)
            self._handle = None
        for each in self._sockets:
            each.close()

    def add_port(
        self,
        number: int,
        link: socket.socket | None = None,
        *,
        entering: Impairment = CLEAN,
        leaving: Impairment = CLEAN,
        seed: int = 0,
        max_segments: int = MAX_SEGMENTS,
    ) -> None:
        """Takes over a packet socket or a UDP socket. Without one, `collect` gets the output."""
        kind, descriptor = _MEMORY, -1
        if link is not None:
            self._sockets.append(link)
            kind = _INTERFACE if link.family == socket.AF_PACKET else _UDP
            descriptor = link.fileno()
        fields = [number, kind, descriptor, max_segments]
        for direction, impairment in enumerate((entering, leaving)):
            stream = (seed << 10 | number << 1 | direction) % (1 << 64)
            fields += [round(impairment.loss * (1 << 53)), stream, round(impairment.delay * 1e9)]
        self._call("add_port", _PORT_CONFIG.pack(*fields))

    def guard_port(self, number: int, own: bytes) -> socket.socket:
        """Hides all but bound senders from the program, and gives the port the inner address `own`.

        The socket that it returns tells of what was hidden, and closes with the datapath.
        """
        self._sockets += (ends := socket.socketpair(type=socket.SOCK_SEQPACKET))
        self._call("guard_port", number, own, ends[0].fileno())
        return ends[1]

    def bind(self, port: int, outer: bytes, inner: bytes) -> bool:
        """Ends the bindings that either address had. False if the port has no room."""
        return not self._runtime.datapath_bind(self._open_handle(), port, outer + inner)

    def unbind(self, port: int, inner: bytes) -> None:
        self._call("unbind", port, inner)

    def port_counts(self, number: int) -> PortCounts:
        counts = ctypes.create_string_buffer(_PORT_COUNTS.size)
        self._call("port_counts", number, counts)
        return PortCounts(*_PORT_COUNTS.unpack(counts.raw))

    def load(self, program: Program) -> None:
        """Replaces the program. Tables, groups, registers and counters start afresh."""
        compiled = library.load_program(program.source)
        self._call("load", byref(ctypes.c_char.in_dll(compiled, "translated_program")))
        self._program = program

    def load_cable(self) -> None:
        """Joins ports 0 and 1, with no program between them."""
        self._call("load", byref(ctypes.c_char.in_dll(self._runtime, "cable_program")))
        self._program = None

    def set_entry(self, name: str, matches: Sequence[Match], rank: int, call: Call | None) -> None:
        """Adds or replaces a table's entry, or removes it if there is no call."""
        table = self.program.tables[name]
        words = _words(table.match_words(matches))
        self._call("set_entry", table.number, words, rank, *_encode_call(table, call))

    def set_default(self, name: str, call: Call | None) -> None:
        table = self.program.tables[name]
        self._call("set_default", table.number, *_encode_call(table, call))

    def set_group(self, group: int, replicas: Sequence[tuple[int, int]]) -> None:
        """Sets a multicast group's ports and instances."""
        flat = (c_uint16 * (2 * len(replicas)))(*(n for replica in replicas for n in replica))
        self._call("set_group", group, flat, len(replicas))

    def read_register(self, name: str, index: int) -> int:
        array = self.program.registers[name]
        size = cell_size(array.width)
        cell = self._read(array.offset + range(array.size).index(index) * size, size)
        return int.from_bytes(cell, "big" if array.width > 64 else "little")

    def read_counter(self, name: str, index: int) -> tuple[int, int]:
        """Packets and bytes."""
        return struct.unpack("=2Q", self._read(self._counter_offset(name, index), 16))

    def write_counter(self, name: str, index: int, packets: int, size: int) -> None:
        self._call(
            "write", self._counter_offset(name, index), struct.pack("=2Q", packets, size), 16
        )

    def run(self) -> None:
        """Forwards packets, without the GIL, until `stop`."""
        self._call("run")

    def stop(self) -> None:
        self._runtime.datapath_stop(self._open_handle())

    def inject(self, port: int, frame: bytes, offload: Offload = PLAIN) -> list[Output]:
        """Handles a frame as if it arrived on `port`, and returns `collect()`."""
        self._call("inject", port, _OFFLOAD.pack(*offload), frame, len(frame))
        return self.collect()

    def collect(self) -> list[Output]:
        """Takes the frames that were sent on ports without a socket."""
        port, offload = c_uint32(), ctypes.create_string_buffer(_OFFLOAD.size)
        data = ctypes.create_string_buffer(MAX_FRAME)
        take, outputs = self._runtime.datapath_collect, []
        while (size := take(self._open_handle(), byref(port), offload, data)) >= 0:
            frame = ctypes.string_at(data, size)
            outputs.append(Output(port.value, frame, Offload(*_OFFLOAD.unpack(offload.raw))))
        return outputs

    @property
    def program(self) -> Program:
        if self._program is None:
            raise SwitchError("the switch has no pipeline")
        return self._program

    def _counter_offset(self, name: str, index: int) -> int:
        array = self.program.counters[name]
        return array.offset + 16 * range(array.size).index(index)

    def _read(self, offset: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._call("read", offset, data, size)
        return data.raw

    def _open_handle(self) -> int:
        if not self._handle:
            raise SwitchError("the switch is closed")
        return self._handle

    def _call(self, name: str, *arguments: object) -> None:
        if error := getattr(self._runtime, f"datapath_{name}")(self._open_handle(), *arguments):
            raise SwitchError(f"the switch failed in {name}: {os.strerror(error)}")

"""Records interfaces as pcap files: `python -m switchsum.lab.recorder INTERFACE=FILE...`.

It ends on SIGTERM, once it has written all that it has seen.
"""

import contextlib
import errno
import select
import signal
import socket
import struct
import sys
from typing import BinaryIO

_ALL_PROTOCOLS, _SO_RCVBUFFORCE, _SO_TIMESTAMP = 3, 33, 29
_SOL_PACKET, _STATISTICS = 263, 6
_BUFFER_BYTES, _FRAME_BYTES = 256 << 20, 1 << 18
_FILE_HEADER = struct.pack("IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, _FRAME_BYTES, 1)


def _tap(interface: str) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
    with contextlib.suppress(PermissionError):
        tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    tap.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
    tap.setblocking(False)
    tap.bind((interface, _ALL_PROTOCOLS))
    return tap


def _copy(tap: socket.socket, file: BinaryIO, frame: memoryview, most: int) -> None:
    try:
        for _ in range(most):
            size, control, _, _ = tap.recvmsg_into([frame], socket.CMSG_SPACE(16))
            file.write(struct.pack("4I", *struct.unpack("qq", control[0][2]), size, size))
            file.write(frame[:size])
    except OSError as error:
        if error.errno not in (errno.EAGAIN, errno.ENETDOWN):  # the link may come up again
            raise
    file.flush()


def main() -> None:
    stop, stopper = socket.socketpair()
    stopper.setblocking(False)
    signal.set_wakeup_fd(stopper.fileno())
    signal.signal(signal.SIGTERM, lambda *_: None)
    frame = memoryview(bytearray(_FRAME_BYTES))
    with contextlib.ExitStack() as stack:
        files: dict[socket.socket, BinaryIO] = {}
        for interface, _, path in (argument.partition("=") for argument in sys.argv[1:]):
            file: BinaryIO = stack.enter_context(open(path, "wb"))
            files[_tap(interface)] = file
            file.write(_FILE_HEADER)
            file.flush()
        print("ready", flush=True)
        while stop not in (ready := select.select([stop, *files], [], [])[0]):
            for tap in ready:
                _copy(tap, files[tap], frame, 1024)
        for tap, file in files.items():
            _copy(tap, file, frame, 1 << 20)
            if missed := struct.unpack("II", tap.getsockopt(_SOL_PACKET, _STATISTICS, 8))[1]:
                with open(f"{file.name}.incomplete", "w") as note:
                    print(f"{missed} frames came too fast to record; lower --rate", file=note)


if __name__ == "__main__":
    main()

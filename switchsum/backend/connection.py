"""A rank's connection to its host's agent, for one process group."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time

import torch.distributed as dist

from hostagent.ipc import address, messages
from switchsum import settings
from switchsum.backend.losses import LossReporter

log = logging.getLogger("switchsum")

_START_SECONDS = 60.0
_SILENCE_SECONDS = 10.0  # the agent sends a pulse more than twice a second while a rank waits
_GOODBYE_SECONDS = 30.0
_WAIT_SECONDS = 1
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_said_once: set[str] = set()


class Failure(dist.DistBackendError):
    """A collective failed. The text names the rank and the cause."""


def _start_agent(name: str | None) -> socket.socket:
    """Start an agent that stays for as long as any rank needs it. Several ranks may race to."""
    command = [sys.executable, "-m", "switchsum", "agent", "--transient"]
    process = subprocess.Popen(
        [*command, *(["--socket", name] if name else [])],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,  # a launcher that ends this rank must not end the others' agent
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    assert process.stderr is not None
    deadline = time.monotonic() + _START_SECONDS
    with process.stderr:
        while True:
            over = process.poll() is not None or time.monotonic() > deadline
            if (connection := address.connect(name)) is not None:
                threading.Thread(target=process.wait, daemon=True).start()
                return connection
            if over:
                process.kill()
                said = process.stderr.read().decode(errors="replace").strip().splitlines()
                raise Failure(f"cannot start the host's agent: {(said or ['no answer'])[-1]}")
            time.sleep(0.02)


class Connection:
    def __init__(self, group: str) -> None:
        name = settings.agent()
        self.agent, self.group = name, group
        self._socket = address.connect(name) or _start_agent(name)
        if not address.peer_is_trusted(self._socket):
            self._socket.close()
            raise Failure("another user holds the agent's socket; set SWITCHSUM_AGENT to any name")
        self._socket.settimeout(None)
        self._socket.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _WAIT_SECONDS, 0)
        )
        self._inbox = memoryview(bytearray(messages.MESSAGE_BYTES))
        self.ended: str | None = None  # why the agent will answer nothing more
        self.death = False  # and it is because some process vanished
        self._losses = LossReporter(name, group)

    def send(self, message: bytes, descriptor: int | None = None) -> None:
        """If the agent has hung up, the next `receive` says why."""
        try:
            if descriptor is None:
                self._socket.send(message, _NO_SIGNAL)
            else:
                socket.send_fds(self._socket, [message], [descriptor], _NO_SIGNAL)
        except OSError:
            return

    def receive(self, patience: float = _SILENCE_SECONDS) -> bytes:
        """Wait for the agent's next answer. Raises Failure."""
        waited = 0.0
        while self.ended is None:
            try:
                if message := self._read():
                    return message
                waited = 0.0
            except BlockingIOError:
                # Counted in short waits, so that suspending the whole job is no failure.
                if (waited := waited + _WAIT_SECONDS) >= patience:
                    self.ended = f"this host's agent has not answered for {patience:g} s"
                    self.death = True
        raise Failure(self.ended)

    def await_message(self, seconds: float) -> None:
        """Return once there is something to read, or after that long."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        poll.poll(1000 * seconds)

    def receive_waiting(self) -> list[bytes]:
        """The answers that have already come."""
        answers = []
        with contextlib.suppress(BlockingIOError):
            while self.ended is None:
                if message := self._read(socket.MSG_DONTWAIT):
                    answers.append(message)
        return answers

    def say_goodbye(self) -> None:
        """Wait until the other hosts have every result, since the agent may die with this rank."""
        self.send(messages.BYE)
        self._socket.settimeout(_GOODBYE_SECONDS)
        with contextlib.suppress(TimeoutError):
            while True:
                with contextlib.suppress(ConnectionResetError):
                    if not self._socket.recv_into(self._inbox):
                        break

    def interrupt(self, cause: str) -> None:
        """Hang up, and wake the thread that waits for the agent."""
        self.ended, self.death = self.ended or cause, True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.ended = self.ended or "the process group was destroyed"
        self._losses.close()
        self._socket.close()

    def _read(self, flags: int = 0) -> bytes | None:
        """Raises BlockingIOError if nothing comes."""
        try:
            size = self._socket.recv_into(self._inbox, 0, flags)
        except ConnectionResetError:
            return None  # what the agent sent before it hung up is still there
        message = self._inbox[:size].tobytes()
        kind = message[:1]
        if not kind:
            self.ended, self.death = self.ended or "this host's agent was killed", True
        elif kind in (messages.ERROR, messages.DEATH):
            self.ended, self.death = message[1:].decode(), kind == messages.DEATH
        elif kind == messages.NOTE:
            _log_note(message[1:].decode())
        elif kind != messages.PULSE:
            return message
        return None


def _log_note(text: str) -> None:
    """Every group of a job gives the same reason; it is said once, until something else is."""
    if text not in _said_once:
        _said_once.clear()
        _said_once.add(text)
        log.warning("switchsum: %s", text)

"""Accepts ranks' connections, and turns a newcomer away when file descriptors run short."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import resource
import select
import socket
import time

from hostagent.ipc.connection import OUT_OF_DESCRIPTORS, RankConnection
from hostagent.ipc.messages import Cause

log = logging.getLogger(__name__)

_HEADROOM = 24  # descriptors, for the groups that run already and for one that is forming
_RETRY_SECONDS = 0.05


def refuse(connection: socket.socket, text: str) -> None:
    log.warning("refused a rank: %s", text)
    with contextlib.closing(RankConnection(connection)) as rank:
        rank.send(Cause.FAULT.message(text), optional=True)


class Acceptor:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        # Telling a newcomer that there is no descriptor takes one.
        self._reserve: int | None = os.dup(listener.fileno())

    def wait(self, seconds: float | None) -> bool:
        """Return whether somebody is calling."""
        return bool(self._poll.poll(None if seconds is None else 1000 * seconds))

    def accept(self) -> socket.socket | None:
        """None if the caller was refused, or has gone."""
        try:
            if self._reserve is None:
                self._reserve = os.dup(self._listener.fileno())
            connection = self._listener.accept()[0]
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE) and self._reserve is not None:
                self._refuse_with(self._reserve)
            else:
                time.sleep(_RETRY_SECONDS)
            return None
        # A new descriptor is the lowest that is free, so its number shows how many are in use.
        if connection.fileno() + _HEADROOM < resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            return connection
        refuse(connection, OUT_OF_DESCRIPTORS)
        return None

    def _refuse_with(self, reserve: int) -> None:
        os.close(reserve)
        self._reserve = None
        with contextlib.suppress(OSError):  # another thread may take the descriptor first
            refuse(self._listener.accept()[0], OUT_OF_DESCRIPTORS)
            self._reserve = os.dup(self._listener.fileno())

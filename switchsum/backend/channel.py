"""Runs one process group's collectives, in order, against the host's agent."""

from __future__ import annotations

import functools
import os
import threading
import time
import weakref
from collections import deque

import torch
from torch.autograd import profiler

from hostagent.ipc import messages
from hostagent.ipc.messages import Submit
from switchsum._stats import Counters
from switchsum.backend.connection import Connection, Failure
from switchsum.backend.pool import IDLE_SECONDS, Pool, Staging
from switchsum.backend.work import Work

_GRACE_SECONDS = 2.0  # for Gloo to finish without a rank that had already done its part
_OPENING_SECONDS = 0.02  # at most, until the agent asks for the rest of a tensor
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


@functools.lru_cache(8)
def _barrier_message(timeout: float) -> bytes:
    return Submit(b"barrier()", timeout).pack()


class Operation:
    """A collective. This base only meets the other ranks, which makes it a barrier."""

    staging: Staging | None = None
    unfed = False  # `feed` has values to copy

    def __init__(self, description: str, outputs: list[torch.Tensor]) -> None:
        self.description = description
        self.work = Work(outputs)
        self.number = 0

    def prepare(self, pool: Pool, submit: Submit) -> Submit:
        """Complete the message for the agent."""
        return submit

    def feed(self) -> None:
        """Called on the caller's thread, once the agent has the message."""

    def progress(self, blocks: int) -> None:
        """That many leading blocks have their result."""

    def finish(self, result: bytes, channel: Channel) -> None:
        """Every rank has called the same collective, and the agent's part is done."""


def _trace(operation: Operation) -> None:
    """Show the operation in torch.profiler's trace, from now until its work ends."""
    name = f"switchsum:{operation.description.partition('(')[0]}"
    with profiler.record_function(name, operation.description) as span:
        span._call_end_callbacks_on_future(operation.work.get_future())


class Channel:
    """A caller that waits for its collective reads the agent's answers itself, if no earlier one
    is under way. That saves two thread switches. Otherwise a thread of the channel reads them.
    """

    def __init__(self, connection: Connection, ready: bytes, precision: int) -> None:
        self._connection = connection
        self._pool = Pool(
            lambda number: connection.send(messages.COUNT.pack(messages.FREE, number)), precision
        )
        self.counters = Counters()
        self._count(ready)
        self._submitting = threading.RLock()
        self._changed = threading.Condition()
        self._pending: deque[Operation] = deque()
        self._answers: deque[bytes] = deque()  # read while Gloo had the collective before them
        self._driver: int | None = None  # the thread that reads answers
        self._asking = False  # `ask` waits for an answer, which no other call may take
        self._submitted = 0
        self._broken: str | None = None
        self._died_at: float | None = None
        self._closed = False
        self._thread_sleeps = False  # with no timer, as there is no buffer to expire
        self._thread = threading.Thread(target=self._serve, name="switchsum", daemon=True)
        self._thread.start()
        _channels.add(self)

    @property
    def broken(self) -> bool:
        return self._broken is not None

    def submit(self, operation: Operation, timeout: float, wait: bool) -> Work:
        """With `wait`, the collective has ended on return. Its work raises any failure."""
        me = threading.get_ident()
        with self._submitting:
            if self._closed or self._broken:
                cause = self._broken or self._connection.ended or "the process group was destroyed"
                raise Failure(f"{operation.description} failed: {cause}")
            if self._asking:
                raise Failure(
                    f"{operation.description} was called while this thread was inside another "
                    "collective, from a signal handler or a finalizer"
                )
            if profiler._is_profiler_enabled:
                _trace(operation)
            submit = operation.prepare(self._pool, Submit(operation.description.encode(), timeout))
            self._submitted = operation.number = self._submitted + 1
            with self._changed:
                self._pending.append(operation)
                # A future's callback runs on the reading thread, and may wait for what it submits.
                nested = self._driver == me
                drive = nested or (wait and self._driver is None and len(self._pending) == 1)
                if drive:
                    self._driver = me
                if not drive or (self._thread_sleeps and operation.staging is not None):
                    self._changed.notify_all()
            try:
                staging = operation.staging
                self._connection.send(submit.pack(), staging.descriptor if staging else None)
                if drive and operation.unfed and self.counters.path == "switch":
                    # On a busy host, copying on at once would keep the agent from starting.
                    self._connection.await_message(_OPENING_SECONDS)
                operation.feed()
            except BaseException as error:
                self._connection.interrupt(f"this rank could not give its part: {error!r}")
                if drive and not nested:
                    self._stop_driving()
                raise
        if drive:
            try:
                while not operation.work.is_completed():
                    self._drive()
            finally:
                if not nested:
                    self._stop_driving()
        elif wait:
            operation.work.wait()
        return operation.work

    def barrier(self, timeout: float) -> bool:
        """Meet the other ranks. False if the channel is busy."""
        return self.ask("barrier()", _barrier_message(timeout)) is not None

    def ask(self, description: str, message: bytes) -> bytes | None:
        """The result of a collective with no buffer, with the least Python. None if busy."""
        with self._submitting:
            if self._pending or self._driver is not None or self._broken or self._closed:
                return None
            if profiler._is_profiler_enabled:
                return None
            self._driver, self._asking = threading.get_ident(), True
            self._submitted += 1
            try:
                self._connection.send(message)
                self._count(answer := self._connection.receive())
            except BaseException as error:
                raise self._break(description, self._submitted, error) from None
            finally:
                self._driver, self._asking = None, False
            self._pool.collective_ended(None)
        return answer[messages.COUNTERS.size :]

    def watch(self) -> None:
        """For an operation that waits on Gloo: raise if a rank's death means waiting for ever."""
        self._answers.extend(self._connection.receive_waiting())
        if self._connection.death:
            self._died_at = self._died_at or time.monotonic()
            if time.monotonic() - self._died_at > _GRACE_SECONDS:
                raise Failure(str(self._connection.ended))

    def explain(self, error: Exception) -> Exception:
        """Gloo knows only that a connection broke. The agent soon knows whose, and why."""
        deadline = time.monotonic() + 1.0
        while self._connection.ended is None and time.monotonic() < deadline:
            with self._changed:
                if self._driver in (None, threading.get_ident()):
                    self._answers.extend(self._connection.receive_waiting())
            time.sleep(0.01)
        ended = self._connection.ended
        return error if ended is None else Failure(f"{ended} (Gloo says: {error})")

    def close(self, patience: float | None) -> None:
        """Wait that long for pending collectives, then leave the group."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            idle = self._changed.wait_for(lambda: not self._pending, patience)
            self._changed.notify_all()
        if not idle:
            self._connection.interrupt("this rank is exiting")
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self._pool.expire(age=0)
        if idle and not self._connection.death:
            self._connection.say_goodbye()
        self._connection.close()
        self.counters.alive = False

    def _stop_driving(self) -> None:
        with self._changed:
            self._driver = None
            if self._pending or self._closed:
                self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                idle = not self._pending or self._driver is not None
                if idle and self._closed and not self._pending:
                    return
                if not idle:
                    self._driver = threading.get_ident()
            if idle:
                self._rest()
                continue
            while self._pending:
                self._drive()
            with self._changed:
                self._driver = None
                self._changed.notify_all()

    def _rest(self) -> None:
        buffers = self._pool.expire()
        with self._changed:
            if (self._driver is not None) if self._pending else not self._closed:
                self._thread_sleeps = not (buffers or self._pending or self._driver)
                self._changed.wait(None if self._thread_sleeps else IDLE_SECONDS)
                self._thread_sleeps = False

    def _drive(self) -> None:
        """Take the oldest pending operation to its end."""
        operation = self._pending[0]
        failure: BaseException | None = None
        try:
            if self._broken is not None:
                raise Failure(self._broken)
            while (answer := self._next_answer())[:1] == messages.PROGRESS:
                operation.progress(messages.COUNT.unpack(answer)[1])
            self._count(answer)
            operation.finish(answer[messages.COUNTERS.size :], self)
            self._pool.collective_ended(operation.staging, answer[:1] == messages.ALSO_DONE)
        except BaseException as error:
            failure = error
            # Any other exception is Gloo refusing the collective, on every rank alike.
            if isinstance(error, Failure) or not isinstance(error, Exception):
                failure = self._break(operation.description, operation.number, error)
        self._pending.popleft()
        operation.work.finish(failure)
        if failure is not None and not isinstance(failure, Exception):
            raise failure

    def _break(self, description: str, number: int, error: BaseException) -> BaseException:
        """No collective can follow this one. Return what to raise."""
        if isinstance(error, Failure):
            self._broken = str(error)
            return Failure(f"{description}, collective #{number}, failed: {error}")
        self._connection.interrupt("this rank was interrupted")  # an answer may be half taken
        self._broken = self._connection.ended
        return error

    def _next_answer(self) -> bytes:
        return self._answers.popleft() if self._answers else self._connection.receive()

    def _count(self, answer: bytes) -> None:
        counters = self.counters
        _, path, counters.switch_bytes, counters.peer_bytes, counters.retransmits = (
            messages.COUNTERS.unpack_from(answer)
        )
        counters.path = messages.PATHS[path]


def _forget_after_fork() -> None:
    """A child that kept the socket open would hide its parent's death from the agent."""
    for channel in _channels:
        channel._closed = True
        channel._changed, channel._submitting = threading.Condition(), threading.RLock()
        channel._connection.ended = "a forked process cannot use its parent's process group"
        channel._connection.close()


os.register_at_fork(after_in_child=_forget_after_fork)

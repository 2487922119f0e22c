"""Runs one process group's collectives, in order, against the host's agent.

A collective may be called in the middle of another: by a signal handler, a finalizer, a future's
callback or a second thread. So nothing here holds a lock. What calls share is in the queue's C,
which Python never interrupts, and each call waits for the answer that bears its own number.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hostagent.ipc.queue import Buffer, Call, Outcome, Places, Queue
from hostagent.ipc.request import MOST_TENSORS, Request
from switchsum._stats import Counters
from switchsum.backend import gpus
from switchsum.backend.calls import timeout_of
from switchsum.backend.carriers import unmarked
from switchsum.backend.connection import Connection, Failure, Silence
from switchsum.backend.work import Work

IDLE_SECONDS = 5.0  # after which a buffer's memory is given back
_GRACE_SECONDS = 2.0  # for Gloo to finish without a rank that had already done its part
_channels: weakref.WeakSet[Channel] = weakref.WeakSet()


class Operation:
    """A collective. This base only waits for the other ranks, which makes it a barrier."""

    in_background = False
    """Whether only the channel's thread may finish it, even for a caller that waits."""
    waits_for_gpu = False
    """Whether `prepare` waits for kernels, which a caller that does not wait must be spared."""

    def __init__(self, description: str, outputs: list[torch.Tensor]) -> None:
        self.description = description
        self.work = Work(outputs)

    def prepare(self, channel: Channel, timeout: float) -> Call:
        """Called when its turn has come, perhaps on another thread than the caller's."""
        return Call(Request(self.description, timeout))

    def progress(self, blocks: int) -> None:
        """That many leading blocks of its buffer have their result."""

    def finish(self, channel: Channel) -> None:
        """Every rank has called the same collective, and the agent's part is done."""


class HelperThread(threading.Thread):
    """Collectives wait for it, so a finalizer that runs on it must not wait for them."""

    in_callbacks = False  # of a future, which may: the thread is then between two operations


class Channel:
    """A caller that waits for its collective does so in C, if none is in the background. That
    saves two thread switches. The channel's thread finishes all others, in order.
    """

    def __init__(self, connection: Connection, queue: Queue) -> None:
        self._connection, self._queue = connection, queue
        self.counters = Counters(queue.totals)
        # C points to the calls under way, and to their values, so these keep them alive.
        self._direct: list[Call] = []
        self._spare: list[Call] = []  # those of them that are free for another collective
        self._background: dict[Any, tuple[Call, Operation]] = {}
        self._pinned: dict[int, torch.device] = {}
        self._broken: str | None = None
        self._died_at: float | None = None
        self._closed = False
        self._thread = HelperThread(target=self._serve, name="switchsum", daemon=True)
        self._thread.start()
        _channels.add(self)

    @property
    def cause(self) -> str | None:
        """Why a collective has failed, if one has. No other can follow it."""
        return self._broken

    def run(self, request: Request, packed: Any, places: Places, owner: object, opts: Any) -> bool:
        """Carry a collective on this thread. False if it has to be submitted, behind others.

        The memory at `places` belongs to `owner`. Small collectives spend
        most of their time in Python, so this reads torch's `opts` only in a long wait.
        """
        if self._closed or self._broken:
            raise self._gone(request.description)
        try:
            call = self._spare.pop()
        except IndexError:
            self._direct.append(call := Call(request))
        call.request, call.packed, call.owner = request, packed, owner
        try:
            outcome = self._queue.run(call.native, packed, *places)
            if outcome and call.native.submitted:
                if seconds := timeout_of(opts):
                    self._queue.set_timeout(call, seconds)
                self._await(call, outcome, None)
                outcome = Outcome.DONE
            refusal = outcome and outcome != Outcome.BUSY and self._refusal(call, outcome)
        except BaseException as error:
            raise self._break(call, error) from None
        finally:
            call.owner = None
        self._spare.append(call)
        if refusal:
            raise refusal
        return not outcome

    def submit(self, operation: Operation, timeout: float, wait: bool) -> Work:
        """With `wait`, the collective has ended on return, or raises."""
        work = operation.work
        self.require_open(operation.description, wait)
        call = operation.prepare(self, timeout)
        direct = wait and not operation.in_background
        if direct and self.run(call.request, call.packed, call.places, operation, None):
            operation.finish(self)
            work.finish()
            return work
        work.hurry = self.finish_up_to
        self._background[call.native] = call, operation
        if (outcome := self._queue.submit(call.native)) != Outcome.DONE:
            del self._background[call.native]
            raise self._refusal(call, outcome)
        if wait:
            work.wait()
        return work

    def require_open(self, description: str, wait: bool) -> None:
        if self._closed or self._broken:
            raise self._gone(description)
        if wait:
            self._require_free_thread(description)

    def reserve(self, call: Call, gpu: torch.device | None, fill: Callable[[Buffer], None]) -> None:
        """Give a call its shared memory, pinned for that GPU, and have it start to `fill` that."""
        if (outcome := self._queue.reserve(call.native)) != Outcome.DONE:
            raise self._refusal(call, outcome)
        try:
            buffer = Buffer(call)
            if gpu is not None and (memory := buffer.pin()) and gpus.pin(gpu, *memory):
                self._pinned[memory[0]] = gpu
            fill(buffer)
        except BaseException:
            self._queue.release(call.native)
            raise

    def interrupt(self, cause: str) -> None:
        """This rank cannot go on: hang up, and fail the collectives that have no answer yet."""
        self._connection.interrupt(cause)
        self._queue.stop()

    def watch(self) -> None:
        """For those who wait on Gloo or NCCL: raise if that would be waiting for ever."""
        if self._broken is not None:
            raise Failure(self._broken)
        self._connection.listen()
        if self._connection.death:
            self._died_at = self._died_at or time.monotonic()
            if time.monotonic() - self._died_at > _GRACE_SECONDS:
                raise Failure(str(self._connection.ended))

    def explain(self, error: Exception) -> Exception:
        """Gloo knows only that a connection broke. The agent soon knows whose, and why."""
        deadline = time.monotonic() + 1.0
        while self._connection.listen() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        ended = self._connection.ended
        return error if ended is None else Failure(f"{ended} (Gloo says: {error})")

    def close(self, patience: float | None) -> None:
        """Wait that long for pending collectives, then leave the group."""
        if self._closed:
            return
        self._closed = True
        if not (idle := self.await_idle(patience)):
            self._connection.interrupt("this rank is exiting")
        self._queue.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        for address, gpu in self._pinned.items():
            gpus.unpin(gpu, address)
        self._queue.close()
        if idle and not self._connection.death:
            self._connection.say_goodbye()
        self._connection.close()
        self.counters.alive = False

    def _await(self, call: Call, outcome: int, operation: Operation | None) -> None:
        """Until the agent has answered. Raises Failure."""
        connection, queue, silence = self._connection, self._queue, Silence()
        while outcome != Outcome.DONE:
            if outcome == Outcome.STOPPED:
                raise Failure(connection.ended or "the process group was destroyed")
            if outcome == Outcome.PROGRESS and operation is not None:
                operation.progress(call.native.finished)
            elif connection.listen() is not None:
                queue.stop()
            elif complaint := silence.complaint(queue.pulses()):
                self.interrupt(complaint)
            outcome = queue.wait(call.native)

    def await_idle(self, patience: float | None) -> bool:
        me, start = threading.get_ident(), time.monotonic()
        while True:
            pending = [
                call
                for call in self._direct
                if call.owner is not None
                and call.native.submitted
                and self._is_pending(call, mine=call.native.thread == me)
            ]
            pending += [
                call for call, _ in list(self._background.values()) if call.native.submitted
            ]
            if not pending:
                return True
            if patience is not None and time.monotonic() - start >= patience:
                return False
            if self._connection.listen() is not None:
                self._queue.stop()
            if me != self._thread.ident:
                time.sleep(0.002)
            elif not (self._thread.in_callbacks and self._background and self._finish_next()):
                return False

    def _is_pending(self, call: Call, mine: bool) -> bool:
        """A signal handler may be closing the group above a call that its own thread must end."""
        if mine:
            return self._queue.wait(call.native) == Outcome.WAITING
        return not call.native.answered or bool(call.native.stretch)

    def _serve(self) -> None:
        while self._finish_next() or not self._queue.stopped():
            self._queue.discard_idle(IDLE_SECONDS)

    def _finish_next(self) -> bool:
        """Take the oldest background operation to its end. False if none came for a while."""
        nested, self._thread.in_callbacks = self._thread.in_callbacks, False
        try:
            if not (native := self._queue.next(IDLE_SECONDS)):
                return False
            call, operation = self._background[native]
            failure = self._carry(call, operation)
            self._queue.release(native)  # so that its place is free once its work has ended
            operation.work.settle(failure)
            self._queue.finish(native)
            del self._background[native]
            self._thread.in_callbacks = True
            operation.work.announce()
            return True
        finally:
            self._thread.in_callbacks = nested

    def _carry(self, call: Call, operation: Operation) -> BaseException | None:
        try:
            if self._broken is not None:
                raise Failure(self._broken)
            self._await(call, self._queue.wait(call.native), operation)
            operation.finish(self)
        except BaseException as error:
            # Any other exception after the answer is Gloo refusing the call, on every rank alike.
            harmless = call.native.answered and not isinstance(error, Failure)
            return error if harmless else self._break(call, error)
        return None

    def finish_up_to(self, work: Work, must: bool) -> None:
        """A future's callback runs on the channel's thread, and may wait for a later operation."""
        if must:
            self._require_free_thread("a collective's work")
        if threading.current_thread() is self._thread and self._thread.in_callbacks:
            while not work.settled:
                self._finish_next()

    def _require_free_thread(self, description: str) -> None:
        thread = threading.current_thread()
        if isinstance(thread, HelperThread) and not thread.in_callbacks:
            raise Failure(
                f"{description} cannot be waited for here: a finalizer has called it on one of the "
                "threads that carry collectives; pass async_op=True, and wait elsewhere"
            )

    def _gone(self, description: str) -> Failure:
        cause = self._broken or self._connection.ended or "the process group was destroyed"
        return Failure(f"{unmarked(description)} failed: {cause}")

    def _refusal(self, call: Call, outcome: int) -> Failure:
        """For a call that was not submitted. Unless the group has ended, it may be repeated."""
        if outcome == Outcome.STOPPED:
            return self._gone(call.request.description)
        if outcome == Outcome.TOO_MANY:
            cause = f"{MOST_TENSORS} tensors are in flight already, which is the limit"
        else:
            cause = f"there is no shared memory for it ({os.strerror(call.native.error)})"
        return Failure(
            f"{call.request.description} was refused: {cause}; wait for earlier collectives, "
            "which go on, and call it again"
        )

    def _break(self, call: Call, error: BaseException) -> BaseException:
        """No collective can follow this one. Return what to raise."""
        # A Failure while this group has not ended is another's, raised by a signal handler.
        if not isinstance(error, Failure) or self._connection.ended is None:
            self.interrupt("this rank was interrupted")  # so that C lets go of the tensor
            self._broken = self._connection.ended
            return error
        self._queue.stop()
        self._broken = self._broken or str(error)
        description, number = unmarked(call.request.description), call.native.number
        return Failure(f"{description}, collective #{number}, failed: {error}")


def causes() -> list[str]:
    """Why this process's groups have failed."""
    return [channel.cause for channel in list(_channels) if channel.cause]


def _forget_after_fork() -> None:
    """A child that kept the socket open would hide its parent's death from the agent."""
    for channel in _channels:
        channel._closed = True
        channel._connection.ended = "a forked process cannot use its parent's process group"
        channel._connection.close()
        channel._queue.abandon()


os.register_at_fork(after_in_child=_forget_after_fork)

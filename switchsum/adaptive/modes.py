"""Which path each step takes, agreed between the ranks.

On the synchronous paths every step opens with a vote, which runs beside the forward pass and is
acted on a step later. A rank is *working* until it runs out of data. After that it keeps voting,
and sends zeros for gradients.

Gossip has no votes until its end, the *resync*, where the ranks average their state. A rank that
has run out of data waits there, until the others have too or the job returns to the switch.
"""

from __future__ import annotations

import logging
import math
from typing import cast

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hostagent.ipc.signals import Word
from switchsum import compat, settings
from switchsum.adaptive import rates
from switchsum.adaptive.client import GossipClient
from switchsum.adaptive.phase import GossipPhase
from switchsum.adaptive.replica import Weights
from switchsum.adaptive.steps import Pass, Steps
from switchsum.adaptive.sync import StateSync
from switchsum.adaptive.vote import Outcome, Vote
from switchsum.backend.group import ProcessGroupSwitchsum

log = logging.getLogger("switchsum")

_STEP = "a step of AdaptiveDataParallel, or the end of its join()"
_RESYNC = "the end of AdaptiveDataParallel's join(), or its return to the switch"


class ModeController:
    """Moves one model between synchronous steps and gossip, at the same step on every rank."""

    def __init__(self, ddp: DistributedDataParallel, optimizer: Optimizer, fallback: str) -> None:
        self.group = cast(ProcessGroupSwitchsum, ddp.process_group)
        self._ddp, self._weights = ddp, Weights(ddp.module)
        self.steps = Steps(self._weights.parameters, optimizer, self._stepping, self._stepped)
        self._sync = StateSync(self.group, self._weights, self.steps)
        forced = settings.forced_path()
        may_gossip = (forced or fallback) == "gossip" and self.group.size() > 1
        self._client = GossipClient(self.group, self._weights.capacity()) if may_gossip else None
        self._phase: GossipPhase | None = None
        self._vote: Vote | None = None  # of the last synchronous step
        self.gossiping = False
        self._set_gossiping(self._cast_vote(_STEP, True).wait().no_switch)

    def before_forward(self) -> None:
        match self.steps.open():
            case Pass.FIRST:
                self._open_step(working=True)
                self.steps.start_clock()
            case Pass.REPEATED if self._phase is None:
                self._open_synchronous(working=True)

    def finish(self) -> None:
        """Take part until every rank has run out of data, and leave all with the same model."""
        if self.steps.close() and self._phase is None:
            compat.shadow_backward(self._ddp)  # the others may have finished this rank's last step
        while self._open_step(working=False):
            compat.shadow_backward(self._ddp)
        self._vote = None
        self._finish_at_shutdown(False)

    def _open_step(self, working: bool) -> bool:
        """Settle the next step's path. Return whether any rank takes that step."""
        while True:
            if self._phase is not None:
                if working and not self._resync_is_due():
                    return True
                if not self._resync(self._phase, working):
                    return False
                continue
            last = (self._vote or self._cast_vote(_STEP, working)).wait()
            self._finish_at_shutdown(last.finished)
            if last.working and not last.no_switch:
                self._set_gossiping(False)
            if working and last.no_switch:
                outcome = self._cast_vote(_STEP, working, leaving=True).wait()
            elif (opened := self._open_synchronous(working)) is None or not opened.leaving:
                return opened is None or opened.working
            else:
                outcome = opened
            self._catch_up(outcome)
            self._set_gossiping(True)
            self._begin_gossip()

    def _open_synchronous(self, working: bool) -> Outcome | None:
        """Vote, and copy the buffers as DDP does. None if the vote was left to run on."""
        self._vote = self._cast_vote(_STEP, working)
        if working and not self._weights.buffers():
            return None
        outcome = self._vote.wait()
        if not outcome.leaving and (outcome.working or not self._catch_up(outcome)):
            self._sync.copy_buffers(outcome.leader)
        return outcome

    def _catch_up(self, outcome: Outcome) -> bool:
        """Give the ranks that have missed steps the state of one that has not, if there are any."""
        if behind := self._on_any_rank(_STEP, self.steps.count < outcome.steps):
            self._sync.follow(outcome.leader)
            self.steps.count = outcome.steps
        return behind

    def _begin_gossip(self) -> None:
        assert self._client is not None
        self._report_progress()
        compat.reset_reducer(self._ddp)  # DDP's reducer may still expect a backward pass
        self._phase, self._vote = GossipPhase(self.group, self._client, self._weights), None
        self._finish_at_shutdown(True)
        self._cast_vote(f"the start of gossip over {self._phase.count} values", True).wait()

    def _report_progress(self) -> None:
        assert self._client is not None
        status, steps = self._client.copy.status, self.steps
        status.step, status.stepped_at = steps.count, steps.opened_at
        status.step_seconds = steps.step_seconds()

    def _resync_is_due(self) -> bool:
        assert self._client is not None
        self._report_progress()
        return self._client.wait_for_resync(self.steps.count)

    def _resync(self, phase: GossipPhase, working: bool) -> bool:
        """End the phase together with the other ranks. Return whether any is still working."""
        assert self._client is not None
        if not working:
            self._client.send(Word.FINISHED)
        # Slower ranks may train for long yet. The coordinator notices one that is stuck.
        self._cast_vote(_RESYNC, working, timeout=math.inf).wait()
        phase.pause()
        self._cast_vote(_RESYNC, working).wait()  # after this, no exchange is under way anywhere
        phase.end()
        self._phase = None
        compat.reset_reducer(self._ddp)  # forget which weights gossip's backward passes used
        # The votes above have tried the switch, so a rank on the peer path could not use it.
        failed = self._on_any_rank(_RESYNC, self.group.counters.path != "switch")
        outcome = (vote := self._cast_vote(_RESYNC, working)).wait()
        if outcome.working and (failed or outcome.no_switch):
            self._begin_gossip()
            return True
        self._sync.average(outcome.leader, gradients=outcome.working and outcome.pending)
        self.steps.count, self._vote = outcome.steps, vote
        if outcome.working:
            self._set_gossiping(False)
        self.group.counters.distance = 0.0
        return outcome.working

    def _stepping(self) -> None:
        if self._phase is None and self._vote is not None:
            rates.adopt(self.steps.optimizers[0], self._vote.rates, self._vote.wait().rates)

    def _stepped(self) -> None:
        if self._phase is not None:
            self._phase.stepped()

    def _cast_vote(
        self, description: str, working: bool, leaving: bool = False, timeout: float = 0.0
    ) -> Vote:
        return Vote(
            self.group,
            description,
            timeout or self.group.timeout,
            self.steps.count,
            working,
            rates.read(self.steps.optimizers[0]),
            no_switch=self._client is not None and not self._client.copy.status.leased,
            leaving=leaving,
            pending=self.steps.pending,
        )

    def _on_any_rank(self, description: str, flag: bool) -> bool:
        flags = torch.tensor([flag], device="cpu")
        self.group.maximum(f"{description}, part 2", flags, self.group.timeout, wait=True).wait()
        return bool(flags)

    def _finish_at_shutdown(self, needed: bool) -> None:
        """Set whether `destroy_process_group` calls `finish`, which other ranks may wait for."""
        hooks = self.group.before_shutdown
        if needed != (self.finish in hooks):
            (hooks.append if needed else hooks.remove)(self.finish)

    def _set_gossiping(self, gossiping: bool) -> None:
        if gossiping == self.gossiping or self._client is None:
            return
        why, counters = self._client.request(Word.PATH, gossiping), self.group.counters
        self.gossiping = counters.gossiping = gossiping
        self._weights.freeze_masks(gossiping)
        if self.group.rank() > 0:
            return
        if gossiping:
            log.warning("switchsum: the job gossips after step %d: %s", self.steps.count, why)
        else:
            log.warning(
                "switchsum: the job sums on the switch after step %d: it has leases again; "
                "the copies were %.2f%% apart",
                self.steps.count,
                100 * self._client.copy.status.distance,
            )

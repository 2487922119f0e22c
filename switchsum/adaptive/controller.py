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
import weakref
from typing import cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hostagent.ipc.signals import Word
from switchsum import compat, settings
from switchsum.adaptive import obstacles, rates
from switchsum.adaptive.graphs import Graphs
from switchsum.adaptive.modes.client import GossipClient
from switchsum.adaptive.modes.phase import GossipPhase
from switchsum.adaptive.state.sync import StateSync
from switchsum.adaptive.state.weights import Weights
from switchsum.adaptive.steps import Pass, Steps
from switchsum.adaptive.vote import Outcome, Vote
from switchsum.backend.group import ProcessGroupSwitchsum
from switchsum.optimizers import held_by

log = logging.getLogger("switchsum")

_STEP = "a training step that may gossip, or the end of the model's join()"
_RESYNC = "the end of gossip, at the end of training or of join(), or to return to the switch"
_BARRIER = "barrier() during gossip"
_SKIPPED = (
    "switchsum: a barrier() did not average the ranks' copies, because a backward pass may still "
    "need the weights; to have one model there, first delete the model's outputs and the loss"
)
_MOST_BARRIERS = 8  # after consecutive steps; averaging that often costs more than summing
_STEPS_TO_FIND_OPTIMIZER = 100


class ModeController:
    """Moves one model between synchronous steps and gossip, at the same step on every rank."""

    def __init__(
        self, ddp: DistributedDataParallel, optimizer: Optimizer | None, fallback: str
    ) -> None:
        self.group = cast(ProcessGroupSwitchsum, ddp.process_group)
        self._ddp = cast(DistributedDataParallel, weakref.proxy(ddp))  # which holds this
        self._weights = Weights(ddp.module, with_buffers=bool(ddp.broadcast_buffers))
        self.steps = Steps(self._weights.parameters, optimizer, self._stepping, self._stepped)
        self._sync = StateSync(self.group, self._weights, self.steps)
        self._reference, self._kept = weakref.ref(ddp), cast(object, None)
        self._phase: GossipPhase | None = None
        self._vote: Vote | None = None  # of the last synchronous step
        self._resync_next = False  # at the next step, whatever the coordinator says
        self._trained = True  # since the copies were last averaged
        self._barriers = 0, 0  # the step of the last one that averaged, and how many in a row did
        self._obstacle = ""
        self.gossiping = self.in_forward = self._skipped_barrier = False
        self.graphs = Graphs()  # of the forward passes during gossip
        may_gossip = (settings.forced_path() or fallback) == "gossip" and self.group.size() > 1
        self._client = GossipClient(self.group, self._weights.capacity()) if may_gossip else None
        self._refuse(obstacles.in_layers(ddp.module))
        self._set_gossiping(self._cast_vote(_STEP, True).wait().no_switch)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the model gets a controller of its own, at its first step."""
        return type(None), ()

    @property
    def in_phase(self) -> bool:
        """Whether the ranks' copies may differ."""
        return self._phase is not None

    def trains(self, module: nn.Module) -> bool:
        return not self._weights.reduced.isdisjoint(map(id, module.parameters()))

    @compat.hide_from_compiler
    def before_forward(self, syncing: bool) -> None:
        match self.steps.open():
            case Pass.FIRST:
                self._look_for_obstacles()
                self._open_step(working=True)
                self.steps.start_clock()
            case Pass.REPEATED if self._phase is None:
                self._open_synchronous(working=True)
        self.steps.syncing, self._trained = syncing, True

    @compat.hide_from_compiler
    @torch.inference_mode(False)
    def finish(self) -> None:
        """Take part until every rank has run out of data, and leave all with the same model."""
        if self.steps.close() and self._phase is None:
            compat.shadow_backward(self._ddp)  # the others may have finished this rank's last step
        while self._open_step(working=False):
            compat.shadow_backward(self._ddp)
        self._vote = None
        self._finish_at_shutdown(False)

    @compat.hide_from_compiler
    @torch.inference_mode(False)
    def average(self) -> None:
        """In gossip: give all ranks the same model now, and gossip on. Every rank calls it."""
        assert self._phase is not None
        # The script may be in the middle of a step, so a return has to wait for the next.
        _, returns = self._resync(self._phase, working=True, insist=True)
        self._begin_gossip()
        self._resync_next = returns

    def at_barrier(self) -> None:
        """Average, unless a backward pass still needs the weights."""
        assert self._phase is not None
        if self._on_any_rank(_BARRIER, self.in_forward or bool(self.graphs)):
            if self.group.rank() == 0 and not self._skipped_barrier:
                log.warning(_SKIPPED)
            self._skipped_barrier = True
            return
        if not self._on_any_rank(_BARRIER, self._trained or self._phase.overwritten()):
            return
        self.average()
        last, count = self._barriers
        self._barriers = self.steps.count, count + 1 if self.steps.count <= last + 1 else 1
        if self._barriers[1] >= _MOST_BARRIERS:
            self._refuse(obstacles.BARRIERS)

    def retire(self, why: str) -> None:
        """Leave all ranks with the same model, for DDP to go on alone."""
        self._refuse(why)
        if self._phase is not None:
            self.finish()
        self._set_gossiping(False)
        self._finish_at_shutdown(False)

    def _look_for_obstacles(self) -> None:
        if compat.has_comm_hook(self._ddp):
            self._refuse(obstacles.HOOK)
        elif self.steps.sharded:
            self._refuse(obstacles.SHARDED_OPTIMIZER)
        elif self.steps.count == _STEPS_TO_FIND_OPTIMIZER and not self.steps.optimizers:
            self._refuse(obstacles.NO_OPTIMIZER, for_good=False)

    def _refuse(self, why: str, for_good: bool = True) -> None:
        if why and self._client is not None and not self._obstacle:
            obstacles.say(why, self.group.rank())
            if for_good:
                self._obstacle, self._resync_next = why, self._phase is not None

    def _open_step(self, working: bool) -> bool:
        """Settle the next step's path. Return whether any rank takes that step."""
        while True:
            if self._phase is not None:
                insist = working and self._weights.changed(caches=False)
                if working and not (insist or self._resync_next or self._resync_is_due()):
                    return True
                others, returns = self._resync(self._phase, working, insist)
                if not others:
                    return False
                if not returns:
                    self._begin_gossip()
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
        changed = working and self._weights.changed()
        self._vote = self._cast_vote(_STEP, working, changed=changed)
        if working and not changed and not self._weights.buffers():
            return None
        outcome = self._vote.wait()
        if outcome.changed:
            self._agree_on_structure(outcome.leader)
        if not outcome.leaving and (outcome.working or not self._catch_up(outcome)):
            self._sync.copy_buffers(outcome.leader)
        return outcome

    def _catch_up(self, outcome: Outcome) -> bool:
        """Give the ranks that have missed steps the state of one that has not, if there are any."""
        self._agree_on_structure(outcome.leader)
        if behind := self._on_any_rank(_STEP, self.steps.count < outcome.steps):
            self._sync.follow(outcome.leader)
            self.steps.count = outcome.steps
        return behind

    def _agree_on_structure(self, leader: int) -> None:
        if self._on_any_rank(_STEP, self._weights.changed()) and self._sync.agree_on_structure(
            leader
        ):
            self._rebuild_reducer()

    def _rebuild_reducer(self) -> None:
        named, reduced = self._weights.named, self._weights.reduced
        compat.rebuild_reducer(self._ddp, {n: p for n, p in named.items() if id(p) in reduced})

    def _begin_gossip(self) -> None:
        assert self._client is not None
        if (needed := self._weights.capacity()) > len(self._client.copy.values):
            self._client = GossipClient(self.group, needed)
            self._client.request(Word.PATH, True)
        self._weights.freeze_masks(True)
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

    def _resync(self, phase: GossipPhase, working: bool, insist: bool) -> tuple[bool, bool]:
        """End the phase together with the other ranks. Return whether any is still working, and
        whether they can sum from here on. If not, they average only if one should `insist`."""
        assert self._client is not None
        if not working:
            self._client.send(Word.FINISHED)
        # Slower ranks may train for long yet. The coordinator notices one that is stuck.
        self._cast_vote(_RESYNC, working, timeout=0.0 if working else math.inf).wait()
        phase.pause()
        self._cast_vote(_RESYNC, working).wait()  # after this, no exchange is under way anywhere
        self._trained |= phase.overwritten()
        phase.end()
        self._phase, self._resync_next = None, False
        # The votes above have tried the switch, so a rank on the peer path could not use it.
        failed = self._on_any_rank(
            _RESYNC, self.group.counters.path != "switch" and self._may_gossip()
        )
        outcome = (vote := self._cast_vote(_RESYNC, working, changed=insist)).wait()
        returns = not (failed or outcome.no_switch)
        if outcome.working and not (returns or outcome.changed):
            return True, False
        if outcome.working or outcome.trained:
            self._agree_on_structure(outcome.leader)
        if outcome.trained:
            self._sync.average(outcome.leader, gradients=outcome.working and outcome.pending)
        if self._ddp.static_graph:  # its reducer has counted gossip's backward passes
            self._rebuild_reducer()
        compat.reset_reducer(self._ddp)  # forget which weights those used
        self.steps.count, self._vote, self._trained = outcome.steps, vote, False
        self.group.counters.distance = 0.0
        return outcome.working, returns

    def _stepping(self, optimizer: Optimizer) -> None:
        if (
            self._phase is None
            and self._vote is not None
            and [optimizer] == self.steps.optimizers[:1]
        ):
            rates.adopt(optimizer, self._vote.rates, self._vote.wait().rates)

    def _stepped(self, optimizer: Optimizer, first: bool) -> None:
        self._trained = True
        if self._phase is not None:
            self._phase.stepped(held_by(optimizer), first)

    def _cast_vote(
        self,
        description: str,
        working: bool,
        leaving: bool = False,
        timeout: float = 0.0,
        changed: bool = False,
    ) -> Vote:
        return Vote(
            self.group,
            description,
            timeout or self.group.timeout,
            self.steps.count,
            working,
            rates.read(self.steps.optimizers[0] if self.steps.optimizers else None),
            no_switch=self._may_gossip()
            and self._client is not None
            and not self._client.copy.status.leased,
            leaving=leaving,
            pending=self.steps.pending,
            changed=changed,
            trained=self._trained,
        )

    def _may_gossip(self) -> bool:
        """Only an optimizer's steps reach the shared copy, so one has to be found first."""
        return bool(self.steps.optimizers) and not self._obstacle

    def _on_any_rank(self, description: str, flag: bool) -> bool:
        flags = torch.tensor([flag], device="cpu")
        self.group.maximum(f"{description}, part 2", flags, self.group.timeout, wait=True).wait()
        return bool(flags)

    def _finish_at_shutdown(self, needed: bool) -> None:
        """Set whether `destroy_process_group` calls `finish`, which other ranks may wait for."""
        hooks, self._kept = self.group.before_shutdown, self._reference() if needed else None
        if needed != (self.finish in hooks):
            (hooks.append if needed else hooks.remove)(self.finish)

    def _set_gossiping(self, gossiping: bool) -> None:
        if gossiping == self.gossiping or self._client is None:
            return
        why, counters = self._client.request(Word.PATH, gossiping), self.group.counters
        self.gossiping = counters.gossiping = gossiping
        self._weights.freeze_masks(gossiping)
        if self.group.rank() > 0 or self._obstacle:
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

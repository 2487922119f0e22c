"""Each rank trains its own copy, and the agents average pairs of copies.

Gossip has no votes until the end of a *phase*, the *resync*, where the ranks average their state. A
rank that has run out of data waits there, until all have or the job returns to the switch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from hostagent.ipc.signals import Ending, Word
from switchsum import compat
from switchsum.adaptive import obstacles
from switchsum.adaptive.modes import Next
from switchsum.adaptive.modes.client import GossipClient
from switchsum.adaptive.modes.exchanges import Exchanges
from switchsum.adaptive.modes.training import Training
from switchsum.adaptive.modes.view import View
from switchsum.adaptive.state.replica import Replica, values_needed
from switchsum.optimizers import held_by

_RESYNC = "the end of gossip, at the end of training or of join(), or to return to the switch"
_BARRIER = "barrier() during gossip"


class Gossip:
    def __init__(self, training: Training) -> None:
        self._training = training
        self._returns = False  # at the next step, whatever the coordinator says
        self._ending = Ending.DATA
        training.announce(gossiping=True)
        self._begin()

    def open_step(self, working: bool) -> Next:
        training = self._training
        if working:
            self._view.before_pass()
        insist = working and training.weights.changed(caches=False)
        due = insist or self._returns or training.obstacle
        if working and not (due or self._resync_is_due()):
            return Next.STEP
        with self._view.keeping_writes():
            others, returns = self._resync(working, insist)
            if others and not returns:
                self._begin()
                return Next.GOSSIP
        training.returned_at = training.steps.count
        return Next.SYNCHRONOUS if others else Next.END

    def further_pass(self, repeated: bool) -> None:
        if not self._training.steps.in_optimizer:  # which writes the weights between its passes
            self._view.before_pass()

    def forward(self, ddp: Any, stock: Callable[..., Any], inputs: Any, keywords: Any) -> Any:
        # Lightning reads this in a backward pass of the script's own, and would have it summed.
        syncing, ddp.require_backward_grad_sync = ddp.require_backward_grad_sync, False
        try:
            self._view.follow(output := compat.forward_alone(ddp, *inputs, **keywords))
            return output
        finally:
            ddp.require_backward_grad_sync = syncing

    compat.hide_from_compiler(forward, with_callees=False)

    def abandon_step(self) -> None:
        pass

    def stepping(self, optimizer: Optimizer) -> None:
        self._view.before_update()

    def stepped(self, optimizer: Optimizer, first: bool) -> None:
        self._exchanges.stepped(held := held_by(optimizer), first)
        self._view.after_update(held)

    def show(self) -> None:
        self._view.show()

    def saving_optimizer(self) -> None:
        if self._view.all_save_optimizers():
            self.unite(at_barrier=False)

    def unite(self, at_barrier: bool) -> None:
        training, view = self._training, self._view
        if at_barrier and training.highest(_BARRIER, view.graph_is_open()):
            return view.show()
        if at_barrier and not training.highest(_BARRIER, training.trained):
            return
        training.count_stop(obstacles.BARRIERS if at_barrier else obstacles.LOOKS)
        with view.keeping_writes():
            # The script may be in the middle of a step, so a return has to wait for the next.
            _, self._returns = self._resync(working=True, insist=True)
            self._begin()

    def stop(self, strict: bool) -> None:
        self._ending = Ending.LAST_STEP if strict else Ending.DATA
        self._report_progress()
        if strict:
            self._client.send(Word.FINISHED, self._ending)
        self._view.show()  # the resync will not come if another rank just exits

    def exit(self) -> None:
        self._training.group.connection.defer_goodbye()
        self._client.finish_at_exit()

    def _begin(self) -> None:
        training, weights = self._training, self._training.weights
        assert training.client is not None
        if (needed := values_needed(weights)) > len(training.client.copy.values):
            training.client = GossipClient(training.group, needed)
            training.client.request(Word.PATH, True)
        self._client = client = training.client
        weights.freeze_masks(True)
        self._report_progress()
        compat.reset_reducer(training.ddp)  # DDP's reducer may still expect a backward pass
        replica = Replica(weights, client.copy)
        self._view = View(training, client, replica)
        self._exchanges = Exchanges(training.group, client, replica)
        training.last_vote = None
        training.finish_at_shutdown(True)
        training.vote(f"the start of gossip over {replica.count} values", True).wait()

    def _report_progress(self) -> None:
        status, steps = self._client.copy.status, self._training.steps
        status.step, status.stepped_at = steps.done, steps.opened_at
        status.step_seconds = steps.step_seconds()

    def _resync_is_due(self) -> bool:
        self._report_progress()
        return self._client.wait_for_resync(self._training.steps.count)

    def _resync(self, working: bool, insist: bool) -> tuple[bool, bool]:
        """End the phase together with the other ranks. Return whether any is still working, and
        whether they can sum from here on. If not, they average only if one should `insist`."""
        training, group = self._training, self._training.group
        if not working:
            self._report_progress()
            self._client.send(Word.FINISHED, self._ending)
        # Slower ranks may train for long yet. The coordinator notices one that is stuck.
        training.vote(_RESYNC, working, timeout=0.0 if working else math.inf).wait()
        self._exchanges.pause()
        # After this, no exchange is under way anywhere.
        if objection := training.highest(_RESYNC, training.objection):
            training.refuse(obstacles.VOTED[objection - 1])
        self._view.close()
        self._exchanges.end(set(map(id, training.weights.parameters)))
        # The votes above have tried the switch, so a rank on the peer path could not use it.
        failed = training.highest(
            _RESYNC, group.counters.path != "switch" and training.may_gossip()
        )
        outcome = (vote := training.vote(_RESYNC, working, changed=insist)).wait()
        returns = not (failed or outcome.no_switch)
        if outcome.working and not (returns or outcome.changed):
            return True, False
        if outcome.working or outcome.trained:
            training.agree_on_structure(outcome.leader)
        if outcome.trained:
            training.sync.average(outcome.leader, gradients=outcome.working and outcome.pending)
        if training.ddp.static_graph:  # its reducer has counted gossip's backward passes
            training.rebuild_reducer()
        compat.reset_reducer(training.ddp)  # forget which weights those used
        training.steps.count, training.last_vote, training.trained = outcome.steps, vote, False
        group.counters.distance = 0.0
        return outcome.working, returns

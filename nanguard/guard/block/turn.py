"""What one thread does in a block, from the first forward pass of an update to its step."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ...base import listeners
from ...base.errors import warn_safely
from ...base.failures import pass_on_signals, problem_of
from ...training import discovery
from ...training.model_state import Snapshot
from ...training.values import bad_tally, is_bad
from ..incidents.incident import Incident
from ..state import Running
from .call import BlockCall
from .following import Following
from .members import Team
from .passes import Passes


class Turn(listeners.Listener):
    """It is a guarded call, which ``end`` is told to finish once the last optimizer has stepped."""

    def __init__(self, team: Team, end: Callable[[Turn, bool], None], *, records: bool) -> None:
        self.team, self.optimizers = team, team.train.optimizers
        self._end, self._records, self._adapter = end, records, team.train.adapter
        self._counts = team.state.reporter.counts
        self.running, self.passes = Running(), Passes(self._adapter, copies=team.copies())
        self.thread = threading.get_ident()
        self.stepped: set[int] = set()
        self.has_backward = self.is_counted = self.was_heard = False
        self.is_training = False
        """A module has run in training mode, and so may have written its buffers."""
        self._cleared: set[int] = set()
        self.is_spent = False
        """Some optimizer has stepped, so a further pass belongs to the next update."""
        self.incidents_before = self._counts.incidents
        self._first_node, self._was_judged = self._adapter.next_node(), False

    def begin(self, buffers: Snapshot | None, following: Following) -> None:
        state, train, running = self.team.state, self.team.train, self.running
        last = self.team.last_stepped
        record = self.team.records[id(last)]
        number = self._counts.steps - self.is_counted
        self.call = call = state.new_call(BlockCall, running, number, record, train)
        call.snapshot = buffers or train.snapshot()
        call.attach(self.passes, following.what_next)
        call.witness = following.witness(running, train, number)
        state.start(running, record, call, self.team.plan)
        call.loss = running.step.loss
        listeners.listen(running, self)

    def carry_on(self, other: Turn) -> None:
        """From the middle of a turn of a smaller team."""
        self.passes = self.call.passes = other.passes
        self.has_backward, self.was_heard = other.has_backward, other.was_heard
        self.is_training = other.is_training
        self.call.recording, self._first_node = other.call.recording, other._first_node
        earlier = {slot.identity(): (slot, copy) for slot, copy in other.call.snapshot.buffers}
        buffers = self.call.snapshot.buffers
        buffers[:] = [earlier.get(slot.identity(), (slot, copy)) for slot, copy in buffers]
        self.running.step.take_over(other.call.loss, other.call.scalers)
        self.call.loss = other.call.loss

    def is_idle(self) -> bool:
        """It has heard only forward passes in evaluation mode."""
        return self.was_heard and not (self.is_training or self.has_backward or self.stepped)

    def goes_on_to(self, optimizer: Any) -> bool:
        """Whether a pass, or else this optimizer's step, plainly belongs to this turn."""
        return not self.is_spent and (optimizer is None or id(optimizer) in self.team.known)

    def record(self, module: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        self._start_afresh_if_judged()
        if not self._records:
            return None
        try:
            forward = self.passes.add_forward(module, args, kwargs)
        except Exception as error:  # As inside a torch.func transform, or a graph's capture.
            pass_on_signals(error)
            self.passes.is_whole, forward = False, None
        self.call.recording = self.call.recording or forward
        return None if forward is None else forward.returned

    def step_requested(self, optimizer: Any, *, has_closure: bool) -> None:
        """Skips in a row are counted for each optimizer, or a GAN's good half would hide them."""
        if not self.stepped:
            step, record = self.running.step, self.team.records[id(optimizer)]
            step.function = record
            if step.state.in_a_row != record.in_a_row:
                step.state = step.state._replace(in_a_row=record.in_a_row)
            self.team.last_stepped = optimizer
        self.stepped.add(id(optimizer))
        self.team.known.add(id(optimizer))
        self._count()

    def before_backward(self, losses: Sequence[Any]) -> None:
        self._start_afresh_if_judged()
        self.has_backward, self._cleared = True, set()
        if self._records and losses:
            try:
                self.passes.add_backward(losses, is_bad=self.call.loss.is_known_bad)
            except Exception as error:
                pass_on_signals(error)
                warn_safely(f"the autograd graph could not be kept: {problem_of(error)}")

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        self._count()
        self.is_spent = True

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        self._was_judged = True
        return True

    def step_ended(self, optimizer: Any, error: BaseException | None) -> None:
        self.is_spent = True
        if isinstance(error, Exception):
            self.running.step.crashed(error)
        if error is not None or self.stepped == self.team.ids or self.team.state.watch.due:
            self._end(self, error is None)

    def cleared(self, owner: Any) -> None:
        """Once all gradients are gone, the program has given those passes up, as SAM does."""
        if not self.has_backward or self.stepped or self.is_spent:
            return
        self._cleared |= self._optimizers_of(owner)
        if self._cleared == self.team.ids:
            self.has_backward = False
            try:
                if self._is_alone():
                    self.running.step.abandon()
            finally:
                if self._counts.incidents > self.incidents_before:
                    self._end(self, False)

    def finish(self) -> None:
        if self.stepped or (self.has_backward and not self.is_spent and self._is_alone()):
            self.team.state.finish(self.running, None, has_result=False)

    def close(self) -> None:
        if self._counts.incidents > self.incidents_before and not self.call.is_late:
            self._count()
        self.team.saw(self.passes.forwards)
        if self.stepped and len(self.optimizers) > 1:
            self.team.plan.stepped_together(frozenset(self.stepped))
        self.running.is_over = True
        self.running.close()

    def stopped(self, error: BaseException | None, variables: Iterable[Any]) -> Incident | None:
        """The block is ending with no step for these passes. A bad loss may be why.

        An incident is given back unless it has been added to the error.
        """
        step, loss = self.running.step, self.call.loss
        bad = loss.value if error is not None and loss.is_bad else None
        if bad is None and self.passes.awaits_backward and (self.is_training or error):
            bad = next(filter(self._is_bad_loss, variables), None)
            if bad is not None and self._records:
                self.passes.add_backward([bad], is_bad=True, is_here=False)
            elif bad is None:
                results = (each.result for each in self.passes.forwards[-1:])
                bad = next((x for x in results if x is not None and _has_nan(x)), None)
        if bad is not None:
            return step.stopped(error, bad)
        if isinstance(error, Exception):
            step.crashed(error)
        return None

    def _is_alone(self) -> bool:
        """Other ranks need not have taken a pass that leads to no step, so there can be no vote."""
        return not self.team.state.reporter.ranks.are_several()

    def _optimizers_of(self, owner: Any) -> set[int]:
        adapter = self._adapter
        if not isinstance(owner, adapter.model):
            return {id(adapter.inner(owner))} & self.team.ids
        held = discovery.tensors_in(adapter, owner)
        return {id(x) for x in self.optimizers if held.issuperset(map(id, adapter.parameters(x)))}

    def _is_bad_loss(self, value: Any) -> bool:
        adapter = self._adapter
        if not (issubclass(type(value), adapter.tensor) and adapter.needs_gradient(value)):
            return False
        # One from an earlier step has been dealt with.
        node = adapter.node_of(value)
        is_new = node is not None and node >= self._first_node
        return (is_new or not self._first_node) and math.prod(value.shape) == 1 and is_bad(value)

    def _count(self) -> None:
        if not self.is_counted:
            self.is_counted = True
            self._counts.steps += 1

    def _start_afresh_if_judged(self) -> None:
        """A closure is called again, on weights that have moved."""
        if self._was_judged:
            self._was_judged, self.call.recording = False, None
            self.passes = self.call.passes = Passes(self._adapter, copies=self.passes.copies)


def _has_nan(result: Any) -> bool:
    """Only NaN, since a model may return Inf on purpose."""
    return bool((tally := bad_tally(result)) and tally.nan)

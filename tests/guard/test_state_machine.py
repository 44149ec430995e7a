"""Any sequence of calls leaves the weights of an unguarded twin that left out the bad updates."""

import contextlib

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import nanguard as ng
from support.training import assert_same, batch, interrupted_at, is_finite, patched, start, state

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

POISONS = {"none": {}, "loss": {"shift": -100.0}, "gradient": {"slope": 0.0}}
poisons = st.sampled_from(["none", *POISONS])


class Run:
    """One model or two, each with its optimizer. Only the last model is ever poisoned."""

    def __init__(self, count):
        self.models, self.optimizers = zip(*(start() for _ in range(count)), strict=True)
        for model in self.models:
            model.drop.eval()

    def clear(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def trained(self):
        pairs = zip(self.models, self.optimizers, strict=True)
        return [[[p.detach().clone() for p in m.parameters()], state(o)] for m, o in pairs]


class GuardAndTwin(RuleBasedStateMachine):
    @initialize(
        action=st.sampled_from(["skip", "skip", "raise"]),
        shape=st.sampled_from(["one", "together", "in turns", "outside"]),
        scaled=st.booleans(),
        replay=st.booleans(),
    )
    def make(self, action, shape, scaled, replay):
        self.action, self.shape, self.scaled = action, shape, scaled
        self.run, self.twin = (Run(1 + (shape in ("together", "in turns"))) for _ in range(2))
        self.unpatched = patched(*self.run.optimizers)
        options = {"on_nonfinite": action, "replay": replay, "max_consecutive": 1000}
        self.guard = ng.Guard(self.run.models, self.run.optimizers, **options)
        self.guarded, self.seed = self.guard(self.step), 0
        self.start_again()

    def start_again(self):
        """As a person does who runs the loop again. A scale of 2**n changes no bit of an update."""
        self.scaler = torch.amp.GradScaler("cpu", 2.0**16, enabled=self.scaled)
        self.run.clear(), self.twin.clear()
        self.lost = set()

    def step(self, x, poison, is_last, error=None):
        models, optimizers = self.run.models, self.run.optimizers
        for model, optimizer in zip(models, optimizers, strict=True):
            self.scaler.scale(model(x, **POISONS[poison] if model is models[-1] else {})).backward()
            if error:
                raise error
            if is_last and self.shape == "in turns":
                self.scaler.step(optimizer)
        if is_last and self.shape != "outside":
            self.update(() if self.shape == "in turns" else optimizers)

    def update(self, optimizers):
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.run.clear()

    def next_batch(self):
        self.seed += 1
        return batch(self.seed)

    def follow(self, x, updated):
        for model in self.twin.models:
            model(x).backward()
        for number in updated:
            self.twin.optimizers[number].step()

    @rule(poison=poisons, is_last=st.booleans())
    def call(self, poison, is_last):
        x, everyone = self.next_batch(), set(range(len(self.run.models)))
        # A scaler deals with bad gradients by itself, and what is lost already is not looked at.
        is_incident = poison == "loss" or (poison == "gradient" and not (self.scaled or self.lost))
        raises = is_incident and self.action == "raise"
        total, before = self.guard.state_dict()["total"], state(*self.run.models)
        with pytest.raises(ng.NonFiniteError) if raises else contextlib.nullcontext():
            self.guarded(x, poison, is_last)
        assert self.guard.state_dict()["total"] == total + is_incident
        if is_incident:
            assert_same(state(*self.run.models), before)
            if finding := self.guard.incidents[-1].finding:
                assert finding.op == {"loss": "log", "gradient": "sqrt"}[poison]
        if raises:
            return self.start_again()
        if is_last and self.shape == "outside":
            self.update(self.run.optimizers)
        self.lost |= everyone if is_incident else {max(everyone)} if poison != "none" else set()
        self.follow(x, everyone - self.lost if is_last else ())
        if is_last:
            self.twin.clear()
            self.lost = set()

    @rule(poison=poisons, error=st.sampled_from([KeyError("x"), ValueError("x"), SystemExit(1)]))
    def program_raises(self, poison, error):
        with pytest.raises(type(error)):
            self.guarded(self.next_batch(), poison, True, type(error)(*error.args))
        self.start_again()

    @rule(poison=poisons, nth=st.integers(0, 300) | st.integers(0, 6000))
    def interrupt(self, poison, nth):
        """Each good update may have been made, or not. A bad one never."""
        x, before = self.next_batch(), self.run.trained()
        with contextlib.suppress(ng.NonFiniteError), interrupted_at(nth):
            self.guarded(x, poison, True)
        pairs = enumerate(zip(before, self.run.trained(), strict=True))
        updated = {n for n, (old, new) in pairs if not torch.equal(old[0][0], new[0][0])}
        assert not updated & self.lost
        assert poison == "none" or len(before) - 1 not in updated
        self.follow(x, updated)
        self.start_again()

    @rule()
    def give_up_the_update(self):
        self.start_again()

    @invariant()
    def is_as_the_twin(self):
        assert_same(self.run.trained(), self.twin.trained())
        assert all(map(is_finite, self.run.models))
        assert self.lost or patched(*self.run.optimizers) == self.unpatched

    def teardown(self):
        if hasattr(self, "run"):
            self.run.clear()


TestGuardAndTwin = GuardAndTwin.TestCase
# Shrinking a failure would take many minutes.
TestGuardAndTwin.settings = settings(phases=["generate"], max_examples=120, stateful_step_count=14)

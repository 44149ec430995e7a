"""What one rank can see of a failed step. Explaining is optional, so nothing here raises."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from ...base import patching
from ...base.failures import pass_on_signals, problem_of
from ...base.stack import Site
from ...checks import scan
from ...report import Report
from ...training import batches
from ...training.adapter import TrainingAdapter
from ...training.model_state import ModelState
from ...training.state import Damage, TrainState
from ...training.values import Named
from ..replay import Call, Outcome, not_replayed

T = TypeVar("T")
_BAD_ARGUMENT = 4
_GONE = "the gradients and buffers"


class Evidence(NamedTuple):
    report: Report
    fingerprint: Hashable = None
    obstacle: str = ""
    """Why there can be no replay, as a sentence."""
    suspicion: int = 0
    """How likely it is that the fault began on this rank."""
    is_worth_a_replay: bool = False
    """Even if it is a repeat: it is being traced anyway, or its rows could be found."""

    def has_bad_argument(self) -> bool:
        return self.suspicion >= _BAD_ARGUMENT

    def report_with(self, outcome: Outcome) -> Report:
        if outcome.figures is None or not (outcome.finding or outcome.figures.bad):
            return self.report
        return _joined(self.report, outcome.figures)

    def signature(self) -> Hashable:
        kinds = [(name, not s.num_nan, not s.num_inf) for name, s in self.report.bad.items()]
        return hash((self.fingerprint, *kinds))


class Loss:
    """A call's last loss, or the first that was bad."""

    def __init__(self, train: TrainState[Any], *, is_suspect: bool) -> None:
        """If it ``is_suspect`` it is worth a wait, to tell its fault from the last by its graph."""
        self._train, self._is_suspect = train, is_suspect
        self.value: Any = None
        self.unread: list[Any] = []
        """Copies of those on a device, to be checked with the gradients and spare a wait."""
        self.is_known_bad = self._is_scaled = False
        self._fingerprint: Hashable = None

    @property
    def is_bad(self) -> bool:
        unread, self.unread = self.unread, []
        for loss in unread:  # Their graphs have been freed, so there is no fingerprint.
            if not self.is_known_bad and not self._train.are_finite([loss]):
                self.value, self.is_known_bad = loss, True
        return self.is_known_bad

    def see(self, losses: Sequence[Any], *, scaled: bool = False) -> None:
        for loss in self.counted(losses, scaled=scaled):
            self.add(loss)

    def counted(self, losses: Sequence[Any], *, scaled: bool) -> Sequence[Any]:
        """Once a scaler has had the loss, a backward pass's is scaled, and does not count."""
        self._is_scaled |= scaled
        return losses if scaled or not self._is_scaled else ()

    def add(self, loss: Any, *, is_finite: bool = False) -> None:
        """It need not be looked at if the caller has read it, and it ``is_finite``."""
        if self.is_known_bad:
            return
        self.value, adapter = loss, self._train.adapter
        if is_finite:
            return
        is_far = adapter and isinstance(loss, adapter.tensor) and not adapter.is_on_host(loss)
        if adapter and is_far and not self._is_suspect:
            self.unread.append(adapter.copy(loss))
        elif not self._train.are_finite([loss]):  # Now, while the graph holds its tensors.
            self._fingerprint, self.is_known_bad = self.fingerprint(), True
            self.value = self._ask(lambda adapter: adapter.copy(self.value), loss)

    def drop_graph(self) -> None:
        if not self.is_known_bad:
            self.value = None

    def fingerprint(self) -> Hashable:
        if self.is_known_bad:
            return self._fingerprint
        return self._ask(lambda adapter: adapter.fingerprint(self.value), None)

    def _ask(self, question: Callable[[TrainingAdapter], T], otherwise: T) -> T:
        adapter = self._train.adapter
        try:
            if adapter is not None and isinstance(self.value, adapter.tensor):
                return question(adapter)
        except Exception as error:
            pass_on_signals(error)
        return otherwise


def gather(call: Call, loss: Loss, tensors: Callable[[], Named], damage: Damage) -> Evidence:
    _cache_no_imports(call)
    try:
        arguments = call.arguments()
        given = {name: arguments[name] for name in call.bad_arguments()}
        own = {"loss": loss.value} if loss.is_bad else {}
        report = scan(given | own | (damage.tensors or {}) | tensors())
        obstacle = not_replayed(damage.obstacle) or call.obstacle()
        is_worth_it = call.is_traced or _has_rows(call)
    except Exception as error:
        return _failed(error)
    suspicion = _BAD_ARGUMENT * bool(given) + 2 * loss.is_bad + bool(report.bad)
    if call.is_late:
        report = _joined(report, None)
    return Evidence(report, loss.fingerprint(), obstacle, suspicion, is_worth_it)


def _has_rows(call: Call) -> bool:
    parts = call.parts() if call.batches else ()
    return any(batches.matching(call.batches, each.recording) for each in parts)


def of_nothing() -> Report:
    """For a step that is known only to have failed."""
    return _joined(scan({}), None)


def _joined(report: Report, figures: Report | None) -> Report:
    """``figures`` are a replay's, of the tensors that were gone when the verdict was read."""
    unread = {name: why for name, why in report.unread.items() if name != _GONE}
    if figures is None:
        unread[_GONE] = "with sync=False, they have been overwritten when the verdict is read"
    parts = [report] if figures is None else [report, figures]
    tensors = {name: each for part in parts for name, each in part.items()}
    bad = [name for part in parts for name in part.bad]
    return Report(tensors, bad, unread=unread, notes=report.notes)


def of_crash(
    call: Call, loss: Loss, error: BaseException | None
) -> tuple[Evidence | None, Outcome]:
    """The program may have met a bad value before the guard did, and raised or left."""
    _cache_no_imports(call)
    from ...tracing.crashes import COMPLAINTS, is_about_bad_values

    if isinstance(error, COMPLAINTS) or (call.is_implicit and loss.is_bad):
        train = call.train
        evidence = gather(call, loss, lambda: train.gradients(train.optimizers), Damage())
        says_so = isinstance(error, Exception) and is_about_bad_values(error)
        if (evidence.suspicion > 1 or says_so) and not evidence.obstacle:
            return evidence, call.replay(1)
    return None, Outcome(None)


def of_update(call: Call, optimizer: Any, site: Site | None) -> tuple[Evidence, Outcome]:
    _cache_no_imports(call)
    from . import optimizer_faults

    assert isinstance(call.train, ModelState)
    try:
        found = optimizer_faults.explain(call.train, optimizer, call.step, site)
    except Exception as error:
        return _failed(error), Outcome(None)
    report, finding = found or (scan({}), None)
    return Evidence(report, suspicion=found is not None), Outcome(finding)


def _cache_no_imports(call: Call) -> None:
    """A first incident imports much. On a full disk, Python leaves half a .pyc, and later fails."""
    patching.replace(call.undo, sys, "dont_write_bytecode", True)


def _failed(error: Exception) -> Evidence:
    pass_on_signals(error)
    reason = f"looking at its tensors raised {problem_of(error)}"
    report = Report({}, [], unread={"the step": reason}, notes={})
    return Evidence(report, obstacle=not_replayed(reason), suspicion=1)

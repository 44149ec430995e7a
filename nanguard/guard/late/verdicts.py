"""One call's verdicts while they are on the device, and the updates that depend on them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.errors import warn_safely
from ...base.failures import optional
from ...base.patching import Undo
from ...base.stack import Site
from ...training import adapter as adapters
from ...training.adapter import TrainingAdapter
from ...training.flags import Flag, Flags
from ...training.scalers import ScalerAdapter
from ..pending import PendingUpdate


class Gauge(NamedTuple):
    """What goes into the run's history."""

    optimizer: Any
    rates: tuple[float, ...]
    count_of_numbers: int
    vector: Any


class Check(NamedTuple):
    is_bad: Flag
    overflows: Flag
    stop: int | None
    """The number of the step at which it was made."""
    gauge: Gauge | None
    site: Site | None = None
    """For a check after an update, where the optimizer was called."""


class Verdicts:
    """It holds no model and no guard, since hooks may hold it for as long as a program runs."""

    def __init__(self, flags: Flags, *, protects: bool) -> None:
        self._flags, self.protects = flags, protects
        self.checks: list[Check] = []
        self.has_failed: Flag = None
        """Whether any check before an update has. Every later update of the call is skipped."""
        self.backs_off: Flag = None
        self.is_cleared = False
        """Since the call, the program has taken or given up the update that it gathered for."""
        self._armed: dict[int, tuple[Undo, ScalerAdapter | None]] = {}
        self._cleanups: list[tuple[int, Callable[[], None]]] = []
        """Each with the number of the check that its step followed."""
        self._read: Callable[[], list[float]] | None = None

    def add(self, check: Check, backs_off: Flag) -> None:
        is_first = self.has_failed is None
        self.has_failed = check.is_bad if is_first else check.is_bad | self.has_failed
        self.backs_off = backs_off
        self.checks.append(check._replace(is_bad=self.has_failed))

    def arm(self, optimizer: Any, scaler: ScalerAdapter | None) -> None:
        """Has it leave out its next update, if a check has failed."""
        self.disarm([optimizer])
        if self.protects:
            undo, _ = self._armed[id(optimizer)] = Undo(), scaler
            cleanup = self._flags.skip_if(undo, self.has_failed, optimizer, scaler, self._stepped)
            self._cleanups.append((len(self.checks) - 1, cleanup))

    def after_step(self, optimizer: Any) -> None:
        _, scaler = self._armed.get(id(optimizer), (None, None))
        self.disarm([optimizer])
        if scaler is not None:  # Bad batches would otherwise wear the scale down to nothing.
            scaler.forgo_if(self.has_failed, optimizer, backs_off=self.backs_off)

    def disarm(self, optimizers: Sequence[Any]) -> None:
        for key in self._armed.keys() & set(map(id, optimizers)):
            self._armed[key][0].close()
            del self._armed[key]

    def _stepped(self) -> None:
        self.is_cleared |= self.is_sent()

    def send(self, step: int) -> None:
        """To the host, at the end of the call."""
        flags = [flag for each in self.checks for flag in (each.is_bad, each.overflows)]
        vectors = [each.gauge.vector for each in self.checks if each.gauge]
        self._read = read = self._flags.fetch([*flags, *vectors])
        self.farewell = weakref.finalize(self, _tell_if_bad, read, len(flags), step)

    def is_sent(self) -> bool:
        return self._read is not None

    def read(self) -> list[Check]:
        """With numbers for tensors. It waits for the call's own work on the device."""
        assert self._read is not None
        values = iter(self._read())
        checks = [x._replace(is_bad=next(values), overflows=next(values)) for x in self.checks]
        for place, check in enumerate(checks):
            if (gauge := check.gauge) is not None:
                vector = list(itertools.islice(values, len(gauge.vector)))
                checks[place] = check._replace(gauge=gauge._replace(vector=vector))
        return checks

    def clean_up(self, checks: Sequence[Check]) -> None:
        """After the steps that were skipped."""
        while self._cleanups:
            number, cleanup = self._cleanups.pop()
            if checks[number].is_bad:
                cleanup()


class UnreadUpdate(PendingUpdate):
    """For a step outside the guarded function, when only the device knows whether to drop it."""

    def __init__(
        self, adapter: TrainingAdapter, optimizers: Sequence[Any], verdicts: Verdicts
    ) -> None:
        super().__init__(adapter, optimizers, drops=False)
        self._verdicts, self._all = verdicts, optimizers

    def start(self) -> None:
        """They are armed now, for a step that has begun already and had the call as its closure."""
        super().start()
        for optimizer in self.optimizers:
            self._verdicts.arm(optimizer, None)

    def end(self) -> None:
        self._verdicts.is_cleared |= self.is_settled
        self._verdicts.disarm(self._all)
        super().end()

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        if scaler is not None and optimizer in self.optimizers:
            self._verdicts.arm(optimizer, adapters.scaler(scaler))
        return super().allows_step(optimizer, scaler)

    def step_taken(self, optimizer: Any) -> None:
        self._verdicts.after_step(optimizer)

    def cleared(self, owner: Any) -> None:
        waiting = self.optimizers
        super().cleared(owner)
        self._verdicts.disarm([each for each in waiting if each not in self.optimizers])


def _tell_if_bad(read: Callable[[], list[float]], count: int, step: int) -> None:
    with optional(f"the verdict on step {step} could not be read"):
        if any(read()[:count:2]):
            warn_safely(
                f"step {step}, the guard's last, had NaN or Inf. With sync=False, read "
                "guard.incidents after the last step to learn why"
            )

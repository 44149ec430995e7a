"""What a guard keeps from one call to the next, and how a call is begun and ended."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base import patching, ranks
from ..report import NonFiniteError
from ..scaling.rule import require_count
from ..training import constants, events
from ..training.constants import StateConstants
from ..training.model_state import Subject
from ..training.recording import Recording
from ..training.scalers import Scaler
from . import layers
from .incidents.reporter import Inquiry
from .step import Call

ACTIONS = ("raise", "skip", "warn")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Settings:
    on_nonfinite: str = "raise"
    replay: bool = True
    max_consecutive: int = 10
    dump_dir: PathLike | None = None
    log: PathLike | None = None
    log_every: int = 100
    group: Any = None

    def __post_init__(self) -> None:
        if self.on_nonfinite not in ACTIONS:
            raise ValueError(
                f"on_nonfinite cannot be {self.on_nonfinite!r}; choose from: {', '.join(ACTIONS)}"
            )
        if not isinstance(self.replay, bool):
            raise TypeError(f"replay must be True or False, not {self.replay!r}")
        require_count("max_consecutive", self.max_consecutive, 1)
        require_count("log_every", self.log_every, 1)
        ranks.validate(self.group)
        for name, path in ("dump_dir", self.dump_dir), ("log", self.log):
            if path is not None and not isinstance(path, (str, os.PathLike)):
                raise TypeError(f"{name} must be a path, not {path!r}")


@dataclass
class Streak:
    """Of one guarded function, since a GAN's good steps must not hide its other half's bad ones."""

    in_a_row: int = 0
    takes_steps: bool = False
    last_result: Any = None
    """Of a step that returns its state."""
    constants: StateConstants = field(default_factory=StateConstants)


class Keeper:
    def __init__(
        self, subject: Subject, settings: Settings, scalers: Sequence[Scaler] = ()
    ) -> None:
        self.subject, self._settings, self.scalers = subject, settings, scalers
        self.action, self.replays = settings.on_nonfinite, settings.replay
        self.max_consecutive = settings.max_consecutive
        self.why_no_replay = "The step was not replayed, since replay is off."
        self.inquiry = Inquiry(
            settings.group,
            alone=not subject.optimizers and settings.group is None,
            dump_dir=_writable(settings.dump_dir, "dump_dir", is_folder=True),
            log=_writable(settings.log, "log", is_folder=False),
        )
        self.total = 0
        self.excused: set[Hashable] = set()
        self.is_spoiled = False
        """A call that only accumulated has tripped, and the step that it was for is yet to come."""
        self.is_ruined = False
        """The weights are known to be bad."""
        self.interleaves: bool | None = None if len(subject.optimizers) > 1 else False
        """Whether a backward pass follows a step within one call. ``None`` until that is known."""
        self.has_stepped_outside = self._copies_all = False
        self.call: Call | None = None
        self._last_logged: int | None = None
        self._entered: list[Any] = []
        kit = subject.kit
        self._gates = [events.Gate(kit, o, self._listener) for o in subject.optimizers if kit]
        self._listening = [kit.ears.find_scalers()] if kit and self._gates else []
        constants.note(subject.constants(), "when the guard was made")

    def begin(
        self,
        step: int,
        streak: Streak,
        function: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Call:
        """``function`` can run the call again. Whatever happens, ``end`` must follow."""
        subject, recording = self.subject, None
        subject.begin_step()
        if function is not None and (self.replays or self._settings.dump_dir or not subject.kit):
            recording = Recording(subject, function, args, kwargs, copy_all=self._copies_all)
            if subject.kit is None:
                streak.constants.begin(recording)
        call = Call(self, step, streak, recording)
        self.is_spoiled &= not self.has_stepped_outside
        self.has_stepped_outside = False
        self._leave()
        self._enter([call, *self._listening, *self._gates], with_clears=self.is_spoiled)
        is_due = step % self._settings.log_every == 0 and step != self._last_logged
        if self.inquiry.log is not None and is_due:
            self._last_logged, call.gradient_sizes = step, {}
            self._enter([undo := contextlib.ExitStack()])
            call.output_sizes = layers.Outputs(subject, undo).largest
            undo.callback(self._log, call)
        self.call = call
        return call

    def end(self, error: BaseException | None = None) -> None:
        if (call := self.call) is None:
            return
        try:
            if isinstance(error, NonFiniteError):  # As a scaler raises when it gives up.
                error.finding = error.finding or (call.incident.finding if call.incident else None)
            elif isinstance(error, Exception):
                call.crashed(error)
        finally:
            self.call = None
            self._leave()
            call.close(failed=error is not None)
        if self.interleaves is None and call.has_stepped_all():
            self.interleaves = False
        self._copies_all |= call.recording is not None and call.recording.lost_an_argument()
        if self.is_spoiled:  # The step may be taken outside the guarded function.
            self._enter(self._gates, with_clears=True)

    def release(self) -> None:
        """For the end of a run."""
        self._leave()
        self.is_spoiled = False

    def _enter(self, contexts: Sequence[Any], *, with_clears: bool = False) -> None:
        """By hand, because an ExitStack costs as much as checking a small model."""
        for context in contexts:
            context.__enter__()
            self._entered.append(context)
        if with_clears and (kit := self.subject.kit):
            self._enter([undo := contextlib.ExitStack()])
            clears = [(each, name) for each in self.subject.optimizers for name in kit.clears]
            for owner, name in [*clears, (kit.model, kit.model_clears)]:
                patching.replace(undo, owner, name, self._forgiving(getattr(owner, name)))

    def _leave(self) -> None:
        while self._entered:
            self._entered.pop().__exit__(None, None, None)

    def _forgiving(self, clear: Any) -> Any:
        """A program that clears the gradients has given up the spoiled step by itself."""

        @functools.wraps(clear)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self.is_spoiled &= events.is_replaying()
            return clear(*args, **kwargs)

        return wrapper

    def _listener(self) -> events.Listener | None:
        if self.call is None:
            return _Outside(self) if self.is_spoiled else None
        last = events.listeners()[-1:]
        return last[0] if last and last[0].is_replay else self.call

    def _log(self, call: Call) -> None:
        names = self.subject.names()
        weights = layers.by_layer((names[id(p)], p) for p in self.subject.all_parameters())
        sizes = {"outputs": call.output_sizes, "gradients": call.gradient_sizes, "weights": weights}
        self.inquiry.record("layers", step=call.step, **sizes)


class _Outside(events.Listener):
    """Drops the step that a spoiled call was gathering gradients for."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    def allows(self, optimizer: Any, scaler: Scaler | None) -> bool:
        self._keeper.has_stepped_outside = True
        return self._keeper.action != "skip"


def _writable(path: PathLike | None, name: str, *, is_folder: bool) -> Path | None:
    """A bad path is an error now, and not at the first incident."""
    if path is None:
        return None
    whole = Path(path).expanduser().absolute()
    nearest = next(each for each in (whole, *whole.parents) if each.exists())
    if nearest.is_dir() != (is_folder or nearest != whole):
        kind = "folder" if nearest.is_dir() else "file"
        raise ValueError(f"{name} cannot be {whole}: {nearest} is a {kind}")
    if not os.access(nearest, os.W_OK):
        raise PermissionError(f"{name} cannot be {whole}: {nearest} is not writable")
    return whole

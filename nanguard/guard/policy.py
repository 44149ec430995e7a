"""What a guard does about what it sees. It is pure: it touches no tensor and keeps no state.

``docs/architecture.md`` has the same table, with each stage's meaning.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import NamedTuple

from .settings import Settings


class _Named(enum.Enum):
    __hash__ = object.__hash__  # An Enum's own runs Python code, and these are keys at each step.


class Stage(_Named):
    """Of the update that is being made."""

    HEALTHY = enum.auto()
    OVERFLOWED = enum.auto()
    FAILED = enum.auto()
    RUINED = enum.auto()
    SPOILED = enum.auto()
    FAILED_AGAIN = enum.auto()
    DROPPED = enum.auto()


class Seen(_Named):
    FAULT = enum.auto()
    """A bad loss, gradient, buffer or result, before the update."""
    INCURABLE = enum.auto()
    """A fault, where skipping would leave bad state behind."""
    CRASH = enum.auto()
    """A fault on which the program raised by itself."""
    OVERFLOW = enum.auto()
    """Bad gradients that a scaler will deal with."""
    RUINOUS = enum.auto()
    """An update that is given up, though its values are finite."""
    STEP = enum.auto()
    """The program asks for the update."""
    SOUND_UPDATE = enum.auto()
    BAD_UPDATE = enum.auto()
    CLEAR = enum.auto()
    """The program clears the gradients."""
    PROGRESS = enum.auto()
    """The call is about to return, and has done what its function is for."""
    END = enum.auto()
    END_ACCUMULATING = enum.auto()
    """The call returns with gradients that wait for a later step."""


class Action(enum.Enum):
    """What comes of an incident."""

    WARN = enum.auto()
    SKIP = enum.auto()
    RAISE = enum.auto()
    GIVE_UP = enum.auto()
    """Raise, because too many steps in a row have been skipped."""
    ANNOTATE = enum.auto()
    """Add a note to the program's own error."""


class State(NamedTuple):
    stage: Stage = Stage.HEALTHY
    in_a_row: int = 0
    """The updates that this function has lost since it last made progress."""
    weights_are_bad: bool = False


class Decision(NamedTuple):
    state: State
    action: Action | None = None
    """``None`` if there is no incident."""
    is_repeat: bool = False
    """It is more of the last incident, whatever its signs."""


FAULTS = Seen.FAULT, Seen.INCURABLE, Seen.CRASH
_ENDS = Seen.END, Seen.END_ACCUMULATING
_ROWS: list[tuple[Stage, tuple[Seen, ...], Stage]] = [
    (Stage.HEALTHY, FAULTS, Stage.FAILED),
    (Stage.HEALTHY, (Seen.OVERFLOW,), Stage.OVERFLOWED),
    (Stage.HEALTHY, (Seen.BAD_UPDATE,), Stage.RUINED),
    (Stage.HEALTHY, (Seen.RUINOUS,), Stage.DROPPED),
    (Stage.OVERFLOWED, (Seen.RUINOUS,), Stage.DROPPED),
    (Stage.OVERFLOWED, FAULTS, Stage.FAILED),
    (Stage.OVERFLOWED, (Seen.BAD_UPDATE,), Stage.RUINED),
    (Stage.OVERFLOWED, _ENDS, Stage.HEALTHY),
    (Stage.FAILED, (Seen.END,), Stage.HEALTHY),
    (Stage.FAILED, (Seen.END_ACCUMULATING,), Stage.SPOILED),
    (Stage.RUINED, _ENDS, Stage.HEALTHY),
    (Stage.SPOILED, FAULTS, Stage.FAILED_AGAIN),
    (Stage.SPOILED, (Seen.STEP,), Stage.DROPPED),
    (Stage.SPOILED, (Seen.OVERFLOW,), Stage.OVERFLOWED),
    (Stage.SPOILED, (Seen.CLEAR,), Stage.HEALTHY),
    (Stage.FAILED_AGAIN, (Seen.STEP, Seen.OVERFLOW, Seen.CLEAR), Stage.FAILED),
    (Stage.FAILED_AGAIN, _ENDS, Stage.SPOILED),
    (Stage.DROPPED, FAULTS, Stage.FAILED),
    (Stage.DROPPED, _ENDS, Stage.HEALTHY),
]
TRANSITIONS = {(stage, seen): to for stage, all_seen, to in _ROWS for seen in all_seen}
"""Whatever is not here leaves the stage as it is."""

HAS_INCIDENT = Stage.FAILED, Stage.FAILED_AGAIN, Stage.RUINED
"""A call has one at most, so nothing more is checked."""
LOST_EARLIER = Stage.SPOILED, Stage.DROPPED
"""What is in the gradients has been reported and counted."""
GOING_WELL = Stage.HEALTHY, Stage.OVERFLOWED
_DROPPING = Stage.FAILED, Stage.FAILED_AGAIN, Stage.DROPPED


Decide = Callable[[State, Seen], Decision]


def for_guard(settings: Settings) -> Decide:
    return functools.partial(_decide, settings.on_nonfinite, settings.max_consecutive)


@functools.lru_cache(maxsize=1024)
def _decide(on_nonfinite: str, max_consecutive: int, state: State, seen: Seen) -> Decision:
    """A healthy step asks the same few questions each time, so the answers are kept."""
    return decide(Settings(on_nonfinite=on_nonfinite, max_consecutive=max_consecutive), state, seen)


def decide(settings: Settings, state: State, seen: Seen) -> Decision:
    stage, in_a_row, weights_are_bad = state
    if seen is Seen.BAD_UPDATE and weights_are_bad:
        return Decision(state)
    if seen is Seen.BAD_UPDATE or seen is Seen.SOUND_UPDATE:
        weights_are_bad = seen is Seen.BAD_UPDATE
    elif seen is Seen.PROGRESS and stage in GOING_WELL:
        in_a_row = 0
    after = TRANSITIONS.get((stage, seen), stage)
    if stage in HAS_INCIDENT or after not in HAS_INCIDENT:
        return Decision(State(after, in_a_row, weights_are_bad))

    is_new_loss = stage in GOING_WELL and seen is not Seen.CRASH
    action = _action(settings, seen, is_new_loss and in_a_row >= settings.max_consecutive)
    # Under "warn", what an earlier fault has damaged goes on failing.
    is_repeat = action is Action.WARN and seen is Seen.INCURABLE and in_a_row > 0
    return Decision(State(after, in_a_row + is_new_loss, weights_are_bad), action, is_repeat)


def drops(settings: Settings, state: State) -> bool:
    """Whether updates are refused, and the call is undone when it ends."""
    return state.stage in _DROPPING and settings.on_nonfinite != "warn"


def _action(settings: Settings, seen: Seen, is_one_too_many: bool) -> Action:
    if seen is Seen.CRASH:
        return Action.ANNOTATE
    if settings.on_nonfinite == "warn":
        return Action.WARN
    if settings.on_nonfinite == "raise" or seen is not Seen.FAULT:
        return Action.RAISE
    return Action.GIVE_UP if is_one_too_many else Action.SKIP

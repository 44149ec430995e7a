"""What the command says of all its processes, each thing once."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import IO

from ...report import NonFiniteError
from ...report import finding as findings
from ...report.events import LogFile
from ...report.finding import Finding
from ...report.render.display import show, write
from ...report.render.document import Document, Fields, Line
from ...tensors import frameworks
from ...tracing.causes import Code
from ...tracing.leads import place_of
from .notes import Kind, Notes
from .plan import Plan, identity

_NOT_GUARDED = (
    "saw no optimizer step, so nothing was guarded. --guard needs a torch or Paddle optimizer. "
    "For Keras, add nanguard.keras.NanGuardCallback; for another step, decorate it with a "
    "nanguard.Guard. To find a NaN's cause with no edit, leave out --guard"
)
_NOT_STEPPED = (
    "no finding. It saw no optimizer step of torch or Paddle, so no update was checked. If the "
    "script makes its own, pass the loss or the weights to nanguard.check"
)
_NOT_COUNTED = (
    "a trace does not count the steps of a plain JAX loop, so step 0 above may be any of them. To "
    "learn which, put @nanguard.Guard() on the step function"
)
_MOST_NAMED, _MOST_LEADS = 4, 3


class Closing:
    def __init__(self, plan: Plan, notes: Notes) -> None:
        self._plan, self._notes, self._top = plan, notes, plan.roots[0]
        self._shown: set[str] = set()

    def found(self, finding: Finding, *, goes_on: bool) -> None:
        """A child prints at once if the user will see it, since its parent may now hang."""
        is_child = not self._top.is_this_process()
        is_due = is_child and not _is_symptom(finding)
        stream = self._users_stream(prefers_errors=goes_on) if is_due else None
        is_shown = stream is not None or (goes_on and not is_child)  # Its trace has logged it.
        note = [finding.to_json(), is_shown]
        if self._notes.add(Kind.FINDING, _culprit(finding), note) and stream:
            _show(findings.describe(finding), stream)
        if not _is_symptom(finding):
            self._failed(finding.rank)

    def stopped(self, error: NonFiniteError, *, is_printed: bool = False) -> None:
        """By a guard, which raises the same error on every rank."""
        key = _culprit(error.finding) if error.finding else str(error)
        stream = None if is_printed else self._users_stream(prefers_errors=True)
        if self._notes.add(Kind.INCIDENT, key, [str(error), is_printed or bool(stream)]) and stream:
            _show(_as_written(str(error)), stream)
        self._failed(error.finding.rank if error.finding else frameworks.rank())

    def _failed(self, rank: int | None) -> None:
        name = f"process {os.getpid()}" if rank is None else f"rank {rank}"
        self._notes.add(Kind.FAILURE, "" if self._top.is_this_process() else name)

    def show_findings(self, *, is_last: bool = False) -> None:
        """One that only came from another rank is shown last, if no rank has named the culprit."""
        if self._notes.is_heard():
            return
        noted = self._notes.of(Kind.FINDING)
        every = {key: Finding.from_json(text) for key, (text, _) in noted.items()}
        culprits = [key for key, finding in every.items() if not _is_symptom(finding)]
        for key in culprits or ([*every][:1] if is_last else []):
            if not noted[key][1] and key not in self._shown:
                self._shown.add(key)
                stream = sys.stdout if self._plan.roots[-1].is_this_process() else sys.stderr
                _show(findings.describe(every[key]), stream)

    def finish(self) -> bool:
        """Whether a root must exit with 1, whatever its script's status."""
        notes = self._notes
        failures = notes.of(Kind.FAILURE)
        has_failed = bool(failures or notes.of(Kind.FINDING))
        fails = has_failed and self._plan.options.get("guard", "raise") == "raise"
        if notes.is_heard():
            return fails
        self.show_findings(is_last=True)
        for text, is_shown in notes.of(Kind.INCIDENT).values():
            if not is_shown:
                _show(_as_written(text), sys.stderr)
        if children := sorted(filter(None, failures)) if self._top.is_this_process() else []:
            more = len(children) - _MOST_NAMED
            names = ", ".join(children[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
            _say(f"a NaN or Inf was found in {names}")
        if not has_failed and (origins := notes.of(Kind.ORIGIN)):
            _show(_harmless(origins.values()), sys.stderr)
        for text in notes.of(Kind.REMARK):
            _say(text)
        if self._top.is_this_process():
            self._say_what_was_missed(has_failed=has_failed)
        return fails

    def _say_what_was_missed(self, *, has_failed: bool) -> None:
        notes, options = self._notes, self._plan.options
        has_stepped = has_failed or notes.of(Kind.STEP)
        if self._plan.is_guard:
            if not has_stepped:
                _say(_NOT_GUARDED)
            return
        if not notes.of(Kind.TRACED) and not has_failed:
            _say(
                "nothing was traced: no step in --steps was seen. In JAX and NumPy, none is counted"
            )
        if not has_stepped and notes.of(Kind.FRAMEWORK):
            _say(_NOT_STEPPED)
        is_uncounted = has_failed and not (notes.of(Kind.STEP) or notes.of(Kind.FRAMEWORK))
        if is_uncounted and sys.modules.get("jax"):
            _say(_NOT_COUNTED)
        if "log" in options and not notes.of(Kind.LOG):  # Or an earlier run would pass for this.
            is_json = os.environ.get("NANGUARD_FORMAT", "").strip().lower() != "paddle"
            log = LogFile(Path(options["log"]), frameworks.rank(), is_json=is_json)
            log.open()
            log.close()

    def _users_stream(self, *, prefers_errors: bool) -> IO[str] | None:
        """``None`` if the parent has captured both, and the command's root is to print instead."""
        if not self._notes.is_heard():
            return sys.stderr
        pairs = list(zip((sys.stdout, sys.stderr), self._top.streams, strict=True))
        for stream, wanted in reversed(pairs) if prefers_errors else pairs:
            with contextlib.suppress(AttributeError, OSError, ValueError):
                if identity(stream.fileno()) == wanted:
                    return stream
        return None


def _culprit(finding: Finding) -> str:
    place = finding.op, finding.phase, finding.module, finding.file, finding.line
    return str(place if finding.since is None else finding.since)


def _is_symptom(finding: Finding) -> bool:
    return finding.code == Code.OTHER_RANK


def _harmless(noted: Iterable[tuple[float, str]]) -> Document:
    """The likeliest to matter, of all the processes'."""
    places: dict[Hashable, Finding] = {}
    for _, text in sorted(noted, key=lambda each: -each[0]):
        origin = Finding.from_json(text)
        places.setdefault(place_of(origin), origin)
    document: Document = []
    for origin in [*places.values()][:_MOST_LEADS]:
        rank = "" if origin.rank is None else f" on rank {origin.rank}"
        note = f"Less likely to matter: {findings.origin_of(origin)}{rank}"
        if not document:
            note = f"nanguard: {findings.origin_of(origin)}{rank}, but was not seen to do harm. "
            note += "In case it did:"
        facts = [("inside", origin.inside), ("cause", origin.cause), ("try", origin.hint)]
        document += [Line(note, "dim"), Fields([fact for fact in facts if fact[1]])]
    more = "Others arose too. " if len(places) > _MOST_LEADS else ""
    advice = "To make a bad result fail the run, pass it to nanguard.check."
    return [*document, Line(more + advice, "dim")]


def _as_written(message: str) -> str:
    return f"nanguard: {message}\n"


def _say(text: str) -> None:
    _show([Line(f"nanguard: {text}")], sys.stderr)


def _show(document: Document | str, stream: IO[str] | None) -> None:
    """The script may have closed its streams, or their readers may have gone."""
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    for each in filter(None, (stream, sys.__stderr__)):
        with contextlib.suppress(OSError, ValueError):
            return write(document, each) if isinstance(document, str) else show(document, each)

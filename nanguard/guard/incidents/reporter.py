"""From a step that tripped to an incident, on one process or on all ranks together."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...base import ranks
from ...base.errors import warn
from ...report import Report
from ...report.events import LogFile
from ...report.log import log
from ...tensors import frameworks
from ...training.recording import Recording
from ..replay.replay import Outcome
from . import incident as incidents
from .incident import Incident
from .repeats import History

T = TypeVar("T")


class Evidence(NamedTuple):
    """What one rank sees without a replay."""

    report: Report
    fingerprint: Hashable = None
    obstacle: str = ""
    """Why there can be no replay, as a sentence."""
    suspicion: int = 0
    """How likely it is that the fault began on this rank."""

    def signature(self) -> Hashable:
        kinds = [(name, not s.num_nan, not s.num_inf) for name, s in self.report.bad.items()]
        return hash((self.fingerprint, *kinds))


class Inquiry:
    def __init__(self, group: Any, *, alone: bool, dump_dir: Path | None, log: Path | None) -> None:
        self.history = History()
        self._group, self._alone, self._dump_dir, self.log = group, alone, dump_dir, log
        self._file: LogFile | None = None

    def on_any_rank(self, flag: bool) -> bool:
        return ranks.on_any_rank(flag, self._group) if self.has_ranks() else flag

    def investigate(
        self,
        step: int,
        evidence: Evidence,
        replay: Callable[[], Outcome],
        recording: Recording | None,
        outcome: str,
        *,
        in_a_row: bool = False,
        is_sequel: bool = False,
        printed: bool,
    ) -> Incident:
        """All ranks replay or none does, since a step holds collectives."""
        seen = self.from_ranks(evidence)
        is_sequel = is_sequel and bool(self.history.incidents)  # A resumed run has none.
        # Hashes of names differ from one process to the next, so each rank works all of them out.
        signature = tuple(each.signature() for each in seen.values())
        is_exact = all(each.fingerprint is not None for each in seen.values())
        if is_sequel or self.history.knows(signature, is_exact=is_exact, in_a_row=in_a_row):
            report = max(seen.values(), key=lambda each: each.suspicion).report
            incident = Incident(step, report, None, outcome)
            return self._logged(self.history.repeat(None if is_sequel else signature, incident))

        obstacle = next(filter(None, (each.obstacle for each in seen.values())), "")
        outcomes = self.from_ranks(Outcome(None, obstacle) if obstacle else replay())
        rank = max(seen, key=lambda each: _guilt(seen[each], outcomes[each]))
        finding, note, _ = outcomes[rank]
        incident = Incident(step, seen[rank].report, finding, outcome, note, rank=rank)
        is_new, is_ours = self.history.is_new(signature, incident), rank == frameworks.rank()
        if is_new and is_ours and recording is not None:
            incident = self._dumped(incident, recording)
        incident = self.history.add(signature, incident)
        if is_new and is_ours and printed:
            log(incidents.describe(incident))
        return self._logged(incident)

    def from_ranks(self, value: T) -> dict[Any, T]:
        if self.has_ranks():
            return ranks.from_every_rank(value, self._group)
        return {frameworks.rank(): value}

    def record(self, kind: str, **fields: Any) -> None:
        """The file is not held open, so that a guard needs no closing."""
        if self.log is None:
            return
        # Only now, because the process group may start after the guard is made.
        self._file = self._file or LogFile(self.log, frameworks.rank())
        self._file.record(kind, **fields)
        self._file.close()

    def has_ranks(self) -> bool:
        return not self._alone and ranks.is_running()

    def _logged(self, incident: Incident) -> Incident:
        data = incidents.to_data(incident)
        self.record("incident", **(data | {"finding": None} if incident.count > 1 else data))
        return incident

    def _dumped(self, incident: Incident, recording: Recording) -> Incident:
        if self._dump_dir is None:
            return incident
        from . import dump

        try:
            return dataclasses.replace(
                incident, path=dump.save(self._dump_dir, incident, recording)
            )
        except OSError as error:  # A full disk must not end a run that the guard has just saved.
            warn(f"the incident could not be saved: {error}")
            return incident


def _guilt(evidence: Evidence, outcome: Outcome) -> tuple[bool, int, bool]:
    """To a healthy rank, the gradients that it is sent look like bad input."""
    from ...tracing.causes.rules import FORESEEN

    finding = outcome.finding
    is_own = finding is not None and finding.cause not in FORESEEN
    made_it = is_own and finding is not None and finding.phase != "input"
    return made_it, evidence.suspicion, is_own

"""What is done when a call trips: the evidence is gathered, and it is raised or let go on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..base.errors import quoted
from ..checks import scan
from ..training import returned_state
from ..training.adapter import Kit
from ..training.model_state import Named
from .incidents import optimizer_faults
from .incidents.incident import as_error
from .incidents.reporter import Evidence
from .replay.replay import Outcome

if TYPE_CHECKING:
    from .step import Call


def before_update(call: Call, tensors: Named, replay: Callable[[], Outcome]) -> None:
    keeper, subject, names = call.keeper, call.subject, call.subject.names()
    weights = {names[id(p)]: p for p in subject.bad_parameters(subject.all_parameters())}
    lasting = [*weights, *subject.bad_buffers(call.buffers.copies)]
    evidence = _evidence(call, {**weights, **tensors})
    if (
        subject.kit is None
        and call.recording
        and (name := returned_state.damaged_in_place(call.recording))
    ):
        lasting = [name]
        evidence = evidence._replace(obstacle=_not_replayed("it may have changed an object"))

    is_fatal = is_damaged = keeper.inquiry.on_any_rank(bool(lasting))
    is_new_skip = keeper.action == "skip" and not keeper.is_spoiled
    if is_damaged:
        where = quoted(lasting[0]) if lasting else "A weight on another rank"
        how = "not by the optimizer's step" if subject.optimizers else "the guard has no optimizer"
        outcome = f"{where} is bad already, and {how}, so skipping is no cure."
    elif is_new_skip and call.streak.in_a_row >= keeper.max_consecutive:
        is_fatal, count = True, call.streak.in_a_row
        outcome = f"The {count} steps before it were skipped, which is max_consecutive."
    else:
        try:
            outcome = _outcome(call)
        except returned_state.CannotSkip as reason:
            is_fatal, outcome = True, f"The step cannot be skipped, because {reason}."
    # Under "warn", what an earlier fault has damaged goes on tripping the guard.
    is_sequel = is_damaged and keeper.action == "warn" and bool(call.streak.in_a_row)
    _record(call, evidence, replay, outcome, is_fatal=is_fatal, is_sequel=is_sequel)


def after_update(call: Call, kit: Kit, optimizer: Any, *, is_here: bool) -> None:
    found = optimizer_faults.explain(call.subject, kit, optimizer, call.step) if is_here else None
    report, finding = found or (scan({}), None)
    outcome = "The update was applied, and skipping cannot undo it."
    evidence = Evidence(report, suspicion=is_here)
    _record(call, evidence, lambda: Outcome(finding), outcome, is_fatal=True)


def after_crash(call: Call, error: Exception) -> None:
    """The error stays the program's own. If a bad value is behind it, a note says which."""
    evidence = _evidence(call, call.subject.gradients(call.optimizers))
    replayed = Outcome(None) if evidence.obstacle else call.replay(1)
    if replayed.finding is not None:
        outcome = f"The program raised {type(error).__name__} by itself."
        call.is_dropped = call.keeper.action != "warn"
        call.keeper.total += 1
        call.incident = call.keeper.inquiry.investigate(
            call.step, evidence, lambda: replayed, call.recording, outcome, printed=False
        )
        error.add_note(f"\nnanguard: {call.incident}")


def _evidence(call: Call, tensors: Named) -> Evidence:
    kit, recording, fingerprint = call.subject.kit, call.recording, call.fingerprint
    given = call.bad_arguments()
    report = scan({**given, **({"loss": call.loss} if call.has_bad_loss else {}), **tensors})
    if kit and not call.has_bad_loss and isinstance(call.loss, kit.tensor):
        fingerprint = kit.fingerprint(call.loss)
    if recording is None or not call.keeper.replays:
        obstacle = call.keeper.why_no_replay
    else:
        obstacle = _not_replayed(recording.obstacle())
    suspicion = 4 * bool(given) + 2 * call.has_bad_loss + bool(report.bad)
    return Evidence(report, fingerprint, obstacle, suspicion)


def _not_replayed(reason: str) -> str:
    return reason and f"The step was not replayed, because {reason}."


def _outcome(call: Call) -> str:
    """For a step that returns its state, this also puts the old state in the result."""
    action = call.keeper.action
    if action == "warn":
        return "The step goes ahead, since on_nonfinite is 'warn'."
    if call.optimizers:
        if None in call.undos.values():
            return "An update from earlier in this call stands. No other was made."
        return f"{'The step was skipped. ' * (action == 'skip')}The weights were not updated."
    if action == "raise":
        return ""
    if call.subject.kit is None and call.recording is not None:
        call.result, has_state = returned_state.old_state(
            call.result, call.streak.last_result, call.recording
        )
        if has_state:
            return "The step was skipped, and its old state is kept."
    return "There is no update to drop, so the result is returned as it is."


def _record(
    call: Call,
    evidence: Evidence,
    replay: Callable[[], Outcome],
    outcome: str,
    *,
    is_fatal: bool,
    is_sequel: bool = False,
) -> None:
    keeper = call.keeper
    raises = keeper.action == "raise" or (is_fatal and keeper.action == "skip")
    call.incident = keeper.inquiry.investigate(
        call.step,
        evidence,
        replay,
        call.recording,
        outcome,
        in_a_row=bool(call.streak.in_a_row),
        is_sequel=is_sequel,
        printed=not raises,
    )
    call.streak.in_a_row += not keeper.is_spoiled  # Bad calls for one step lose one update.
    keeper.total += 1
    if raises:
        raise as_error(call.incident)

"""List the backends, with each one's state, instruction set and threads; or test one."""

from __future__ import annotations

import argparse

from ..devices import dispatch, registry
from ..devices.protocol import Backend
from ..report.render.display import show
from ..report.render.document import Document, Fields, Line, Row, Table, Tone
from .status import CLEAN, FAILED

_TONES: dict[str, Tone] = {"passed": "plain", "skipped": "dim", "FAILED": "bad"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--test", metavar="NAME", help="run the conformance suite on this backend")


def run(arguments: argparse.Namespace) -> int:
    if arguments.test is not None:
        return _test(registry.named(arguments.test, "--test"))
    rows, problems = [], []
    for entry in registry.entries():
        backend = entry.load()
        if backend is None:
            rows.append(Row((entry.name, entry.device or "-", "unavailable", "-", "-"), "dim"))
            problems.append((entry.name, entry.problem or ""))
            continue
        state = "in use" if backend is registry.backend_for(backend.device) else "available"
        try:
            details = str(backend.instruction_set()), str(backend.threads())
        except Exception as error:
            details = "-", "-"
            problems.append((entry.name, f"it could not describe itself: {error!r}"))
        if dispatch.has_overflow_flag(backend):
            state += ", with an overflow flag"
        rows.append(Row((entry.name, backend.device, state, *details)))
    document: Document = [Table(("backend", "device", "state", "instruction set", "threads"), rows)]
    if problems:
        document.append(Fields(problems))
    show(document)
    return CLEAN


def _test(backend: Backend) -> int:
    from ..testing import outcomes

    results = list(outcomes(backend))
    rows = [Row((name, state), _TONES[state]) for name, state, _ in results]
    document: Document = [Table(("case", "result"), rows)]
    if details := [(name, detail) for name, _, detail in results if detail]:
        document.append(Fields(details))
    counts = {state: sum(state == result[1] for result in results) for state in _TONES}
    totals = ", ".join(f"{count} {state.lower()}" for state, count in counts.items())
    document.append(Line(f"{backend.name}: {totals}", "bad" if counts["FAILED"] else "good"))
    show(document)
    return FAILED if counts["FAILED"] else CLEAN

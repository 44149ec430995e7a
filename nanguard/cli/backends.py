"""List the backends, with each one's state, instruction set and threads."""

from __future__ import annotations

import argparse

from .. import registry
from ..report.document import Document, Fields, Row, Table, show
from .status import CLEAN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    rows, problems = [], []
    for entry in registry.ENTRIES:
        backend = entry.load()
        if backend is None:
            rows.append(Row((entry.name, entry.device, "unavailable", "-", "-"), "dim"))
            problems.append((entry.name, entry.problem or ""))
        else:
            state = "in use" if backend is registry.backend_for(entry.device) else "available"
            details = backend.instruction_set(), backend.threads()
            rows.append(Row((entry.name, entry.device, state, *details)))
    document: Document = [Table(("backend", "device", "state", "instruction set", "threads"), rows)]
    if problems:
        document.append(Fields(problems, "Unavailable:"))
    show(document)
    return CLEAN

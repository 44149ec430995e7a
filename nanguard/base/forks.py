"""Makes ``fork`` wait for the imports that a first call starts.

A child inherits the lock of a module that another thread was importing, and would wait for it
for ever. Imports do not exclude each other here, as that could deadlock with those same locks.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

# The import may itself be waiting for the thread that forks.
_LONGEST_WAIT = 30

_gate = threading.Condition()
_importers: list[int] = []


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    with _gate:
        _importers.append(threading.get_ident())
    try:
        yield
    finally:
        with _gate:
            _importers.remove(threading.get_ident())
            _gate.notify_all()


def _before_fork() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: set(_importers) <= {threading.get_ident()}, _LONGEST_WAIT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_gate.release, after_in_child=_gate.release
    )

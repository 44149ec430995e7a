"""Keeps the cyclic garbage collector away while objects are made for each tensor of a file.

There may be millions, none of them garbage. Each full collection would visit them all again,
together with every object of the user's process.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_RARELY = 2_000_003
"""New objects between collections. It is no number that a user would choose."""
_usual = gc.get_threshold()[0]


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    global _usual
    if not 0 < (threshold := gc.get_threshold()[0]) < _RARELY:
        yield
        return
    _usual = threshold
    try:
        gc.set_threshold(_RARELY)
        yield
    finally:
        release()


def release() -> None:
    """Ends the holding back early. A threshold that the user has set in the meantime stays."""
    if gc.get_threshold()[0] == _RARELY:
        gc.set_threshold(_usual)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release)

"""Answers that stay on a device until they are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from .protocol import Verdict


class Deferred:
    """``found_inf`` of tensors on a device. Reading it as a bool waits for the device."""

    def __init__(self, parts: Iterable[Verdict]) -> None:
        self._parts = [each for part in parts for each in parts_of(part)]

    def __bool__(self) -> bool:
        self._parts = [bool(part) for part in self._parts]  # All, so that each lets go of tensors.
        return any(self._parts)

    def __or__(self, other: Verdict) -> Deferred:
        return Deferred([self, other])

    __ror__ = __or__

    def __eq__(self, other: object) -> bool:
        return bool(self) == (bool(other) if isinstance(other, Deferred) else other)

    def __hash__(self) -> int:
        return hash(bool(self))

    def __index__(self) -> int:
        return int(bool(self))

    def __add__(self, other: float) -> float:
        return bool(self) + other

    __radd__ = __add__

    def __repr__(self) -> str:
        return repr(bool(self))


def any_of(verdicts: list[Verdict]) -> Verdict:
    """A plain bool, unless there is a device to wait for."""
    return any(verdicts) if all(map(is_known, verdicts)) else Deferred(verdicts)


def is_known(verdict: Verdict) -> bool:
    return isinstance(verdict, (bool, np.bool_))


def parts_of(verdict: Verdict) -> Iterator[Verdict]:
    return iter(verdict._parts if isinstance(verdict, Deferred) else [verdict])

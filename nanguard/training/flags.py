"""Verdicts that a device acts on, before the host has read them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ..base.patching import Undo
from ..base.ranks import Ranks
from ..devices.protocol import Verdict
from .allowances import Allowance

Flag = Any
"""A boolean tensor with no axes. It takes ``|``, ``&`` and ``~``, and is a verdict itself."""


class Flags(ABC):
    """A framework's operations on them. None waits for a device."""

    @abstractmethod
    def of(self, verdict: Verdict, near: Any) -> Flag:
        """On the device of the tensor ``near``."""

    @abstractmethod
    def exceeds(self, tensor: Any, allowance: Allowance) -> Verdict: ...

    @abstractmethod
    def on_any_rank(self, flags: Sequence[Flag], group: Any) -> Sequence[Flag]:
        """One all-reduce. They come back on the host if that is where it ran."""

    @abstractmethod
    def peak(self, tensor: Any) -> Any:
        """Its largest magnitude."""

    @abstractmethod
    def gauge(
        self, verdict: Verdict, numbers: Sequence[Any], tensors: list[Any], near: Any, ranks: Ranks
    ) -> Any:
        """The vector that ``gauges.Sizes`` is read from. With several ranks it is agreed."""

    @abstractmethod
    def fetch(self, values: Sequence[Any]) -> Callable[[], list[float]]:
        """Starts to copy flags and vectors to the host, end to end.

        What it gives waits for that, and not for later work.
        """

    @abstractmethod
    def require_skipping(self, optimizer: Any) -> None:
        """Raises a ``ValueError`` unless it can leave out an update by itself."""

    @abstractmethod
    def skip_if(
        self, undo: Undo, flag: Flag, optimizer: Any, scaler: Any, stepped: Callable[[], None]
    ) -> Callable[[], None]:
        """For its next step. If that was skipped, what this gives must be called."""

    @abstractmethod
    def put_back_if(self, flag: Flag, buffer: tuple[Any, str, Any], values: Any) -> bool:
        """``buffer`` is a module, a name, and what was there. ``False`` if only the host can."""

"""What a Report holds. It is apart so that what stores and shows a Report need not import it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType

from ..devices.protocol import Stats
from ..tensors.measure import Nearby
from . import fitting, series


class Contents(Mapping[str, Stats]):
    def __init__(
        self,
        tensors: Mapping[str, Stats],
        bad: Iterable[str],
        *,
        unread: Mapping[str, str],
        notes: Mapping[str, str],
        nearby: Mapping[str, Nearby] | None = None,
        ranks: Mapping[str, tuple[int, ...]] | None = None,
        checkpoints: Iterable[series.Checkpoint] = (),
        fit: fitting.Fit | None = None,
    ) -> None:
        self._tensors = dict(tensors)
        self._bad = {name: tensors[name] for name in bad}
        self._unread = dict(unread)
        self._notes = dict(notes)
        self._nearby = dict(nearby or {})
        self._ranks = dict(ranks or {})
        self._checkpoints = list(checkpoints)
        self._fit = fit

    @property
    def ok(self) -> bool:
        """Whether every tensor could be read, and none failed."""
        return not self._bad and not self._unread

    @property
    def bad(self) -> Mapping[str, Stats]:
        """The ``Stats`` of the tensors that fail for holding NaN or Inf, by name."""
        return MappingProxyType(self._bad)

    @property
    def unread(self) -> Mapping[str, str]:
        """The names of what could not be checked, each with the reason."""
        return MappingProxyType(self._unread)

    @property
    def notes(self) -> Mapping[str, str]:
        """The names of the tensors whose Inf looks deliberate, each with the reason."""
        return MappingProxyType(self._notes)

    @property
    def ranks(self) -> Mapping[str, tuple[int, ...]]:
        """After a scan with ``group``, the ranks on which each failing tensor is bad."""
        return MappingProxyType(self._ranks)

    def __getitem__(self, name: str) -> Stats:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

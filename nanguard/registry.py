"""Chooses the backend for a device, and loads it on first use."""

from __future__ import annotations

import importlib
import os
from dataclasses import dataclass

from .errors import BackendError, warn
from .protocol import Backend

VARIABLE = "NANGUARD_BACKEND"


@dataclass
class Entry:
    """A backend that may not have been loaded yet."""

    name: str
    device: str
    module: str
    factory: str
    remedy: str
    backend: Backend | None = None
    problem: str | None = None

    def load(self) -> Backend | None:
        # No lock, which a fork could inherit held. Two threads at worst each make an instance.
        if self.backend is None and self.problem is None:
            try:
                self.backend = getattr(importlib.import_module(self.module), self.factory)()
            except ImportError as error:
                self.problem = f"{error}. {self.remedy}"
        return self.backend


ENTRIES = [
    Entry(
        "cpu",
        "cpu",
        "nanguard_backends.cpu",
        "CpuBackend",
        "Install GCC or Clang, then reinstall nanguard with pip's --no-cache-dir",
    ),
    Entry(
        "reference", "cpu", "nanguard_backends.reference", "ReferenceBackend", "Reinstall nanguard"
    ),
]
"""In order of preference."""

_chosen: dict[tuple[str, str], Backend | None] = {}
_warned: set[str] = set()


def backend_for(device: str) -> Backend | None:
    """The backend for a device such as ``"cuda:1"``, or ``None`` if it has none."""
    key = device, os.environ.get(VARIABLE, "")
    if key not in _chosen:
        _chosen[key] = _choose(device.partition(":")[0], key[1].strip().lower())
    return _chosen[key]


def require(device: str) -> Backend:
    backend = backend_for(device)
    if backend is None:
        problems = "; ".join(e.problem for e in ENTRIES if e.device == device and e.problem)
        raise BackendError(f"no backend for {device} can be loaded: {problems}")
    return backend


def _choose(kind: str, wanted: str) -> Backend | None:
    if wanted:
        entry = _named(wanted)
        if entry.load() is None:
            raise BackendError(f"{VARIABLE}={wanted}, but it cannot be loaded: {entry.problem}")
        if entry.device == kind:
            return entry.backend
    passed_over: list[Entry] = []
    for entry in ENTRIES:
        if entry.device != kind:
            continue
        if entry.load() is not None:
            for other in passed_over:
                warn(f"using the slower {entry.name} backend, not {other.name}: {other.problem}")
            return entry.backend
        passed_over.append(entry)
    return None


def _named(name: str) -> Entry:
    for entry in ENTRIES:
        if entry.name == name:
            return entry
    raise BackendError(
        f"{VARIABLE}={name!r} names no installed backend. Install the package that provides it, "
        f"or choose from: {', '.join(entry.name for entry in ENTRIES)}"
    )


def warn_of_host_copy(device: str) -> None:
    """Says, once for each kind of device, that its tensors take the slow route."""
    kind = device.partition(":")[0]
    if kind not in _warned:
        _warned.add(kind)
        warn(
            f"there is no backend for {kind} devices, so their tensors are copied to the host, "
            "which is slow. For the fast path, check tensors while they are on the CPU"
        )

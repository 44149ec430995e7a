"""Chooses the backend for a device, and loads backends and plugins on first need."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..base import forks
from ..base.errors import BackendError, warn
from .protocol import PROTOCOL, Backend, Buffer, defines

VARIABLE = "NANGUARD_BACKEND"
GROUP = "nanguard.backends"


@dataclass
class Entry:
    """A backend that may not have been loaded yet."""

    name: str
    make: Callable[[], object]
    device: str | None = None
    """A plugin's is not known until it has been loaded."""
    remedy: str = ""
    built_in: bool = False
    backend: Backend | None = None
    problem: str | None = None

    def load(self) -> Backend | None:
        # No lock, which a fork could inherit held. Two threads at worst each make an instance.
        if self.backend is None and self.problem is None:
            try:
                with forks.held_off():
                    self.backend = _validated(self.make(), self.name)
                self.device = self.backend.device
            except (Exception, SystemExit) as error:
                if self.built_in and isinstance(error, BackendError):
                    raise  # A bad setting, which the user must hear of.
                self.problem = f"{type(error).__name__}: {error}"
                if isinstance(error, (ImportError, BackendError)):
                    self.problem = f"{str(error).strip().rstrip('.')}. {self.remedy}".strip()
        return self.backend


def _built_in(name: str, device: str, factory: str, remedy: str) -> Entry:
    def make() -> object:
        return getattr(importlib.import_module(f"nanguard_backends.{name}"), factory)()

    return Entry(name, make, device, remedy, built_in=True)


def _make_cuda() -> object:
    """torch and Paddle call an AMD GPU ``cuda`` too, and ``nanguard backends`` runs anywhere."""
    try:
        return importlib.import_module("nanguard_backends.cuda").CudaBackend()
    except ImportError:
        if _has_nvidia_driver():
            raise
        raise OSError("it is for NVIDIA GPUs, and this machine has no NVIDIA driver") from None


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return True


_COMPILER = "Install GCC or Clang, then reinstall nanguard with pip's --no-cache-dir"
_CUPY = "Install nanguard with its cuda12 or cuda13 extra, which bring cupy-cuda12x or cupy-cuda13x"
ENTRIES = [
    _built_in("cpu", "cpu", "CpuBackend", _COMPILER),
    _built_in("reference", "cpu", "ReferenceBackend", "Reinstall nanguard"),
    Entry("cuda", _make_cuda, "cuda", _CUPY, built_in=True),
]
"""In order of preference. Plugins are added by ``entries``."""

_chosen: dict[tuple[str, str], Backend | None] = {}
on_change: list[Callable[[], None]] = []
"""Those that remember a choice of backend are told to forget it."""

_forced: list[Backend] = []
_operators: dict[type, tuple[Callable[[str], Backend], bool]] = {}
_warned: set[str] = set()


def _require_protocol(backend: object) -> None:
    protocol = getattr(backend, "protocol", None)
    if protocol != PROTOCOL:
        written = (
            "sets no `protocol`" if protocol is None else f"is written for protocol {protocol}"
        )
        raise BackendError(f"it {written}, and this nanguard speaks protocol {PROTOCOL}")


def _validated(backend: object, name: str | None = None) -> Backend:
    if not isinstance(backend, Backend):
        raise BackendError(f"it is a {type(backend).__name__}, not a nanguard.Backend")
    _require_protocol(backend)
    if name is not None:
        backend.name = name
    for attribute in ("name", "device"):
        value = getattr(backend, attribute, None)
        if not isinstance(value, str) or not value or ":" in value:
            raise BackendError(f"its `{attribute}` must be a plain word, not {value!r}")
    if backend.device != "cpu" and not defines(backend, "to_host"):
        raise BackendError("it has no to_host method")
    return backend


def register_backend(backend: Backend | type[Backend]) -> None:
    """Add ``backend``, a ``Backend`` or its class, to this process, as an installed plugin does."""
    try:
        instance = _validated(backend() if isinstance(backend, type) else backend)
        if any(entry.name.lower() == instance.name.lower() for entry in entries()):
            raise BackendError(f"there is a backend named {instance.name!r} already")
    except BackendError as error:
        raise BackendError(f"cannot register the backend: {error}") from None
    ENTRIES.append(Entry(instance.name, lambda: instance, instance.device, backend=instance))
    _forget_choices()


@functools.cache
@forks.held_off()
def entries() -> list[Entry]:
    """With the installed plugins, which are listed here and not yet imported."""
    from importlib import metadata

    for point in sorted(metadata.entry_points(group=GROUP), key=lambda p: (p.name, p.value)):
        entry = Entry(point.name, functools.partial(_make_plugin, point.load))
        if any(other.name.lower() == point.name.lower() for other in ENTRIES):
            entry.problem = f"{point.value} is a duplicate: another backend has its name"
        ENTRIES.append(entry)
    return ENTRIES


def _make_plugin(load: Callable[[], Callable[[], object]]) -> object:
    make = load()
    if hasattr(make, "protocol"):
        _require_protocol(make)  # Before running code that was written for another.
    return make if isinstance(make, Backend) else make()


def backend_for(device: str) -> Backend | None:
    """The backend for a device such as ``"cuda:1"``, or ``None`` if it has none."""
    key = device, os.environ.get(VARIABLE, "")
    if key not in _chosen:
        _chosen[key] = _choose(device.partition(":")[0], key[1].strip().lower())
    return _chosen[key]


def require(device: str) -> Backend:
    backend = backend_for(device)
    if backend is None:
        raise BackendError(f"there is no backend for {device}. {why_no_backend(device)}")
    return backend


def offer_operators(
    owner: type, operators: Callable[[str], Backend], *, alone: bool = False
) -> None:
    """A framework's own, by kind of device, for the buffers whose owners are of that class.

    ``alone`` keeps the device's backend from those buffers, as it must if they have no address.
    """
    _operators[owner] = operators, alone


def backends_of(buffer: Buffer) -> list[Backend]:
    """Those that can reach it, best first."""
    device = buffer.device
    for owner, (operators, alone) in _operators.items() if device != "cpu" else ():
        if isinstance(buffer.owner, owner):
            backend = None if alone else backend_for(device)
            return [*filter(None, [backend]), operators(device.partition(":")[0])]
    return [require(device)]


def host_backend() -> Backend:
    """Our own best for the CPU, to which copies from other backends go."""
    return next(e.backend for e in ENTRIES if e.device == "cpu" and e.load() and e.backend)


def named(name: str, source: str) -> Backend:
    """``source`` says where the name came from."""
    wanted = name.strip().lower()
    built_in = any(entry.name == wanted for entry in ENTRIES)  # Listing plugins takes a while.
    for entry in ENTRIES if built_in else entries():
        if entry.name.lower() == wanted:
            if (backend := entry.load()) is None:
                raise BackendError(f"{source}={name}, but it cannot be loaded: {entry.problem}")
            return backend
    raise BackendError(
        f"{source}={name!r} names no installed backend. Install the package that provides it, "
        f"or choose from: {', '.join(dict.fromkeys(entry.name for entry in ENTRIES))}"
    )


def _choose(kind: str, wanted: str) -> Backend | None:
    for backend in [*reversed(_forced), *([named(wanted, VARIABLE)] if wanted else [])]:
        if backend.device == kind:
            return backend
    passed_over: list[Entry] = []
    for entry in _candidates(kind):
        if entry.load() is not None and entry.device == kind:
            for other in passed_over:
                warn(f"using the slower {entry.name} backend, not {other.name}: {other.problem}")
            return entry.backend
        if entry.built_in and kind == "cpu":
            passed_over.append(entry)
    return None


def _candidates(kind: str) -> Iterator[Entry]:
    yield from (entry for entry in ENTRIES if entry.built_in and entry.device == kind)
    yield from (e for e in entries() if not e.built_in and e.device in (kind, None))


@functools.lru_cache(maxsize=1024)
def _owner_of(cls: type) -> Backend | None:
    plugins = (entry.load() for entry in entries() if not entry.built_in)
    for backend in [*reversed(_forced), *plugins]:
        try:
            if backend is not None and backend.owns(cls):
                return backend
        except Exception as error:
            warn(f"the {backend and backend.name} backend failed to look at {cls}: {error!r}")
    return None


owner_of: Callable[[type], Backend | None] = _owner_of
"""The plugin whose array type this is."""


@contextlib.contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Makes a backend the one for its device, registered or not, in every thread."""
    _forced.append(_validated(backend))
    _forget_choices()
    try:
        yield
    finally:
        _forced.remove(backend)
        _forget_choices()


def any_loaded(test: Callable[[Backend], bool]) -> bool:
    """Whether a backend that is, or may come to be, in use passes a test. It loads the plugins."""
    plugins = [entry.load() for entry in entries() if not entry.built_in]
    return any(b and b is backend_for(b.device) and test(b) for b in (*_forced, *plugins))


def _forget_choices() -> None:
    _chosen.clear()
    _owner_of.cache_clear()
    for forget in on_change:
        forget()


def why_no_backend(device: str) -> str:
    kind = device.partition(":")[0]
    if backend_for(device) is not None:
        return "Its backend cannot reach a tensor of this type"
    for entry in ENTRIES:
        if entry.problem and entry.device in (kind, None):
            return f"The {entry.name} backend is unavailable: {entry.problem}"
    return f"For the fast path, install a nanguard plugin for {kind} devices"


def warn_of_host_copy(device: str) -> None:
    """Says, once for each kind of device, that its tensors take the slow route."""
    kind = device.partition(":")[0]
    if kind not in _warned:
        _warned.add(kind)
        warn(f"{kind} tensors are copied to the host, which is slow. {why_no_backend(device)}")

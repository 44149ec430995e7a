"""Attaches a session to each framework, now or when it is imported, and to each new thread."""

from __future__ import annotations

import concurrent.futures
import contextlib
import importlib.abc
import importlib.machinery
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from .. import checks
from ..base import framework_table, patching
from ..report.finding import Finding
from ..scaling import loss_scaler
from .session import Session

_FRAMEWORKS = ("numpy", "torch", "jax", "paddle")
"""Each is the name of a framework's module, and of its tracer's module here."""


class _Stacks(threading.local):
    def __init__(self) -> None:
        self.of: dict[Session, tuple[contextlib.ExitStack, bool]] = {}


_stacks = _Stacks()


@contextlib.contextmanager
def attached(session: Session, *, first: bool = True) -> Iterator[None]:
    """Traces the calling thread."""
    with contextlib.ExitStack() as stack:
        if first:
            stack.enter_context(_hooks())
            if outer := patching.current():  # Or it would trace our own looks at tensors.
                stack.callback(lambda: outer.set_step(outer.step))
                outer.is_on = False
        patching.local.sessions.append(session)
        stack.callback(patching.local.sessions.remove, session)
        _stacks.of[session] = stack, first
        stack.callback(_stacks.of.pop, session)
        for name in _FRAMEWORKS if first else list(session.tracers):
            if sys.modules.get(name) is not None:
                _attach(session, name)
        yield


def _attach(session: Session, name: str) -> None:
    is_new = name not in session.tracers
    stack, first = _stacks.of[session]
    with session.containing(f"all of {name}"):
        if is_new:
            session.tracers[name] = framework_table.load(name, "tracer").TRACER(session)
        stack.enter_context(session.tracers[name].running(first=first or is_new))


def _in_thread(session: Session, function: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*args: Any, **kwargs: Any) -> Any:
        idle = not session.is_open or session in _stacks.of
        with contextlib.nullcontext() if idle else attached(session, first=False):
            return function(*args, **kwargs)

    return traced


def _start(session: Session, start: Any, thread: Any) -> Any:
    # A pool's workers outlive the trace, so their tasks are traced one by one instead.
    if not patching.is_pool_thread(thread):
        run = _in_thread(session, thread.run)

        def run_once() -> None:
            del thread.run
            run()

        thread.run = run_once
    return start(thread)


def _submit(
    session: Session, submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return submit(pool, _in_thread(session, task), *args, **kwargs)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _FRAMEWORKS:
            return None
        others = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if isinstance(
            loader, importlib.machinery.SourceFileLoader
        ):  # One instance for each module.

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                for session in patching.local.sessions:
                    if session.is_open and name not in session.tracers:
                        _attach(session, name)

            vars(loader)["exec_module"] = execute
        return spec


@patching.shared
def _hooks(undo: contextlib.ExitStack) -> None:
    patching.wrap(undo, threading.Thread, "start", None, _start)
    patching.wrap(undo, concurrent.futures.ThreadPoolExecutor, "submit", None, _submit)
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    undo.callback(lambda: sys.meta_path.remove(watcher) if watcher in sys.meta_path else None)
    loss_scaler.listeners.append(_overflowed)
    undo.callback(loss_scaler.listeners.remove, _overflowed)
    checks.listeners.append(_check_failed)
    undo.callback(checks.listeners.remove, _check_failed)


def _check_failed(tensors: dict[str, Any]) -> Finding | None:
    session = patching.current()
    if session is None or not session.is_on:
        return None
    with session.containing("check"):
        for name, tensor in tensors.items():
            if harm := session.assess(tensor, name, f"failed the check of {name}", any_inf=True):
                return harm.finding
    return None


def _overflowed(scaler: object, gives_up: bool, gradients: Any) -> None:
    if (session := patching.current()) is not None:
        with session.containing("the scaler's step"):
            session.training.skipped(scaler, gradients, is_hopeless=gives_up)

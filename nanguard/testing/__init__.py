"""The conformance suite: what any backend must get right.

``check_backend(backend)`` runs all of it. For one pytest test per case, parametrize over
``CASES`` and pass each as ``case``.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

from numpy.typing import NDArray

from ..base.errors import BackendError
from ..devices import registry
from ..devices.protocol import Backend, defines
from . import cases
from .subject import Subject

__all__ = ["CASES", "check_backend"]

CASES = tuple(cases.ALL)
"""The names of the conformance suite's cases, for ``check_backend``."""

Maker = Callable[[NDArray[Any]], Any]


def check_backend(
    backend: Backend | str, case: str | None = None, *, from_numpy: Maker | None = None
) -> None:
    """Run the conformance suite on a backend, and raise ``AssertionError`` if a case fails.

    Args:
        backend: A ``Backend``, or the name of one.
        case: One of ``CASES``, to run it alone. If it does not apply to the backend,
            ``unittest.SkipTest`` is raised.
        from_numpy: A function that puts a NumPy array on the device. The default is the backend's
            own method.
    """
    chosen = registry.named(backend, "backend") if isinstance(backend, str) else backend
    if case is not None:
        if case not in cases.ALL:
            raise ValueError(f"there is no case {case!r}; see nanguard.testing.CASES")
        _run(_subject(chosen, from_numpy), case)
    elif failed := [
        f"{n}: {why}" for n, is_, why in outcomes(chosen, from_numpy) if is_ == "FAILED"
    ]:
        raise AssertionError("\n".join([f"the {chosen.name} backend failed:", *failed]))


def outcomes(backend: Backend, from_numpy: Maker | None = None) -> Iterator[tuple[str, str, str]]:
    """Each case's name, result and reason."""
    subject = _subject(backend, from_numpy)
    for name in CASES:
        try:
            _run(subject, name)
        except SkipTest as skip:
            yield name, "skipped", str(skip)
        except AssertionError as failure:
            yield name, "FAILED", str(failure)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            yield name, "FAILED", f"{error!r} at {where.filename}:{where.lineno}"
        else:
            yield name, "passed", ""


def _subject(backend: Backend, from_numpy: Maker | None) -> Subject:
    with registry.using(backend):  # Which refuses what is not a valid backend.
        if from_numpy is None and defines(backend, "from_numpy"):
            from_numpy = backend.from_numpy
    if from_numpy is None and backend.device != "cpu":
        raise BackendError(
            f"the suite cannot put arrays on {backend.device}: give the {backend.name} backend a "
            "from_numpy method, or pass from_numpy to nanguard.testing.check_backend"
        )
    return Subject(backend, from_numpy or (lambda values: values.copy()))


def _run(subject: Subject, case: str) -> None:
    with registry.using(subject.backend):
        cases.ALL[case](subject)

"""``all_finite``, ``stats``, ``scan`` and ``check``."""

from __future__ import annotations

import codecs
import collections
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any, TypeVar, overload

from .base import forks, listeners, ranks
from .base.compiler import breaks_graph, never_compiled
from .base.errors import UnreadableError
from .devices.protocol import Stats, Verdict
from .devices.verdicts import any_of
from .report import Level, NonFiniteError, Report, announce, error_message, merging
from .report import finding as findings
from .report.builder import UNNAMED, ReportBuilder, Skip
from .report.log import log
from .tensors import fast_path, frameworks, nest
from .tensors.measure import find_nonfinite, measure

T = TypeVar("T")

_NO_SKIP = ()


@breaks_graph
def all_finite(x: Any, *, group: Any = None) -> bool:
    """Whether ``x`` holds no NaN and no Inf.

    ``x`` is a tensor, a number, a nest of them, an iterator, a model or an optimizer. Inside
    ``jax.jit`` the result is a traced boolean. With a torch.distributed ``group``, every rank in
    it must call this, and all get one answer.
    """
    if group is not None:
        return _on_all_ranks(x, group)
    verdict = fast_path.all_finite(x)
    if verdict is None or (type(x) is dict and _may_mislead(x, verdict)):
        return _all_finite(x)  # type: ignore[no-any-return]
    return verdict


def _may_mislead(state: dict[Any, Any], verdict: bool) -> bool:
    """In bitsandbytes' state dicts, codes pass for floats, and an offset for integers."""
    if verdict and "bitsandbytes" not in sys.modules:  # Spares others a look at every key.
        return False
    inner = (each for each in state.values() if type(each) is dict)
    return nest.decoded(state) is not state or any(_may_mislead(each, verdict) for each in inner)


def _on_all_ranks(x: Any, group: Any) -> bool:
    finite, (x, near) = False, nest.sampled(x)
    try:
        finite = all_finite(x)
    finally:  # A rank that cannot look still votes, or the others would wait for ever.
        finite = not ranks.on_any_rank(not finite, group, near)
    return finite


@never_compiled
def _all_finite(x: Any) -> Any:
    if type(x) is float:
        return math.isfinite(x)
    started, others = fast_path.find_on_devices(x)
    if started and all(map(_is_concrete, others)):
        return not any_of([*started, bool(others) and _find_in_leaves(list(nest.walk(others)))])
    finite, tracing = True, None
    waiting: list[nest.Leaf] = []
    traced = []
    # The walk goes on after a bad value, so that an unreadable object is an error either way.
    for leaf in nest.walk(x):
        if type(leaf.value) in (float, int, bool):
            finite = finite and (type(leaf.value) is not float or math.isfinite(leaf.value))
        elif (tracer := leaf.require_adapter().tracing(leaf.value)) is not None:
            tracing = tracer
            traced.append(leaf.value)
        else:
            waiting.append(leaf)
            if leaf.fleeting:
                finite, waiting = _leaves_are_finite(waiting, finite), []
    finite = _leaves_are_finite(waiting, finite)
    return finite if tracing is None else tracing.all_finite(traced, finite)


def _is_concrete(x: Any) -> bool:
    adapter = frameworks.adapter_for(type(x))
    return adapter is not None and frameworks.is_tensor(x) and adapter.tracing(x) is None


def _leaves_are_finite(leaves: list[nest.Leaf], so_far: bool) -> bool:
    if not so_far:
        for leaf in leaves:
            leaf.view()
    return so_far and not _find_in_leaves(leaves)


def start_check(tensors: list[Any]) -> Verdict:
    """Whether any is not finite. For tensors on a device, only reading the answer waits."""
    if (finite := fast_path.all_finite(tensors)) is not None:
        return not finite
    started, others = fast_path.find_on_devices(tensors)
    return any_of([*started, bool(others) and _find_in_leaves(list(nest.walk(others)))])


def _find_in_leaves(leaves: list[nest.Leaf]) -> Verdict:
    values = [leaf.value for leaf in leaves]
    if (finite := fast_path.all_finite(values)) is not None:
        return not finite
    started, others = fast_path.find_on_devices(values)
    if started:
        left = set(map(id, others))
        leaves = [leaf for leaf in leaves if id(leaf.value) in left]
    return any_of([*started, find_nonfinite([leaf.view() for leaf in leaves])])


@never_compiled
def stats(tensor: Any) -> Stats:
    """Counts, range, mean and the first bad index of one tensor, from one pass over it."""
    if (quick := fast_path.stats([tensor])) is not None:
        return quick[0]
    leaf = nest.single(tensor)
    figures = measure([leaf.view()])[0].stats
    has_more = figures.first_bad is None and leaf.require_adapter().attributes(tensor).members
    # The figures of a quantized weight's codes alone would call it clean.
    if has_more and "int" in figures.dtype and not all_finite(tensor):
        raise UnreadableError("it holds codes, and its scales are not all finite; use scan")
    return figures


@never_compiled
def scan(x_or_paths: Any, *, skip: Skip = (), strict: bool = False, group: Any = None) -> Report:
    """The ``Stats`` of every tensor, by name, in a nest or in checkpoint files and folders.

    ``skip`` takes name patterns. ``strict`` also fails the Inf that looks deliberate. With a
    torch.distributed ``group``, every rank in it must call this, and all get one merged report.
    """
    if group is None and skip is _NO_SKIP and (clean := _if_flat_and_clean(x_or_paths)) is not None:
        return clean
    builder = ReportBuilder(skip, strict, for_ranks=group is not None)
    if group is None:
        return _scan(x_or_paths, builder)
    report = Report({}, [], unread={UNNAMED: "the scan raised an error"}, notes={})
    x_or_paths, near = nest.sampled(x_or_paths)
    try:
        report = _scan(x_or_paths, builder)
    finally:
        parts = ranks.from_every_rank(merging.Part(report, builder.shards or {}), group, near)
    return merging.merged(parts)


def _if_flat_and_clean(x: Any) -> Report | None:
    """The usual case, a list or a state dict of healthy host tensors, needs no walk."""
    if type(x) not in (list, tuple, dict, collections.OrderedDict):
        return None
    if isinstance(x, dict) and nest.decoded(x) is not x:
        return None
    if getattr(x, "__dict__", {}).keys() - {"_metadata"}:  # That holds a state dict's versions.
        return None
    names = list(map(str, x if isinstance(x, dict) else range(len(x))))
    measured = fast_path.stats(list(x.values() if isinstance(x, dict) else x))
    if measured is None or any(each.first_bad is not None for each in measured):
        return None
    tensors = dict(zip(names, measured, strict=True))
    is_plain = len(tensors) == len(names) and "" not in tensors
    return Report(tensors, (), unread={}, notes={}) if is_plain else None


def _scan(x: Any, builder: ReportBuilder) -> Report:
    if isinstance(x, Iterator):
        first = list(itertools.islice(x, 1))
        x = itertools.chain(first, x)
        if first and _is_path(first[0]):
            x = list(x)
    if _is_path(x):
        x = [x]
    if isinstance(x, (list, tuple, set, frozenset)) and all(map(_is_path, x)):
        paths = list(x) if isinstance(x, (list, tuple)) else sorted(x, key=os.fspath)
        report: Report = _checkpoints().report_of(_checkpoints().find(paths), builder)
        return report
    builder.add_leaves(nest.walk(x), lenient=True)
    return builder.report()


@functools.cache
@forks.held_off()
def _checkpoints() -> Any:
    """With all that reading a file would otherwise import part way through."""
    from . import checkpoints

    codecs.lookup("cp437")  # Of the names in a zip.
    return checkpoints


def _is_path(x: Any) -> bool:
    return isinstance(x, (str, os.PathLike))


@overload
def check(
    x: Iterator[T],
    name: str | None = None,
    *,
    level: str | int | None = None,
    skip: Skip = (),
    strict: bool = False,
) -> list[T]: ...
@overload
def check(
    x: T,
    name: str | None = None,
    *,
    level: str | int | None = None,
    skip: Skip = (),
    strict: bool = False,
) -> T: ...
@never_compiled
def check(
    x: Any,
    name: str | None = None,
    *,
    level: str | int | None = None,
    skip: Skip = (),
    strict: bool = False,
) -> Any:
    """Return ``x``, or raise ``NonFiniteError`` if it holds NaN or Inf.

    ``level`` is ``"raise"``, ``"warn"``, ``"overflow"`` or ``"all"``; the last three print and
    go on. The default comes from ``NANGUARD_LEVEL``. An iterator's items come back as a list.
    """
    chosen = Level.parse(level)
    if name is not None and not isinstance(name, str):
        raise TypeError(
            f"name must be a string, not {type(name).__name__}; "
            "to check several tensors, put them in a list"
        )
    only_bad = chosen <= Level.WARN
    is_clean = only_bad and skip is _NO_SKIP and fast_path.all_finite(x)
    if is_clean and not (isinstance(x, dict) and _may_mislead(x, True)):
        return x

    builder, result = ReportBuilder(skip, strict), x
    if isinstance(x, Iterator):
        result = []
        x = _keeping(x, result)
    leaves: list[nest.Leaf] = []
    heard = listeners.current()
    builder.add_leaves(
        _keeping(nest.walk(x), leaves) if heard else nest.walk(x), name or "", lenient=False
    )
    if only_bad and builder.is_ok():
        return result
    report = builder.report()
    named = ((nest.join(name or "", leaf.name) or UNNAMED, leaf.value) for leaf in leaves)
    failed = {path: tensor for path, tensor in named if path in report.bad}
    finding = next(filter(None, (each.check_failed(failed) for each in heard)), None)
    if chosen is Level.RAISE and not report.ok:
        message = error_message(report, frameworks.rank()) if finding is None else str(finding)
        raise NonFiniteError(message, report, finding)
    announce(report, chosen, frameworks.rank())
    if finding is not None:
        log(findings.describe(finding))
    return result


def _keeping(items: Iterator[T], kept: list[T]) -> Iterator[T]:
    for item in items:
        kept.append(item)
        yield item

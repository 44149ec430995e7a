"""``all_finite``, ``stats``, ``scan`` and ``check``."""

from __future__ import annotations

import codecs
import collections
import functools
import itertools
import os
from collections.abc import Iterator
from typing import Any, TypeVar, overload

from .base import forks, listeners, ranks
from .base.compiler import never_compiled
from .base.errors import UnreadableError
from .devices.protocol import Stats
from .report import Level, NonFiniteError, Report, announce, error_message, merging
from .report import finding as findings
from .report.builder import UNNAMED, ReportBuilder, Skip
from .report.log import log
from .tensors import fast_path, frameworks, nest
from .tensors.finite import all_finite as all_finite
from .tensors.finite import may_mislead
from .tensors.finite import start_check as start_check
from .tensors.measure import measure

T = TypeVar("T")

_NO_SKIP = ()


@never_compiled
def stats(tensor: Any) -> Stats:
    """Return the counts, range, mean and first bad index of ``tensor``, from one pass over it."""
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
    """Return a ``Report`` with the ``Stats`` of every tensor, by name, in memory or in files.

    Args:
        x_or_paths: Anything that ``all_finite`` takes, or the path of a checkpoint file or folder,
            or a list of such paths.
        skip: Shell-style patterns of names to leave out, such as ``"*.mask"``.
        strict: Also fail an Inf that looks deliberate, such as the -Inf of an attention mask.
        group: A torch.distributed process group. Every rank in it must call this, and all get one
            merged report.
    """
    known: dict[int, Stats] = {}
    if (
        group is None
        and skip is _NO_SKIP
        and (clean := _if_flat_and_clean(x_or_paths, known)) is not None
    ):
        return clean
    builder = ReportBuilder(skip, strict, for_ranks=group is not None)
    builder.known = known
    if group is None:
        return _scan(x_or_paths, builder)
    report = Report({}, [], unread={UNNAMED: "the scan raised an error"}, notes={})
    x_or_paths, near = nest.sampled(x_or_paths)
    try:
        report = _scan(x_or_paths, builder)
    finally:
        parts = ranks.from_every_rank(merging.Part(report, builder.shards or {}), group, near)
    return merging.merged(parts)


def _if_flat_and_clean(x: Any, known: dict[int, Stats]) -> Report | None:
    """The usual case, a list or a state dict of healthy host tensors, needs no walk.

    Figures that make no report are left in ``known``, so that no tensor is read again.
    """
    if type(x) not in (list, tuple, dict, collections.OrderedDict):
        return None
    if isinstance(x, dict) and nest.decoded(x) is not x:
        return None
    if getattr(x, "__dict__", {}).keys() - {"_metadata"}:  # That holds a state dict's versions.
        return None
    names = list(map(str, x if isinstance(x, dict) else range(len(x))))
    values = list(x.values() if isinstance(x, dict) else x)
    if (measured := fast_path.stats(values)) is None:
        return None
    tensors = dict(zip(names, measured, strict=True))
    is_plain = len(tensors) == len(names) and "" not in tensors
    if is_plain and all(each.first_bad is None for each in measured):
        return Report(tensors, (), unread={}, notes={})
    known.update(zip(map(id, values), measured, strict=True))
    return None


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

    An iterator's items come back as a list.

    Args:
        x: A tensor, a number, a model, an optimizer, or any list, dict or iterator that holds them.
        name: What to call ``x`` in the message.
        level: ``"raise"`` raises. The others print and go on: ``"warn"`` lists the bad tensors,
            ``"overflow"`` also those too large for float16, and ``"all"`` every tensor. The default
            is ``NANGUARD_LEVEL``, or else ``"raise"``.
        skip: Shell-style patterns of names to leave out, such as ``"*.mask"``.
        strict: Also fail an Inf that looks deliberate, such as the -Inf of an attention mask.
    """
    chosen = Level.parse(level)
    if name is not None and not isinstance(name, str):
        raise TypeError(
            f"name must be a string, not {type(name).__name__}; "
            "to check several tensors, put them in a list"
        )
    only_bad = chosen <= Level.WARN
    is_clean = only_bad and skip is _NO_SKIP and fast_path.all_finite(x)
    if is_clean and not (isinstance(x, dict) and may_mislead(x, True)):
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

"""What a Report says: the verdict, then the tensors that need attention, then the rest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ...base.errors import quoted
from ...devices.formats import FLOAT16_OVERFLOW
from ...devices.protocol import Stats
from ...tensors.measure import Nearby
from ..contents import Contents
from ..levels import Level
from .document import Document, Fields, Line, Row, Table, Tone, as_text

_HEADERS = ("tensor", "dtype", "shape", "NaN", "Inf", "zero", "min", "max", "mean", "first bad")
ROWS_IN_AN_ERROR = 8
_MOST_ALIKE = 8


def describe(
    report: Contents, level: Level, rank: int | None = None, most: int | None = None
) -> Document:
    """``most`` caps the number of bad tensors that are listed."""
    bad = list(report.bad)
    others = {name: stats for name, stats in report._tensors.items() if name not in report._bad}
    large = too_large(report) if level >= Level.OVERFLOW else {}
    rows = [stats_row(name, report[name], "bad") for name in bad[:most]]
    rows += [stats_row(name, stats, "warn") for name, stats in large.items()]
    if level is Level.ALL:
        rows += [stats_row(name, stats) for name, stats in others.items() if name not in large]

    blocks: Document = [headline(report, rank)]
    if rows:
        blocks.append(stats_table(rows))
    if nearby := report._nearby:
        pairs = [(_at(name, report[name]), values_text(nearby[name])) for name in nearby]
        blocks.append(Fields(pairs, "Around the first bad value:"))
    if report.ranks:
        pairs = [(name, ", ".join(map(str, ranks))) for name, ranks in report.ranks.items()]
        blocks.append(Fields(pairs[:most], "Bad on rank:"))
    if report.unread:
        blocks.append(unread_fields(report.unread, everything=level is Level.ALL))
    if report.notes:
        title = "Inf that looks deliberate:"
        blocks.append(Fields(list(report.notes.items())[:most], title, "dim"))

    closing = []
    if most is not None and len(bad) > most:
        closing.append(f"The error's report has {plural(len(bad) - most, 'more bad tensor')}.")
    if large:
        count = plural(len(large), "tensor")
        closing.append(f"{count} would overflow float16, whose largest value is 65504.")
    finite = [stats for stats in others.values() if stats.first_bad is None]
    if finite and (report.notes or not report.ok):
        verb = "is" if len(finite) == 1 else "are"
        closing.append(f"{plural(len(finite), 'other tensor')} {verb} finite ({_totals(finite)}).")
    if closing:
        blocks.append(Line(" ".join(closing)))
    return blocks


def unread_fields(unread: Mapping[str, str], *, everything: bool = False) -> Fields:
    """The cap is on each reason, so that a store's thousands of chunks cannot hide another file."""
    counts, seen = Counter(unread.values()), Counter[str]()
    pairs = []
    for name, reason in unread.items():
        seen[reason] += 1
        if everything or counts[reason] <= _MOST_ALIKE or seen[reason] < _MOST_ALIKE // 2:
            pairs.append((name, reason))
        elif seen[reason] == _MOST_ALIKE // 2:
            pairs.append((f"and {counts[reason] - seen[reason] + 1:,} more", reason))
    return Fields(pairs, "Could not read:", "bad")


def error_message(report: Contents, rank: int | None) -> str:
    return as_text(describe(report, Level.WARN, rank, ROWS_IN_AN_ERROR))


def too_large(report: Contents) -> Mapping[str, Stats]:
    """The tensors of floats that pass now, and would not after a cast to float16."""
    return {
        name: stats
        for name, stats in report.items()
        if name not in report.bad and is_float(stats) and largest(stats) >= FLOAT16_OVERFLOW
    }


def stats_table(rows: Sequence[Row]) -> Table:
    width = len(_HEADERS) - (not any(row.cells[-1] for row in rows))
    trimmed = [row._replace(cells=row.cells[:width]) for row in rows]
    return Table(_HEADERS[:width], trimmed, numeric=range(3, 9))


def stats_row(name: str, stats: Stats, tone: Tone = "plain") -> Row:
    shape = shape_text(stats.shape)
    counts = (f"{count:,}" for count in (stats.num_nan, stats.num_inf, stats.num_zero))
    figures = map(number, (stats.min, stats.max, stats.mean))
    first = str(list(stats.first_bad)) if stats.first_bad else ""
    return Row((name, stats.dtype, shape, *counts, *figures, first), tone)


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def number(value: complex | None) -> str:
    if value is None:
        return "-"
    # Near float16's largest value, every digit matters.
    is_large = isinstance(value, float) and 1e3 <= abs(value) < 1e6
    return f"{value:.0f}" if is_large else f"{value:.4g}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def largest(stats: Stats) -> float:
    return max(abs(stats.min or 0.0), abs(stats.max or 0.0))


def values_text(nearby: Nearby) -> str:
    texts = list(map(number, nearby.values))
    texts[nearby.place] = f"[{texts[nearby.place]}]"
    return "  ".join(texts)


def headline(report: Contents, rank: int | None) -> Line:
    where = "" if rank is None else f" on rank {rank}"
    if bad := report.bad:
        kinds = ["NaN"] if any(stats.num_nan for stats in bad.values()) else []
        kinds += ["Inf"] if any(stats.num_inf for stats in bad.values()) else []
        which = f"{len(bad):,} of {len(report):,} tensors" if len(bad) > 1 else quoted(*bad)
        return Line(f"{' and '.join(kinds)} in {which}{where}", "bad")
    if report.unread:
        return Line(f"Not everything could be checked{where}", "bad")
    if not len(report):
        return Line(f"No tensors were checked{where}", "warn")
    if report.notes:
        return Line(f"Clean{where}: no NaN, and only deliberate Inf", "good")
    count, totals = plural(len(report), "tensor"), _totals(list(report._tensors.values()))
    return Line(f"Clean{where}: no NaN or Inf in {count} ({totals})", "good")


def _totals(tensors: Sequence[Stats]) -> str:
    text = plural(sum([stats.numel for stats in tensors]), "value")
    sizes = [largest(stats) for stats in tensors if is_float(stats) and stats.max is not None]
    return f"{text}, largest magnitude {number(max(sizes))}" if sizes else text


def is_float(stats: Stats) -> bool:
    """GGUF's quantized types, such as Q4_K, stand for floats too."""
    return not stats.dtype.startswith(("int", "uint", "bool"))


def _at(name: str, stats: Stats) -> str:
    return f"{name}{list(stats.first_bad)}" if stats.first_bad else name

"""What happened in a run, drawn as a strip with a row for each kind, and across the panels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .curves import Curves

_STYLES = {
    "onset": ("darkviolet", ">"),
    "warning": ("darkorange", "^"),
    "dropped": ("saddlebrown", "v"),
    "rollback": ("green", "<"),
    "incident": ("C3", "x"),
}
_MOST_LISTED, _MOST_LABELLED, _MOST_LINES = 4, 4, 10


class Mark(NamedTuple):
    kind: str
    what: str
    steps: Sequence[int]
    listed: str


def of(curves: Curves) -> list[Mark]:
    """One for each entry in the legend, of which there are few however much has happened."""
    back = [f"{step} to {to}" for step, to in sorted(curves.rollbacks.items())]
    marks = [
        _mark("onset", "onset", sorted(set(curves.onsets.values()))),
        *_by_label("warning", curves.warnings),
        _mark("dropped", "outlier's update dropped", sorted(curves.dropped)),
        Mark("rollback", "rollback", sorted(curves.rollbacks), _listed(back)),
        *_by_label("incident", curves.incidents),
    ]
    return [each for each in marks if each.steps]


def _by_label(kind: str, labels: dict[int, str]) -> list[Mark]:
    named = list(dict.fromkeys(filter(None, labels.values())))[:_MOST_LABELLED]
    steps: dict[str, list[int]] = {}
    for step, label in sorted(labels.items()):
        steps.setdefault(f"{kind}: {label}" if label in named else f"other {kind}", []).append(step)
    return [_mark(kind, *each) for each in steps.items()]


def _mark(kind: str, what: str, steps: Sequence[int]) -> Mark:
    return Mark(kind, what, steps, _listed([*map(str, steps)]))


def _listed(steps: Sequence[str]) -> str:
    more = f" and {len(steps) - _MOST_LISTED:,} more" * (len(steps) > _MOST_LISTED)
    return f"step{'s' * (len(steps) > 1)} {', '.join(steps[:_MOST_LISTED])}{more}"


def draw(marks: Sequence[Mark], undone: dict[int, int], strip: Any, panels: Sequence[Any]) -> None:
    rows = list(dict.fromkeys(each.kind for each in marks))
    for kind, what, steps, listed in marks:
        (colour, shape), heights = _STYLES[kind], [rows.index(kind)] * len(steps)
        strip.plot(steps, heights, shape, color=colour, label=f"{what}, {listed}")
    strip.set_yticks(range(len(rows)), rows, fontsize="small")
    strip.set_ylim(len(rows) - 0.4, -0.6)
    # As one patch where they overlap, or the shade would grow opaque.
    spans: list[list[int]] = []
    for to, step in sorted((to, step) for step, to in undone.items()):
        if not spans or to > spans[-1][1]:
            spans.append([to, step])
        spans[-1][1] = max(spans[-1][1], step)
    for axes in (strip, *panels):
        for place, span in enumerate(spans):
            label = "steps that were undone" if axes is strip and not place else None
            axes.axvspan(*span, color="green", alpha=0.12, linewidth=0, label=label)
        for kind in rows:
            steps = [step for each in marks if each.kind == kind for step in each.steps]
            # More would hide the curves, and the strip has them all.
            for step in steps if len(steps) <= _MOST_LINES else [min(steps)]:
                style = {"linestyle": ":" if kind == "onset" else "-", "linewidth": 0.9}
                axes.axvline(step, color=_STYLES[kind][0], alpha=0.6, zorder=1, **style)

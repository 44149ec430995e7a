"""A picture of each layer's largest magnitude over the steps of a log."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from ...base.errors import printable
from ...devices.formats import FLOAT16_OVERFLOW
from .. import events, storage
from .summary import largest, plural

_PANELS = {"outputs": "Layer outputs", "gradients": "Gradients", "weights": "Weights"}
_OF_PHASE = {"forward": "outputs", "backward": "gradients"}
_MOST_NAMED, _MOST_DRAWN, _MOST_LABELLED = 6, 400, 5

# Enough for three panels. Red is kept for the incidents.
_COLOURS = (
    *("C0", "C1", "C2", "C4", "C5", "C9", "C6", "C8", "navy"),
    *("gold", "teal", "lime", "indigo", "tan", "slategray", "olive", "violet", "skyblue"),
)

Series = dict[int, float]


@dataclass
class Curves:
    panels: dict[str, dict[str, Series]] = field(default_factory=dict)
    incidents: dict[int, str] = field(default_factory=dict)
    """By step, each with a label unless it is a repeat."""
    overflows: dict[int, set[str]] = field(default_factory=dict)
    """In a trace, the panels in which an op overflowed or gave NaN, harmful or not."""
    lost: int = 0
    """The least number of records that the log lacks."""

    @classmethod
    def read(cls, records: Iterable[Mapping[str, Any]]) -> Curves:
        """From a guard's log or a trace's. A resumed run replaces the steps that it repeats."""
        curves, is_new_run = cls(), False
        for record in records:
            kind = record["type"]
            curves.lost += events.lost_in(record)
            is_new_run |= kind == "start"
            if kind in ("layers", "op", "incident") and is_new_run:
                curves._forget_from(storage.field(record, "step", int))
                is_new_run = False
            if kind == "layers":
                for panel in _PANELS:
                    sizes = storage.field(record, panel, dict)
                    for layer in sizes:
                        curves._add(panel, layer, record, storage.field(sizes, layer, int, float))
            elif kind == "op" and (panel := _OF_PHASE.get(storage.field(record, "phase", str), "")):
                for stats in map(storage.stats_from_data, storage.field(record, "outputs", list)):
                    # Inf among ordinary values is a mask.
                    if stats.num_nan or (stats.num_inf and largest(stats) > FLOAT16_OVERFLOW / 16):
                        step = storage.field(record, "step", int)
                        curves.overflows.setdefault(step, set()).add(panel)
                    if "float" in stats.dtype and not _is_mask(stats):
                        layer = str(record.get("module") or "(outside any layer)")
                        curves._add(panel, layer, record, largest(stats))
            elif kind in ("incident", "finding"):
                curves._mark(record)
        return curves

    def _add(self, panel: str, layer: str, record: Mapping[str, Any], size: float) -> None:
        step = storage.field(record, "step", int)
        series = self.panels.setdefault(panel, {}).setdefault(layer, {})
        series[step] = max(size, series.get(step, 0.0))

    def _mark(self, record: Mapping[str, Any]) -> None:
        finding = record.get("finding")
        step = storage.field(finding or record, "step", int)
        label = "NaN or Inf" if record.get("count") == 1 else ""
        if finding:
            kind, op = (storage.field(finding, key, str) for key in ("kind", "op"))
            module = storage.field(finding, "module", str, NoneType)
            label = f"{kind} from {op}" + (f" in {module}" if module else "")
        self.incidents[step] = self.incidents.get(step) or label

    def _forget_from(self, first: int) -> None:
        tables: list[dict[int, Any]] = [
            s for layers in self.panels.values() for s in layers.values()
        ]
        for table in (*tables, self.incidents, self.overflows):
            for step in [step for step in table if step >= first]:
                del table[step]


def figure(curves: Curves, title: str) -> Any:
    """A Matplotlib figure. It is made without pyplot, so it needs no display."""
    from matplotlib.figure import Figure

    panels = [name for name in _PANELS if any(curves.panels.get(name, {}).values())] or ["outputs"]
    picture = Figure(figsize=(10, 1 + 2.4 * len(panels)), layout="constrained")
    all_axes = picture.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    colours: dict[str, str] = {}
    for axes, name in zip(all_axes, panels, strict=True):
        _draw(axes, curves.panels.get(name, {}), curves.incidents, colours)
        if steps := [step for step, panels in curves.overflows.items() if name in panels]:
            heights = [FLOAT16_OVERFLOW] * len(steps)
            axes.plot(steps, heights, "x", color="C3", zorder=10, label="NaN or overflow")
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
        axes.set_title(_PANELS[name], loc="left", fontsize="medium")
    all_axes[-1].set_xlabel("step")
    all_axes[-1].xaxis.get_major_locator().set_params(integer=True)
    picture.suptitle(
        _plain(title) + (f": {events.describe_loss(curves.lost)}" if curves.lost else "")
    )
    return picture


def _draw(
    axes: Any, layers: dict[str, Series], incidents: dict[int, str], colours: dict[str, str]
) -> None:
    """``colours`` has those of the layers that earlier panels have named."""
    is_first = not colours
    layers = {name: series for name, series in layers.items() if any(series.values())}
    ranked = sorted(layers, key=lambda name: -max(layers[name].values()))
    # A container or a ReLU peaks just where the layer before it does, and would hide behind it.
    twins: dict[object, str] = {}
    for name in ranked:
        twins.setdefault(max((size, step) for step, size in layers[name].items()), name)
    distinct = list(twins.values())
    for place, name in enumerate(distinct[:_MOST_DRAWN]):
        steps = sorted(layers[name])
        sizes = [layers[name][step] or math.nan for step in steps]
        style: dict[str, Any] = {"color": "0.82", "linewidth": 0.7, "zorder": 1}
        if place < _MOST_NAMED:
            colour = colours.setdefault(name, _COLOURS[len(colours)])
            style = {"label": _plain(name), "color": colour, "zorder": 9 - place}
        elif place == _MOST_NAMED:
            style["label"] = plural(len(distinct) - place, "other layer")
        axes.plot(steps, sizes, marker="." if len(steps) < 20 else None, **style)
    axes.axhline(FLOAT16_OVERFLOW, color="black", linestyle="--", label="float16 limit, 65504")
    labelled = [step for step, label in incidents.items() if label][:_MOST_LABELLED]
    for step, label in incidents.items():
        text = _plain(f"step {step}: {label}") if is_first and step in labelled else None
        axes.axvline(step, color="C3", alpha=0.9 if label else 0.25, linewidth=1, label=text)
    axes.set_yscale("log")
    axes.set_ylabel("largest magnitude")


def _is_mask(stats: Any) -> bool:
    """An attention mask holds the least number there is, and would flatten the picture."""
    return bool(stats.min is not None and stats.min <= -3e38 and abs(stats.max) < 1e30)


def _plain(text: str) -> str:
    """Matplotlib reads dollars as a formula, and hides a label that starts with an underscore."""
    text = printable(text if len(text) <= 60 else f"...{text[-57:]}").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text

"""A picture of a log: the run's history, what happened in it, and each layer's magnitude."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

from ...base.errors import printable
from ...devices.formats import FLOAT16_OVERFLOW
from .. import events
from . import marks
from .curves import Curves, Series
from .summary import plural

__all__ = ["Curves", "figure"]

_FIGURES = {"loss": "Loss", "gradient": "Largest gradient", "rate": "Learning rate"}
_PANELS = {"outputs": "Layer outputs", "gradients": "Layer gradients", "weights": "Layer weights"}
_MOST_NAMED, _MOST_DRAWN = 6, 400
_WIDE = 30
"""Values that differ by more than this factor are drawn by their logarithms."""
_FARTHEST = 1e100
"""Matplotlib's margins and ticks overflow long before a float does."""

# Enough for three panels. Red is kept for the incidents.
_COLOURS = (
    *("C0", "C1", "C2", "C4", "C5", "C9", "C6", "C8", "navy"),
    *("gold", "teal", "lime", "indigo", "tan", "slategray", "olive", "violet", "skyblue"),
)


def figure(curves: Curves, title: str) -> Any:
    """A Matplotlib figure. It is made without pyplot, so it needs no display."""
    from matplotlib.figure import Figure

    happened = marks.of(curves)
    figures = [name for name in _FIGURES if _known(curves.history.get(name, {}))]
    panels = [name for name in _PANELS if any(curves.panels.get(name, {}).values())]
    panels = panels or ["outputs"] * (not figures)
    heights = [0.15 + 0.17 * len({each.kind for each in happened})] * bool(happened)
    heights += [1.1 if name == "rate" else 1.7 for name in figures] + [1.7] * len(panels)
    height = 1 + sum(heights) + 0.35 * len(heights) + 0.1 * len(happened)
    picture = Figure(figsize=(10, height), layout="constrained")
    all_axes = picture.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
    drawn = list(all_axes[bool(happened) :, 0])
    colours: dict[str, str] = {}
    for axes, name in zip(drawn, figures + panels, strict=True):
        if name in _FIGURES:
            _draw_history(axes, curves.history[name])
        else:
            _draw_layers(axes, curves.panels.get(name, {}), colours)
            _draw_limit(axes, curves, name)
        _thin_ticks(axes)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
        axes.set_title((_FIGURES | _PANELS)[name], loc="left", fontsize="medium")
    if happened:
        strip, plain = all_axes[0, 0], [each._replace(what=_plain(each.what)) for each in happened]
        marks.draw(plain, curves.rollbacks, strip, drawn)
        is_narrow = max(map(len, strip.get_legend_handles_labels()[1])) <= 60
        place = {"loc": "lower left", "bbox_to_anchor": (0, 1), "ncols": 1 + is_narrow}
        strip.legend(**place, fontsize="small", frameon=False)
    drawn[-1].set_xlabel("step")
    drawn[-1].xaxis.get_major_locator().set_params(integer=True)
    picture.suptitle(
        _plain(title) + (f": {events.describe_loss(curves.lost)}" if curves.lost else "")
    )
    return picture


def _known(optimizers: dict[int, Series]) -> list[float]:
    return [x for series in optimizers.values() for x in series.values() if math.isfinite(x)]


def _draw_history(axes: Any, optimizers: dict[int, Series]) -> None:
    _choose_scale(axes, _known(optimizers))
    for place, (number, series) in enumerate(sorted(optimizers.items())):
        steps = sorted(series)
        values = [min(max(series[step], -_FARTHEST), _FARTHEST) for step in steps]
        label = f"optimizer {number}" if len(optimizers) > 1 else None
        style = {"color": f"C{place - 1}" if place else "0.15", "linewidth": 1, "label": label}
        axes.plot(steps, values, marker="." if len(steps) < 40 else None, **style)


def _choose_scale(axes: Any, values: Sequence[float]) -> None:
    sizes = sorted(min(abs(x), _FARTHEST) for x in values if x) or [1.0]
    # Values that cross 0 come as near to it as they like, so there the first are the measure.
    usual = statistics.median([abs(x) for x in values if x][:10] or sizes)
    # Not the least, since a warm-up starts near 0, and logarithms would hide its rise.
    if min(values) >= 0 and sizes[-1] > _WIDE * sizes[len(sizes) // 4]:
        axes.set_yscale("log")
    elif min(values) < 0 and sizes[-1] > _WIDE * usual:
        power = math.ceil(math.log10(usual))
        decades = math.log10(sizes[-1]) - power
        axes.set_yscale("symlog", linthresh=10.0**power, linscale=max(1, decades / 5))
        axes.yaxis.get_major_locator().set_params(numticks=7)
    else:
        axes.ticklabel_format(axis="y", useOffset=False)


def _draw_layers(axes: Any, layers: dict[str, Series], colours: dict[str, str]) -> None:
    """``colours`` has those of the layers that earlier panels have named."""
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
    axes.set_yscale("log")
    axes.set_ylabel("largest magnitude")


def _draw_limit(axes: Any, curves: Curves, panel: str) -> None:
    if panel in curves.float16:
        axes.axhline(FLOAT16_OVERFLOW, color="black", linestyle="--", label="float16 limit, 65504")
    if steps := [step for step, panels in curves.overflows.items() if panel in panels]:
        style = {"color": "C3", "zorder": 10, "transform": axes.get_xaxis_transform()}
        axes.plot(steps, [0.95] * len(steps), "x", label="NaN or overflow", **style)


def _thin_ticks(axes: Any) -> None:
    """Over a decade or two, Matplotlib's own labels run into each other."""
    from matplotlib import ticker

    low, high = axes.get_ylim()
    if axes.get_yscale() == "log" and high < 300 * low:
        is_narrow = high < 5 * low
        places = ticker.MaxNLocator(4) if is_narrow else ticker.LogLocator(subs=(1, 2, 5))
        axes.yaxis.set_major_locator(places)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()


def _plain(text: str) -> str:
    """Matplotlib reads dollars as a formula, and hides a label that starts with an underscore."""
    text = printable(text if len(text) <= 60 else f"...{text[-57:]}").replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text

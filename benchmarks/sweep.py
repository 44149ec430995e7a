"""Every size, format and layout, against the fastest peer for each. It also draws the chart."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from harness import print_table

import nanguard as ng

_SIZES = [1 << power for power in range(10, 31, 4)]
_LIST_SIZES, _LIST_LENGTH = [1 << 10, 16 << 10], 1000
_DTYPES = ("float32", "float16", "bfloat16", "float64", "float8_e4m3fn")
_CALLS = ("all_finite", "stats", "unscale_")
_NOISE = 0.9  # Two runs of one contender differ by up to a tenth here.
_SECONDS, _HOPELESS = 0.25, 4
_CHART = "NANGUARD_CHART"

Contenders = dict[str, Callable[[], object]]


class Cell(NamedTuple):
    speed: float
    """Ours, in GiB/s."""
    ratio: float
    peer: str

    def __str__(self) -> str:
        ratio = f"{self.ratio:.0f}" if self.ratio >= 10 else f"{self.ratio:.2g}"
        return f"{f'**{ratio}**' if self.ratio < _NOISE else ratio} {self.peer}"


LEGEND = {
    "sum": "torch's `sum`, then a test of the result",
    "mm": "`aminmax`; for `stats`, with `sum`",
    "isf": "`isfinite().all()`",
    "amp": "`_amp_foreach_non_finite_check_and_unscale_`",
    "norm": "`_foreach_norm`",
    "mul": "an in-place multiplication, then `sum`",
    "dot": "`dot` with itself",
    "np.": "NumPy's operator, against ours on the NumPy array",
}


def _arrays(name: str, size: int, strided: bool) -> tuple[Any, Any]:
    """A NumPy array and a torch tensor on one piece of memory. Strided is every other element."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    block = np.random.default_rng(0).standard_normal(1024 // dtype.itemsize) / 16
    raw = np.tile(block.astype(dtype).view(np.uint8), (size >> 10) * (1 + strided))
    tensor = torch.from_numpy(raw).clone()  # With torch's own alignment.
    step = slice(None, None, 1 + strided)
    return tensor.numpy().view(dtype)[step], tensor.view(getattr(torch, name))[step]


def _one_tensor(call: str, a: Any, t: Any) -> tuple[Contenders, Contenders]:
    """For torch and for NumPy, each with ours first. Each ends with an answer in Python."""
    ok, scales = math.isfinite, itertools.cycle([2.0, 0.5]).__next__
    if call == "all_finite":
        return {
            "ours": lambda: ng.all_finite(t),
            "sum": lambda: ok(t.sum().item()),
            "mm": lambda: [ok(x.item()) for x in t.aminmax()],
            "isf": lambda: bool(t.isfinite().all()),
            "dot": lambda: ok(t.dot(t).item()),
            "amp": _amp([t], 1.0),
        }, {
            "ours": lambda: ng.all_finite(a),
            "np.sum": lambda: ok(a.sum()),
            "np.isf": lambda: np.isfinite(a).all(),
            "np.dot": lambda: ok(a.dot(a)),
        }
    if call == "stats":
        return {
            "ours": lambda: ng.stats(t),
            "mm": lambda: [x.item() for x in (*t.aminmax(), t.sum())],
        }, {"ours": lambda: ng.stats(a), "np.mm": lambda: (a.min(), a.max(), a.sum())}
    return {
        "ours": lambda: ng.unscale_(t, scales()),
        "amp": _amp([t], 2.0),
        "mul": lambda: ok(t.mul_(scales()).sum().item()),
    }, {
        "ours": lambda: ng.unscale_(a, scales()),
        "np.mul": lambda: ok(np.multiply(a, scales(), out=a).sum()),
    }


def _many_tensors(call: str, ts: list[Any]) -> Contenders:
    scales = itertools.cycle([2.0, 0.5]).__next__
    if call == "all_finite":
        return {
            "ours": lambda: ng.all_finite(ts),
            "amp": _amp(ts, 1.0),
            "norm": lambda: math.isfinite(torch.stack(torch._foreach_norm(ts)).sum().item()),
        }
    if call == "stats":
        return {
            "ours": lambda: ng.scan(ts),
            "mm": lambda: torch.stack([x for t in ts for x in (*t.aminmax(), t.sum())]).tolist(),
        }
    return {"ours": lambda: ng.unscale_(ts, scales()), "amp": _amp(ts, 2.0)}


def _amp(tensors: list[Any], scale: float) -> Callable[[], object]:
    found, factors = torch.zeros(1), itertools.cycle(torch.tensor([[scale], [1 / scale]])).__next__
    operator = torch._amp_foreach_non_finite_check_and_unscale_
    return lambda: (operator(tensors, found, factors()), found.item())


def _timed(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _race(contenders: Contenders, size: int, behind: set[str]) -> Cell | None:
    """``behind`` collects the peers that are too slow to be worth timing on the largest size."""
    first = {}
    for name, call in contenders.items():
        if name in behind and size == _SIZES[-1]:
            continue
        try:
            first[name] = (
                min(_timed(call, 2), _timed(call, 2)) if size < 1 << 24 else _timed(call, 2)
            )
        except (RuntimeError, TypeError):  # It has no kernel for this format.
            if name == "ours":
                raise
    if len(first) < 2:
        return None
    best = min(seconds for name, seconds in first.items() if name != "ours")
    racing = {name: s for name, s in first.items() if name == "ours" or s < _HOPELESS * best}
    behind.clear()
    behind.update(contenders.keys() - racing.keys())
    # An even number of calls, so that the values that go down and up again stay where they were.
    calls = {name: 2 * max(1, round(_SECONDS / 30 / s)) for name, s in racing.items()}
    samples: dict[str, list[float]] = {name: [] for name in racing}
    for _ in range(max(3, min(15, int(2 * _SECONDS / max(racing.values()))))):
        for name in racing:
            if not samples[name] or racing[name] < _HOPELESS * racing["ours"] or size < 1 << 24:
                samples[name].append(_timed(contenders[name], calls[name]))
    medians = {name: statistics.median(times) for name, times in samples.items()}
    ours = medians.pop("ours")
    peer = min(medians, key=medians.__getitem__)
    return Cell(size / 2**30 / ours, medians[peer] / ours, peer)


def _cells(name: str, strided: bool) -> Iterator[tuple[str, Cell | None]]:
    behind: dict[tuple[str, int], set[str]] = {(c, n): set() for c in _CALLS for n in range(2)}
    for size in _SIZES:
        array, tensor = _arrays(name, size, strided)
        for call in _CALLS:
            races = enumerate(_one_tensor(call, array, tensor))
            cells = [_race(each, size, behind[call, number]) for number, each in races]
            yield call, min(filter(None, cells), key=lambda cell: cell.ratio, default=None)
        if not ng.all_finite(tensor):
            raise RuntimeError("the values overflowed, so all_finite was timed on an early exit")
    for size in _LIST_SIZES:
        tensors = [_arrays(name, size, strided)[1] for _ in range(_LIST_LENGTH)]
        for call in _CALLS:
            yield call, _race(_many_tensors(call, tensors), size * _LIST_LENGTH, set())


def _label(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {' KMG'[unit]}iB"


def run() -> None:
    tables: dict[str, dict[str, list[Cell | None]]] = {call: {} for call in _CALLS}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name, strided in itertools.product(_DTYPES, (False, True)):
            row = f"{name.partition('_')[0]}{', strided' * strided}"
            for call, cell in _cells(name, strided):
                tables[call].setdefault(row, []).append(cell)
    headers = ["", *map(_label, _SIZES), *(f"1,000 × {_label(size)}" for size in _LIST_SIZES)]
    for call, table in tables.items():
        rows = [[row, *(str(cell or "-") for cell in cells)] for row, cells in table.items()]
        print_table(f"`{call}`: times as fast as the best peer", headers, rows)
    cells = [cell for table in tables.values() for row in table.values() for cell in row if cell]
    print(f"{sum(cell.ratio < _NOISE for cell in cells)} of {len(cells)} cells miss, in bold.\n")
    print("; ".join(f"{key}: {text}" for key, text in LEGEND.items()), end=".\n\n")
    if path := os.environ.get(_CHART):
        _draw(tables, path)


def _draw(tables: dict[str, dict[str, list[Cell | None]]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, (call, table) in zip(figure.subplots(1, 3, sharey=True), tables.items(), strict=True):
        for number, (row, cells) in enumerate(table.items()):
            ratios = [cell.ratio if cell else math.nan for cell in cells[: len(_SIZES)]]
            style = "--" if "strided" in row else "-"
            axes.plot(ratios, style, marker=".", color=f"C{number // 2}", label=row)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xticks(range(len(_SIZES)), map(_label, _SIZES), fontsize="small", rotation=30)
        axes.set(title=call, yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("times as fast as the best peer")
    figure.axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)

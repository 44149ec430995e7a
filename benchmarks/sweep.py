"""Every size, format and layout, against the fastest peer for each. It also draws the chart."""

from __future__ import annotations

import itertools
import math
import os
import statistics
import sys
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
# Each cuts its tensor from one that has this many times the elements.
_LAYOUTS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "": (1, lambda x: x),
    ", strided": (2, lambda x: x[::2]),
    ", half rows": (2, lambda x: x.reshape(-1, 128)[:, :64]),
}
_CALLS = ("all_finite", "stats", "unscale_")
_NOISE = 0.9  # Two runs of one contender differ by up to a tenth here.
_ROUNDS, _SECONDS_PER_TURN, _FAR = 11, 0.006, 3
_CHART = "NANGUARD_CHART"

# All contenders take turns with these, so that the values go down and up again and stay in range.
_SCALES, _FACTORS, _turn = (2.0, 0.5), (0.5, 2.0), itertools.cycle((0, 1)).__next__

Contenders = dict[str, Callable[[], object]]


class Cell(NamedTuple):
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


def _arrays(name: str, size: int, layout: str) -> tuple[Any, Any]:
    """A NumPy array and a torch tensor on one piece of memory."""
    spread, cut = _LAYOUTS[layout]
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    block = np.random.default_rng(0).standard_normal(1024 // dtype.itemsize) / 16
    raw = np.tile(block.astype(dtype).view(np.uint8), (size >> 10) * spread)
    tensor = torch.from_numpy(raw).clone()  # With torch's own alignment.
    return cut(tensor.numpy().view(dtype)), cut(tensor.view(getattr(torch, name)))


def _one_tensor(call: str, a: Any, t: Any) -> tuple[Contenders, Contenders]:
    """For torch and for NumPy, each with ours first. Each ends with an answer in Python."""
    ok = math.isfinite
    if call == "all_finite":
        return {
            "ours": lambda: ng.all_finite(t),
            "sum": lambda: ok(t.sum().item()),
            "mm": lambda: [ok(x.item()) for x in t.aminmax()],
            "isf": lambda: bool(t.isfinite().all()),
            "dot": lambda: ok(t.dot(t).item()),
            "amp": _amp([t], writes=False),
        }, {
            "ours": lambda: ng.all_finite(a),
            "np.sum": lambda: ok(a.sum()),
            "np.isf": lambda: np.isfinite(a).all(),
            **({"np.dot": lambda: ok(a.dot(a))} if a.ndim == 1 else {}),
        }
    if call == "stats":
        return {
            "ours": lambda: ng.stats(t),
            "mm": lambda: [x.item() for x in (*t.aminmax(), t.sum())],
        }, {"ours": lambda: ng.stats(a), "np.mm": lambda: (a.min(), a.max(), a.sum())}
    return {
        "ours": lambda: ng.unscale_(t, _SCALES[_turn()]),
        "amp": _amp([t], writes=True),
        "mul": lambda: ok(t.mul_(_FACTORS[_turn()]).sum().item()),
    }, {
        "ours": lambda: ng.unscale_(a, _SCALES[_turn()]),
        "np.mul": lambda: ok(np.multiply(a, _FACTORS[_turn()], out=a).sum()),
    }


def _many_tensors(call: str, ts: list[Any]) -> Contenders:
    if call == "all_finite":
        return {
            "ours": lambda: ng.all_finite(ts),
            "amp": _amp(ts, writes=False),
            "norm": lambda: math.isfinite(torch.stack(torch._foreach_norm(ts)).sum().item()),
        }
    if call == "stats":
        return {
            "ours": lambda: ng.scan(ts),
            "mm": lambda: torch.stack([x for t in ts for x in (*t.aminmax(), t.sum())]).tolist(),
        }
    return {"ours": lambda: ng.unscale_(ts, _SCALES[_turn()]), "amp": _amp(ts, writes=True)}


def _amp(tensors: list[Any], *, writes: bool) -> Callable[[], object]:
    found, one, factors = torch.zeros(1), torch.ones(1), [torch.tensor([x]) for x in _FACTORS]
    operator = torch._amp_foreach_non_finite_check_and_unscale_
    if writes:
        return lambda: (operator(tensors, found, factors[_turn()]), found.item())
    return lambda: (operator(tensors, found, one), found.item())


def _timed(call: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls


def _wait_for_idle_threads() -> None:
    """OpenBLAS's threads spin for over 0.1 s after their work, and would slow the next turn.

    So would a sleep, after which a core is slower for some milliseconds.
    """
    for _ in range(100):
        others, end = time.process_time() - time.thread_time(), time.perf_counter() + 0.01
        while time.perf_counter() < end:
            pass
        if time.process_time() - time.thread_time() - others < 0.001:
            return


def _race(contenders: Contenders, size: int, hopeless: set[str]) -> Cell | None:
    """A peer is ``hopeless`` at 1 GiB if it was far behind both us and the best peer at 64 MiB."""
    first = {}
    for name, call in contenders.items():
        if name in hopeless and size == _SIZES[-1]:
            continue
        try:
            first[name] = min(_timed(call, 1) for _ in range(4 if size < 1 << 24 else 1))
        except (RuntimeError, TypeError):  # It has no kernel for this format.
            if name == "ours":
                raise
    _wait_for_idle_threads()
    ours = first.pop("ours")
    if not first:
        return None
    best = min(first.values())
    racing = {"ours": ours} | {name: s for name, s in first.items() if s < _FAR * best}
    hopeless.clear()
    hopeless.update(contenders.keys() - racing.keys())
    samples: dict[str, list[float]] = {name: [] for name in racing}
    for _ in range(_ROUNDS if size < _SIZES[-1] else 3):
        for name, seconds in racing.items():
            if seconds > max(_FAR * ours, 0.05):  # More rounds would not change the verdict.
                samples[name] = [seconds]
            else:
                calls = max(1, round(_SECONDS_PER_TURN / seconds))
                samples[name].append(_timed(contenders[name], calls))
                if name == "np.dot":
                    _wait_for_idle_threads()
    medians = {name: statistics.median(times) for name, times in samples.items()}
    ours = medians.pop("ours")
    peer = min(medians, key=medians.__getitem__)
    return Cell(medians[peer] / ours, peer)


def _cells(name: str, layout: str) -> Iterator[tuple[str, Cell | None]]:
    behind: dict[tuple[str, int], set[str]] = {(c, n): set() for c in _CALLS for n in range(2)}
    for size in _SIZES:
        array, tensor = _arrays(name, size, layout)
        for call in _CALLS:
            races = list(enumerate(_one_tensor(call, array, tensor)))
            cells = [_race(each, size, behind[call, number]) for number, each in races]
            best = min((cell.ratio for cell in cells if cell), default=0)
            if cells[1] and cells[1].ratio > _FAR * best:  # NumPy's is not the one that counts.
                behind[call, 1].update(races[1][1].keys() - {"ours"})
            yield call, min(filter(None, cells), key=lambda cell: cell.ratio, default=None)
        if not ng.all_finite(tensor):
            raise RuntimeError("the values overflowed, so all_finite was timed on an early exit")
    for size in _LIST_SIZES:
        tensors = [_arrays(name, size, layout)[1] for _ in range(_LIST_LENGTH)]
        for call in _CALLS:
            yield call, _race(_many_tensors(call, tensors), size * _LIST_LENGTH, set())


def _label(size: int) -> str:
    unit = (size.bit_length() - 1) // 10
    return f"{size >> 10 * unit} {' KMG'[unit]}iB"


def run() -> None:
    tables: dict[str, dict[str, list[Cell | None]]] = {call: {} for call in _CALLS}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name, layout in itertools.product(_DTYPES, _LAYOUTS):
            row = name.partition("_")[0] + layout
            for call, cell in _cells(name, layout):
                tables[call].setdefault(row, []).append(cell)
            print(
                row,
                *(f"{c}: {', '.join(map(str, tables[c][row]))}" for c in _CALLS),
                sep="\n",
                file=sys.stderr,
            )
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
            color, style = divmod(number, len(_LAYOUTS))
            axes.plot(ratios, ("-", "--", ":")[style], marker=".", color=f"C{color}", label=row)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_xticks(range(len(_SIZES)), map(_label, _SIZES), fontsize="small", rotation=30)
        axes.set(title=call, yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("times as fast as the best peer")
    figure.axes[-1].legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    figure.savefig(path, dpi=100)

"""Scanning cached checkpoint files: speed, private memory, and how the time grows. Linux only.

It writes up to 11 GiB at a time to the temporary folder, and needs the memory to cache that.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from harness import print_table, take_turns, verdict

import nanguard as ng

_SHAPE = (4096, 1024)  # 16 MiB of float32.
_PER_GIB = 64
_MANY = 10_000
_MOST_GROWTH = 12
_MEMORY_TARGET = 200
# In a process of its own, with no framework loaded. The peak counts shared libraries too.
_PEAK = """
import re, sys, nanguard
assert nanguard.scan(sys.argv[1]).ok
print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""

_Write = Callable[[Path, int, tuple[int, ...]], None]


def run() -> None:
    speed, growth, many = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        for name, (write, load) in _FORMATS.items():
            path = Path(folder, name)
            write(path, _PER_GIB, _SHAPE)
            os.sync()  # Or the kernel would be writing the file out during the timing.
            theirs = functools.partial(_load_and_test, load, path)
            seconds = take_turns({"ours": _scanning(path), "theirs": theirs}, rounds=7, budget=20)
            ratio = seconds["theirs"] / seconds["ours"]
            times = (f"{seconds[each]:.3f}" for each in ("ours", "theirs"))
            speed.append((name, *times, f"{ratio:.1f}", "10", verdict(ratio >= 10)))
            growth += _larger(path, write)
            many += _more_tensors(path, write, load)
    headers: tuple[str, ...] = "file", "scan, s", "load and torch.isfinite, s", "ratio"
    print_table("Scanning a cached 1 GiB file", (*headers, "target", ""), speed)
    growing = "times the row above", "peak MiB", "target", ""
    print_table("Ten times the size", ("file", "s", *growing), growth)
    print_table("Ten times the tensors, each of 16 values", (*headers, *growing), many)


def _tenfold(path: Path, write: _Write, count: int, shape: tuple[int, ...]) -> tuple[Path, Path]:
    paths = path, path.with_suffix(".tenfold")
    for each, factor in zip(paths, (1, 10), strict=True):
        write(each, factor * count, shape)
    os.sync()
    return paths


def _larger(path: Path, write: _Write) -> list[list[str]]:
    paths = dict(zip(("1 GiB", "10 GiB"), _tenfold(path, write, _PER_GIB, _SHAPE), strict=True))
    seconds = take_turns({title: _scanning(each) for title, each in paths.items()}, rounds=3)
    rows = []
    for (title, each), before in zip(paths.items(), (None, seconds["1 GiB"]), strict=True):
        took, peak = seconds[title], _peak(each)
        targets = {"< 15 times": took < 15 * before} if before else {}
        targets[f"< {_MEMORY_TARGET} MiB"] = peak < _MEMORY_TARGET
        rows.append([f"{path.name}, {title}", f"{took:.3f}", *_growth(took, before, peak, targets)])
        each.unlink()
    return rows


def _more_tensors(path: Path, write: _Write, load: Callable[[Path], Any]) -> list[list[str]]:
    titles = f"{_MANY:,} tensors", f"{10 * _MANY:,} tensors"
    paths = dict(zip(titles, _tenfold(path, write, _MANY, (4, 4)), strict=True))
    contenders: dict[str, Callable[[], object]] = {}
    for title, each in paths.items():
        contenders[title] = _scanning(each)
        contenders[f"theirs, {title}"] = functools.partial(_load_and_test, load, each)
    seconds = take_turns(contenders, rounds=3)
    rows = []
    for (title, each), before in zip(paths.items(), (None, seconds[titles[0]]), strict=True):
        took, theirs = seconds[title], seconds[f"theirs, {title}"]
        targets = {f"at most {_MOST_GROWTH} times": took <= _MOST_GROWTH * before} if before else {}
        times = f"{took:.3f}", f"{theirs:.3f}", f"{theirs / took:.1f}"
        rows.append([f"{path.name}, {title}", *times, *_growth(took, before, _peak(each), targets)])
        each.unlink()
    return rows


def _growth(took: float, before: float | None, peak: float, targets: dict[str, bool]) -> list[str]:
    ratio = f"{took / before:.1f}" if before else ""
    met = verdict(all(targets.values())) if targets else ""
    return [ratio, f"{peak:.0f}", ", ".join(targets), met]


def _peak(path: Path) -> float:
    return int(subprocess.check_output([sys.executable, "-c", _PEAK, path])) / 1024


def _scanning(path: Path) -> Callable[[], None]:
    def scan() -> None:
        if not ng.scan(path).ok:
            raise AssertionError(f"{path} should be clean")

    return scan


def _load_and_test(load: Callable[[Path], Any], path: Path) -> list[bool]:
    return [bool(torch.isfinite(tensor).all()) for tensor in load(path).values()]


def _values(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _write_safetensors(path: Path, count: int, shape: tuple[int, ...]) -> None:
    """By hand, because the library would hold all of it in memory, twice."""
    data = _values(shape).tobytes()
    about = {"dtype": "F32", "shape": shape}
    places = {f"layers.{n}.weight": [n * len(data), (n + 1) * len(data)] for n in range(count)}
    header = json.dumps({name: {**about, "data_offsets": at} for name, at in places.items()})
    header += " " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.writelines([data] * count)


def _write_torch(path: Path, count: int, shape: tuple[int, ...]) -> None:
    """torch tells storages apart by identity, so each is written, though they share memory."""
    values = _values(shape)
    torch.save({f"layers.{n}.weight": torch.from_numpy(values) for n in range(count)}, path)
    if path.stat().st_size < count * values.nbytes:
        raise AssertionError("torch.save wrote shared memory only once")


_FORMATS: dict[str, tuple[_Write, Callable[[Path], Any]]] = {
    "safetensors": (_write_safetensors, safetensors.torch.load_file),
    "torch": (_write_torch, functools.partial(torch.load, weights_only=True)),
}

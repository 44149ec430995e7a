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
_MEMORY_TARGET = 200
# In a process of its own, with no framework loaded. The peak counts shared libraries too.
_PEAK = """
import re, sys, nanguard
assert nanguard.scan(sys.argv[1]).ok
print(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0])
"""

_Write = Callable[[Path, int, tuple[int, ...]], None]


def run() -> None:
    speed, growth = [], []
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
            growth += _tenfold(path, write, ("1 GiB", "10 GiB"), _PER_GIB, _SHAPE)
            growth += _tenfold(path, write, ("10,000 tensors", "100,000 tensors"), _MANY, (4, 4))
    headers = "file", "scan, s", "load and torch.isfinite, s", "ratio", "target", ""
    print_table("Scanning a cached 1 GiB file", headers, speed)
    headers = "file", "s", "times the row above", "peak MiB", "target", ""
    print_table("Ten times the size, or ten times the tensors", headers, growth)


def _tenfold(
    path: Path, write: _Write, titles: tuple[str, str], count: int, shape: tuple[int, ...]
) -> list[list[str]]:
    paths = dict(zip(titles, (path, path.with_suffix(".tenfold")), strict=True))
    for each, factor in zip(paths.values(), (1, 10), strict=True):
        write(each, factor * count, shape)
    os.sync()
    large = shape == _SHAPE
    seconds = take_turns({t: _scanning(each) for t, each in paths.items()}, 3 if large else 1)
    rows = []
    for (title, each), before in zip(paths.items(), (None, seconds[titles[0]]), strict=True):
        rows.append(_growth(f"{path.name}, {title}", seconds[title], before, each, large))
        each.unlink()
    return rows


def _growth(title: str, took: float, before: float | None, path: Path, large: bool) -> list[str]:
    peak = int(subprocess.check_output([sys.executable, "-c", _PEAK, path])) / 1024
    targets = {"< 15 times": took < 15 * before} if before else {}
    if large:
        targets[f"< {_MEMORY_TARGET} MiB"] = peak < _MEMORY_TARGET
    ratio = f"{took / before:.1f}" if before else ""
    met = verdict(all(targets.values())) if targets else ""
    return [title, f"{took:.3f}", ratio, f"{peak:.0f}", ", ".join(targets), met]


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

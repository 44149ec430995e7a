"""Threads against one thread, while twice as many processes as cores spin."""

from __future__ import annotations

import os
import subprocess
import sys
import time

import numpy as np
from harness import print_table, verdict

from nanguard.devices.protocol import Buffer
from nanguard_backends.cpu import CpuBackend

_SIZES = [1 << power for power in (16, 20, 21, 22, 24, 26, 28)]
_TURNS, _TURN_SECONDS = 6, 0.4


def run() -> None:
    backends = {"threads": CpuBackend(), "one": CpuBackend(threads=1)}
    command = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(command) for _ in range(2 * (os.cpu_count() or 1))]
    rows = []
    try:
        for size in _SIZES:
            buffers = [Buffer.from_array(np.ones(size // 4, np.float32))]
            seconds, calls = dict.fromkeys(backends, 0.0), dict.fromkeys(backends, 0)
            for name in [*backends] * _TURNS:
                # A pause after a slow region ends while the other takes its turn, so each turn
                # starts at its worst.
                start = time.perf_counter()
                while (elapsed := time.perf_counter() - start) < _TURN_SECONDS:
                    backends[name].find_nonfinite(buffers)
                    calls[name] += 1
                seconds[name] += elapsed
            many, one = (seconds[name] / calls[name] for name in backends)
            figures = f"{1e3 * many:.3f}", f"{1e3 * one:.3f}", f"{many / one:.2f}"
            rows.append((f"{size >> 10:,}", *figures, "≤ 2", verdict(many <= 2 * one)))
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    headers = "KiB", "mean ms", "one thread, mean ms", "ratio", "target", ""
    print_table(f"Finding non-finite values beside {len(spinners)} busy processes", headers, rows)

"""A million calls on eight threads, amid forks and data-loader workers. Linux only.

Fails on a wrong answer, a hang, or growth in memory, references, threads or open files.
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import itertools
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nanguard as ng
from nanguard_backends.cpu._native import parallel_regions

THREADS, ROUNDS, WARM_UP_ROUNDS = 8, 10, 2
SMALL_CALLS_PER_LARGE = 100
SECONDS_TO_CALL_IT_A_HANG = 300
# A leak of one object in any one kind of small call would come to over 50,000.
ALLOWED_GROWTH = {"KiB": 4096, "blocks": 1000, "references": 0, "threads": THREADS, "files": 0}

Call = Callable[[], object]
"""Makes one call, and returns whether the outcome was right."""


def raises(expected: type[Exception], function: Callable[..., object], *arguments: Any) -> bool:
    try:
        function(*arguments)
    except expected:
        return True
    return False


class Workload:
    """One thread's tensors, and the calls on them."""

    def __init__(self, file: Path) -> None:
        self.tensors: list[Any] = []
        self.small = self._calls(1000)
        self.large = self._calls(1 << 20)
        self.large.append(lambda: ng.scan(file).bad.keys() == {"bad"})

    def _calls(self, size: int) -> list[Call]:
        good, bad = np.ones(size, np.float32), np.ones(size, np.float16)
        torch_good, torch_bad = torch.ones(size, dtype=torch.bfloat16), torch.ones(size)
        bad[-2], torch_bad[7] = np.nan, -np.inf
        strided, frozen = bad[::-1], np.broadcast_to(good, (2, size))
        self.tensors += [good, bad, torch_good, torch_bad, strided, frozen]
        return [
            lambda: ng.all_finite(good),
            lambda: not ng.all_finite(torch_bad),
            lambda: not ng.all_finite({"a": torch_good, "b": [strided]}),
            lambda: ng.stats(strided).first_bad == (1,),
            lambda: ng.stats(torch_good).mean == 1,
            lambda: ng.scan({"a": good, "b": torch_bad}).bad.keys() == {"b"},
            lambda: ng.check(torch_good) is torch_good,
            lambda: not ng.unscale_([good, torch_good], 0.5) and good[-1] == 2,
            lambda: not ng.unscale_([good, torch_good], 2.0) and good[-1] == 1,
            lambda: ng.unscale_(torch_bad, 1.0),
            lambda: raises(ng.NonFiniteError, ng.check, bad),
            lambda: raises(ValueError, ng.unscale_, [torch_good, frozen], 2.0),
            lambda: raises(TypeError, ng.all_finite, [good, object()]),
        ]

    def run(self, least: int) -> int:
        made = 0
        for calls in itertools.cycle([self.large, *[self.small] * SMALL_CALLS_PER_LARGE]):
            for call in calls:
                if not call():
                    raise AssertionError(f"wrong outcome on line {call.__code__.co_firstlineno}")
            made += len(calls)
            if made >= least:
                break
        return made


def in_a_fork(work: Workload) -> None:
    if not (pid := os.fork()):
        signal.alarm(SECONDS_TO_CALL_IT_A_HANG)
        try:
            work.run(1)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    if status := os.waitpid(pid, 0)[1]:
        raise AssertionError(f"a forked child ended with wait status {status}")


def in_loader_workers(work: Workload) -> None:
    loader = torch.utils.data.DataLoader(
        [1] * 4, None, num_workers=2, collate_fn=work.run, multiprocessing_context="fork"
    )
    if list(loader) != [len(work.large)] * 4:
        raise AssertionError("the data loader's workers did not make their calls")


def usage(workloads: list[Workload]) -> dict[str, int]:
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "KiB": pages * os.sysconf("SC_PAGE_SIZE") >> 10,
        "blocks": sys.getallocatedblocks(),
        "references": sum(sys.getrefcount(each) for work in workloads for each in work.tensors),
        "threads": len(os.listdir("/proc/self/task")),
        "files": len(os.listdir("/proc/self/fd")),
    }


def soak(calls: int, file: Path) -> list[str]:
    """Returns the measures that grew."""
    own, *others = workloads = [Workload(file) for _ in range(THREADS + 1)]
    made, forks, history, start = 0, 0, [], time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(WARM_UP_ROUNDS + ROUNDS):
            faulthandler.dump_traceback_later(SECONDS_TO_CALL_IT_A_HANG, exit=True)
            running = [pool.submit(work.run, calls // ROUNDS // THREADS) for work in others]
            # While the threads are busy, so that a fork can catch them holding any lock.
            for _ in range(5):
                in_a_fork(own)
                forks += 1
            in_loader_workers(own)
            made += own.run(1) + sum(each.result() for each in running)
            history.append(usage(workloads))
            figures = ", ".join(f"{count:,} {name}" for name, count in history[-1].items())
            print(f"{made:>9,} calls: {figures}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    growth = {name: history[-1][name] - history[WARM_UP_ROUNDS - 1][name] for name in history[0]}
    print(f"{forks} forks, {2 * len(history)} loader workers, {parallel_regions():,} thread teams")
    print(f"{time.monotonic() - start:.0f} s; growth after the warm-up: {growth}")
    return [name for name, count in growth.items() if count > ALLOWED_GROWTH[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="after the warm-up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.npz")
        np.savez(file, good=np.ones(1000), bad=np.array([1, np.nan]))
        if grown := soak(arguments.calls, file):
            sys.exit(f"These grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()

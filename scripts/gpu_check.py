"""Builds nanguard offline, and tests and times it on a GPU."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD_SECONDS, SIDE_BY_SIDE_SECONDS, BENCHMARK_SECONDS = 120, 300, 140
TEST_SECONDS = 120
LINE_WIDTH, DETAIL_CHARACTERS = 200, 1100
# It may begin in the middle of a line of pytest's.
_SANITIZER_SAYS = re.compile(r"(?<!=)={9} +(?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*)")
_PACKAGES = re.compile(r"(?i)(torch|jax|cupy.*|numpy|cython|setuptools|pytest|nvidia-nccl.*)")


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: Sequence[str] = ()
    tests: Sequence[str] = ()
    """Arguments for pytest, which runs after the command."""
    launcher: Sequence[str] = ()
    test_seconds: float = TEST_SECONDS
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    text: str


def _sanitized(tool: str, cases: str) -> Step:
    # With CuPy's arrays and our kernels alone: the frameworks' would take most of the time.
    launcher = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--print-limit", "20"]
    launcher += [
        "--kernel-name",
        "regex=^(find|stats|unscale|master)_",
        "--show-backtrace",
        "device",
    ]
    # Libraries probe the driver with calls that are meant to fail, and each would count.
    launcher += ["--report-api-errors", "no"]
    tests = [_KERNEL_TESTS, "-k", f"test_conformance and cupy and ({cases})"]
    seconds = SIDE_BY_SIDE_SECONDS
    return Step(tool, seconds, tests=tests, launcher=launcher, test_seconds=seconds)


_KERNEL_TESTS = "tests/gpu/test_on_gpu.py"
_RUN_ONCE = [_KERNEL_TESTS, "tests/gpu/test_script.py"]
_ALL_OTHERS = ["tests/gpu", *(f"--ignore={file}" for file in _RUN_ONCE)]
BUILD = Step(
    "build", BUILD_SECONDS, [sys.executable, "setup.py", "build", "--build-lib", "../site"]
)
SIDE_BY_SIDE = [
    Step(
        "kernels",
        SIDE_BY_SIDE_SECONDS,
        [sys.executable, "-m", "nanguard", "backends"],
        _RUN_ONCE,
    ),
    Step("with-cupy", SIDE_BY_SIDE_SECONDS, tests=_ALL_OTHERS),
    Step(
        "without-cupy",
        SIDE_BY_SIDE_SECONDS,
        tests=_ALL_OTHERS,
        environment={"WITHOUT_BACKEND": "1"},
    ),
    _sanitized("memcheck", "views or first_and_last"),
    _sanitized("racecheck", "mixtures"),
]
BENCHMARK = Step("benchmark", BENCHMARK_SECONDS, [sys.executable, "benchmarks/run.py", "gpu"])


class Runner:
    """Runs steps in ``work``, each with a log of its own in ``logs``."""

    def __init__(self, work: Path, logs: Path) -> None:
        self._work, self._logs = work, logs
        self.stopping = threading.Event()
        path = filter(None, [str(work / "site"), os.environ.get("PYTHONPATH")])
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "COLUMNS": str(LINE_WIDTH),
            "DEVICE": "cuda",
            "WITHOUT_BACKEND": "",
            "JAX_PLATFORMS": "cuda",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }

    def run(self, step: Step, folder: str = "run", heading: str = "") -> Result:
        start, log = time.monotonic(), self._logs / f"{step.name}.log"
        journal = self._work / f"{step.name}.jsonl"
        log.write_text(heading)
        journal.write_text("")

        def call(command: Sequence[str]) -> str | None:
            return self._call(command, step, self._work / folder, log, start + step.seconds)

        problems = [call(step.command)] if step.command else []
        tests: dict[str, tuple[str, str]] = {}
        while step.tests:
            command = [*step.launcher, sys.executable, "-m", "pytest", "-vs", "--tb=short"]
            command += ["-p", "gpu_journal", "--continue-on-collection-errors"]
            command += [f"--journal={journal}", f"--test-seconds={step.test_seconds}"]
            known = len(journal.read_text().splitlines())
            problem = call([*command, *step.tests])
            events = [json.loads(line) for line in journal.read_text().splitlines()[known:]]
            tests.update({test: (how, why) for test, how, why in events if how != "restart"})
            last, outcome, _ = events[-1] if events else ("", "", "")
            if outcome == "running":
                tests[last] = "failed", f"it hung or crashed: {problem}"
            # A process that began no test would not begin one the next time either.
            resumes = outcome in ("running", "restart") and time.monotonic() < start + step.seconds
            # 5 is pytest's status for no tests, as when the one that died was the last.
            if not (known and not events and problem == "exit status 5"):
                problems.append(problem)
            if not resumes or self.stopping.is_set():
                break
        return _result(step, time.monotonic() - start, problems, tests, log)

    def _call(
        self, command: Sequence[str], step: Step, folder: Path, log: Path, deadline: float
    ) -> str | None:
        """What went wrong, if anything did."""
        with log.open("a") as output:
            print(f"\n$ {shlex.join(command)}", file=output, flush=True)
            try:
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env={**self._environment, **step.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
            except OSError as error:
                print(error, file=output)
                return f"{command[0]} could not be started"
        while process.poll() is None:
            if self.stopping.wait(0.05) or time.monotonic() > deadline:
                os.killpg(process.pid, signal.SIGKILL)
                # A process that is stuck in the driver may not die.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                return f"stopped at the step's limit of {step.seconds:g} s"
        status = process.returncode
        return f"signal {-status}" if status < 0 else f"exit status {status}" if status else None


def _result(
    step: Step,
    seconds: float,
    problems: Sequence[str | None],
    tests: Mapping[str, tuple[str, str]],
    log: Path,
) -> Result:
    counts = Counter(outcome for outcome, _ in tests.values())
    notes = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    if missed := log.read_text(errors="replace").count("| MISSED"):
        notes.append(f"targets missed: {missed}")
    wrong = list(dict.fromkeys(filter(None, problems)))
    if step.tests and not (wrong or counts["passed"] or counts["failed"]):
        wrong.append("no test ran")
    passed = not wrong and not counts["failed"]
    line = f"{step.name:<13}{'ok' if passed else 'FAILED':<7}{seconds:4.0f} s  "
    lines = [(line + ", ".join(notes + wrong)).rstrip()[:LINE_WIDTH]]
    if not passed:
        output = [line for line in log.read_text(errors="replace").splitlines() if line.strip()]
        found = [match[1] for line in output if (match := _SANITIZER_SAYS.search(line))][:3]
        last_command = max(n for n, line in enumerate(output) if line.startswith("$ "))
        lines += _fitted([*found, *_failures(tests)] or output[last_command + 1 :][-4:])
    return Result(step.name, passed, "\n".join(lines))


def _failures(tests: Mapping[str, tuple[str, str]]) -> list[str]:
    """A line for each message, since one fault tends to fail many tests."""
    by_message = defaultdict(list)
    for test, (outcome, message) in tests.items():
        if outcome == "failed":
            by_message[message.strip().partition("\n")[0]].append(test.rpartition("::")[2])
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {message}"
        for message, (first, *others) in by_message.items()
    ]


def _fitted(lines: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for line in lines:
        line = f"    {line.strip()}"[:LINE_WIDTH]
        if sum(map(len, kept)) + len(line) > DETAIL_CHARACTERS:
            return [*kept, f"    and {len(lines) - len(kept)} more in the log"]
        kept.append(line)
    return kept


def copy_sources(work: Path) -> None:
    """setuptools before 77 rejects our pyproject.toml, and setup.py alone can build the code."""
    built = shutil.ignore_patterns("__pycache__", "*.so")
    for folder, names in {
        "source": ["nanguard", "backends", "setup.py"],
        "run": ["tests", "benchmarks", "scripts", "pyproject.toml"],
        "site": ["scripts/gpu_journal.py"],
    }.items():
        (work / folder).mkdir()
        for path in (ROOT / name for name in names):
            if path.is_dir():
                shutil.copytree(path, work / folder / path.name, ignore=built)
            else:
                shutil.copy(path, work / folder)


def _versions() -> str:
    found = {f"{d.name} {d.version}" for d in metadata.distributions() if _is_relevant(d.name)}
    return ", ".join([f"Python {sys.version.split()[0]}", *sorted(found, key=str.lower)])


def _is_relevant(name: str | None) -> bool:
    return bool(name and _PACKAGES.fullmatch(name))


def _run_all(runner: Runner) -> list[Result]:
    def shown(result: Result) -> Result:
        print(result.text, flush=True)
        return result

    with ThreadPoolExecutor(len(SIDE_BY_SIDE)) as pool:
        try:
            results = [shown(pool.submit(runner.run, BUILD, "source", _versions()).result())]
            for steps in (SIDE_BY_SIDE, [BENCHMARK]) if results[0].passed else ():
                running = [pool.submit(runner.run, step) for step in steps]
                results += [shown(done.result()) for done in as_completed(running)]
            return results
        finally:
            runner.stopping.set()  # Ctrl-C does not reach the steps' own process groups.


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu_check.sh", description=__doc__)
    parser.add_argument("log_folder", nargs="?", help="by default, a new temporary folder")
    logs = Path(parser.parse_args().log_folder or tempfile.mkdtemp(prefix="gpu-check-")).resolve()
    try:
        logs.mkdir(parents=True, exist_ok=True)
        for step in (BUILD, *SIDE_BY_SIDE, BENCHMARK):  # Or an old log could pass for this run's.
            (logs / f"{step.name}.log").unlink(missing_ok=True)
        (logs / f"{BUILD.name}.log").touch()
    except OSError as error:
        parser.error(f"cannot write logs: {error}")
    print(f"Each step's whole output goes to {logs}/STEP.log", flush=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        copy_sources(Path(work))
        results = _run_all(Runner(Path(work), logs))
    failed = [result.name for result in results if not result.passed]
    print(f"Failed: {', '.join(failed)}" if failed else "Every step passed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

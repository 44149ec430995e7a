"""A pytest plugin that records each result at once, and carries on where an earlier process died.

A hang cannot be interrupted, and after a device-side assert every CUDA call of a process fails.
Either one ends the process, and gpu_check.py starts another for the tests that remain.
"""

from __future__ import annotations

import faulthandler
import json
import sys
from collections.abc import Generator
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="a file of JSON lines: test, outcome, message")
    parser.addoption("--test-seconds", type=float, help="the time limit of one test")


def pytest_configure(config: pytest.Config) -> None:
    journal = Journal(config.getoption("journal"), config.getoption("test_seconds"))
    config.pluginmanager.register(journal)


class Journal:
    def __init__(self, path: Path, test_seconds: float) -> None:
        self._path, self._test_seconds = path, test_seconds
        self._has_failed = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        begun = {json.loads(line)[0] for line in self._path.read_text().splitlines()}
        items[:] = [item for item in items if item.nodeid not in begun]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._record(item.nodeid, "running")
        self._has_failed = False
        faulthandler.dump_traceback_later(self._test_seconds, exit=True)
        result = yield
        if _device_is_lost():
            if not self._has_failed:
                self._record(item.nodeid, "failed", "it left the device unusable")
            self._record(item.nodeid, "restart")
            pytest.exit("the device is unusable in this process", pytest.ExitCode.TESTS_FAILED)
        faulthandler.cancel_dump_traceback_later()
        return result

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record_failure(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._record_failure(report)
        elif (report.skipped or report.when == "call") and not self._has_failed:
            self._record(report.nodeid, report.outcome)

    def _record_failure(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        # pytest prints tracebacks at the end, which this process may not reach.
        print(f"\n{report.longreprtext}", flush=True)
        if not self._has_failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else report.longreprtext.strip().splitlines()[-1]
            self._record(report.nodeid, "failed", message)
        self._has_failed = True

    def _record(self, test: str, outcome: str, message: str = "") -> None:
        with self._path.open("a") as file:
            print(json.dumps([test, outcome, message]), file=file)


def _device_is_lost() -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elif cupy and cupy.cuda.is_available():
            cupy.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        return True
    return False

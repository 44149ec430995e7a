"""Run a Python script, unchanged, and name the operation behind a NaN or an Inf."""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
import threading
import traceback

from ..report import Level, NonFiniteError
from ..report import finding as findings
from ..report.render.display import show
from ..report.render.document import Fields, Line
from ..tracing import Trace
from .status import CLEAN, NON_FINITE

_OPTIONS = {
    "level": ("LEVEL", "raise stops at a finding; warn, overflow and all print and go on"),
    "only_ops": ("OPS", "hear only of these ops, separated by commas"),
    "skip_ops": ("OPS", "never blame these ops"),
    "skip_phases": (
        "PHASES",
        "never blame input, forward, backward, optimizer, loss or communication",
    ),
    "skip_tensors": ("OP:NAME", "never blame these ops for tensors whose name contains NAME"),
    "steps": ("STEPS", "trace only these steps, such as 3, 10-20 or 100-"),
    "log": ("FILE", "append every op's figures to this file, as JSON Lines"),
}
# JAX and NumPy have no optimizer to watch, so the variables that a script ends with must tell.
_RESULTS = ("loss", "params", "weights", "grads")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nanguard run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument(
        "--stop-at-first",
        action="store_true",
        default=None,
        help="stop at the first non-finite output, harmful or not",
    )
    for name, (metavar, about) in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=about)
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in (*_OPTIONS, "stop_at_first")}
    # Not as a warning, which many scripts turn off.
    running = Trace(None, options, lambda text: show([Line(f"nanguard: {text}")], sys.stderr))
    is_module = arguments.module is not None
    command = [*(arguments.module or ()), *arguments.script]
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise ValueError("give a script to run, or -m and a module")
    target = command[0]
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    sys.argv, sys.path[:0] = command, [folder]
    if is_module and not importlib.util.find_spec(target.partition(".")[0]):
        raise ValueError(f"there is no module named {target!r}")
    if not is_module:
        os.stat(target)

    status = CLEAN
    try:
        with running:
            _execute(target, running, is_module=is_module)
    except SystemExit as leaving:
        status = _status_of(leaving.code)
    except Exception as error:
        status = 1
        cause = error.__cause__ if isinstance(error, NonFiniteError) and error.finding else error
        if cause is not None:
            _print_traceback(cause)
    return _conclude(running, status)


def _execute(target: str, running: Trace, *, is_module: bool) -> None:
    from ..tracing.spreading import is_pool_thread

    leaving, variables = None, {}
    try:
        if is_module:
            variables = runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            variables = runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as error:
        leaving = error
        scopes = (frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__))
        variables = next((each for each in scopes if each.get("__name__") == "__main__"), {})
    for thread in threading.enumerate():  # As Python does before it exits.
        if not (thread.daemon or thread is threading.current_thread() or is_pool_thread(thread)):
            thread.join()
    running._left_behind({n: variables[n] for n in _RESULTS if n in variables})
    if leaving is not None:
        raise leaving


def _status_of(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or CLEAN
    print(code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> None:
    """From the script's own first frame."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").startswith(
        ("nanguard", "runpy", "contextlib")
    ):
        start = start.tb_next
    traceback.print_exception(type(error), error, start)


def _conclude(running: Trace, status: int) -> int:
    sys.stdout.flush()
    if running.finding is not None:
        if running._level is Level.RAISE:  # Otherwise it was printed when it happened.
            running.finding.print()
        return NON_FINITE
    if (first := running.first_origin) is not None:
        note = (
            f"nanguard: {findings.origin_of(first)}, but was not seen to do harm. In case it did:"
        )
        facts = [("inside", first.inside), ("cause", first.cause), ("try", first.hint)]
        advice = "To make a bad result fail the run, pass it to nanguard.check."
        blocks = Line(note, "dim"), Fields([fact for fact in facts if fact[1]]), Line(advice, "dim")
        show([*blocks], sys.stderr)
    return status

"""Show where two trace logs, or two checkpoints, first differ."""

from __future__ import annotations

import argparse
import math

from ..report.render.display import show
from .status import CLEAN, FAILED, UNCHECKED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 no difference, 1 they differ, 2 could not compare."
    parser.add_argument("a", metavar="A", help="a trace log, or a checkpoint file or folder")
    parser.add_argument("b", metavar="B", help="another of the same kind, in any format")
    for name, kind in (("--rtol", "relative"), ("--atol", "absolute")):
        about = f"the {kind} tolerance (default: chosen for the dtypes)"
        parser.add_argument(name, type=_tolerance, metavar="X", help=about)
    parser.add_argument("--all", action="store_true", help="list every tensor that differs")
    parser.add_argument("--json", action="store_true", help="print the differences as JSON")


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"expected a finite number of at least 0, not {text!r}")
    return value


def run(arguments: argparse.Namespace) -> int:
    from ..compare import Tolerance, compare

    result = compare(arguments.a, arguments.b, Tolerance(arguments.rtol, arguments.atol))
    if arguments.json:
        print(result.to_json())
    else:
        show(result.document(everything=arguments.all))
    return UNCHECKED if result.unread else FAILED if result.differences else CLEAN

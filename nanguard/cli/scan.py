"""Check checkpoint files and folders for NaN and Inf, and find the last clean one."""

from __future__ import annotations

import argparse
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator

from ..devices import registry
from ..report import Level, fitting
from ..report.builder import ReportBuilder
from .status import CLEAN, NON_FINITE, UNCHECKED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a file of tensors, such as safetensors, torch, Keras, ONNX or NumPy, or a folder",
    )
    parser.add_argument("--json", action="store_true", help="print every tensor as JSON")
    parser.add_argument("--all", action="store_true", help="list the healthy tensors too")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the tensors or files that match, such as '*.mask'; may be repeated",
    )
    parser.add_argument(
        "--strict", action="store_true", help="also fail an Inf that looks deliberate, as in a mask"
    )
    parser.add_argument(
        "--level",
        help="what to list: raise or warn, the bad tensors; overflow, also those too large for "
        "float16; all, every one (default: NANGUARD_LEVEL)",
    )
    parser.add_argument(
        "--fits",
        metavar="FORMAT",
        help="also list the tensors that a cast to this format, such as float16, would overflow "
        "or mostly flush to zero",
    )
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="spread the files over this Dask cluster, whose workers must see the same paths",
    )


def run(arguments: argparse.Namespace) -> int:
    from .. import checkpoints
    from ..checkpoints import cluster

    level = Level.parse(arguments.level, "--level")
    fits = None if arguments.fits is None else fitting.target(arguments.fits, "--fits")
    registry.require("cpu")
    listing = checkpoints.find(arguments.paths, lenient=True)
    builder = ReportBuilder(arguments.skip, arguments.strict)
    with _progress_bar(sum(file.size for file in listing.files)) as progress:
        if arguments.scheduler is None:
            report = checkpoints.report_of(listing, builder, progress, fits=fits)
        else:
            with cluster.connected(arguments.scheduler, progress) as spread:
                report = checkpoints.report_of(listing, builder, fits=fits, spread=spread)
    if arguments.json:
        print(report.to_json())
    else:
        report.print(level=Level.ALL if arguments.all else level)
    return UNCHECKED if report.unread else NON_FINITE if report.bad else CLEAN


@contextlib.contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], object] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TimeRemainingColumn()
    console = Console(stderr=True)
    with progress.Progress("Scanning", *columns, console=console, transient=True) as bar:
        yield functools.partial(bar.advance, bar.add_task("", total=total))

"""Draw each layer's largest magnitude over the steps of a log."""

from __future__ import annotations

import argparse
import importlib.util
import io
from pathlib import Path

from ..base.errors import printable
from ..report import events
from ..report.render import plot
from ..report.render.summary import plural
from .status import CLEAN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG", help="written by a Guard or by a trace")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the picture to write: .png, .svg or .pdf",
    )


def run(arguments: argparse.Namespace) -> int:
    log, output = arguments.log, arguments.output
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("plot needs Matplotlib: pip install 'nanguard[plot]'")
    if output.exists() and output.samefile(log):
        raise ValueError(f"the picture would overwrite the log, {log}")
    curves = plot.Curves.read(events.records(log))
    layers = {name for panel in curves.panels.values() for name, steps in panel.items() if steps}
    if not layers and not curves.incidents:
        raise ValueError(f"{log} holds no figures of any layer")
    picture = io.BytesIO()  # So that a failure leaves an older picture as it was.
    plot.figure(curves, log.name).savefig(picture, format=output.suffix[1:] or "png", dpi=110)
    output.write_bytes(picture.getvalue())
    counts = plural(len(layers), "layer"), plural(len(curves.incidents), "incident")
    print(f"Drew {' and '.join(counts)} in {printable(str(output))}")
    return CLEAN

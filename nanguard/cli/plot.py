"""Draw a log's loss, gradients, learning rate and layers over its steps."""

from __future__ import annotations

import argparse
import importlib.util
import io
import os
import shutil
from pathlib import Path

from ..base.errors import printable, warn_safely
from ..report import events, storage
from ..report.render import plot
from ..report.render.summary import plural
from .status import CLEAN

_ALWAYS_TOLD = "layer", "incident"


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
    if curves.lost:
        warn_safely(f"{log} is incomplete: {events.describe_loss(curves.lost)}")
    layers = {name for panel in curves.panels.values() for name, steps in panel.items() if steps}
    counts = {
        "step": len(curves.steps_of_history()),
        "layer": len(layers),
        "warning": len(curves.warnings),
        "rollback": len(curves.rollbacks),
        "incident": len(curves.incidents),
    }
    if not any(counts.values()):
        raise ValueError(f"{log} holds no figures of any step or layer")
    picture = io.BytesIO()
    plot.figure(curves, log.name).savefig(picture, format=output.suffix[1:] or "png", dpi=110)
    _save(output, picture.getvalue())
    *most, last = (plural(n, noun) for noun, n in counts.items() if n or noun in _ALWAYS_TOLD)
    print(f"Drew {', '.join(most)} and {last} in {printable(str(output))}")
    return CLEAN


def _save(output: Path, picture: bytes) -> None:
    target = Path(os.path.realpath(output))
    if not _is_stream(output) and os.access(target.parent, os.W_OK) and not target.is_symlink():
        try:
            with storage.drafted(target.parent) as private:
                with open(draft := private / target.name, "wb") as file:
                    file.write(picture)
                    file.flush()
                    os.fsync(file.fileno())
                if _replaces(draft, target):
                    return
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(output)) from None
    # A file that cannot be replaced is overwritten, if possible once a draft has shown the room.
    output.write_bytes(picture)


def _is_stream(output: Path) -> bool:
    """/dev/stdout and its like may lead to an ordinary file, which another process holds open."""
    if not output.exists():
        return False
    while True:
        if Path(os.path.realpath(output.parent)) == Path(os.path.realpath("/dev/fd")):
            return True
        if not output.is_symlink():
            return not output.is_file()
        output = output.parent / output.readlink()


def _replaces(draft: Path, target: Path) -> bool:
    """It does not if the file would lose its owner or its other names, or is read-only."""
    try:
        if target.exists():
            old, new = target.stat(), draft.stat()
            is_alike = (old.st_uid, old.st_gid, old.st_nlink) == (new.st_uid, new.st_gid, 1)
            if not (is_alike and os.access(target, os.W_OK)):
                return False
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError:  # As for a file that is mounted into a container.
        return False
    return True

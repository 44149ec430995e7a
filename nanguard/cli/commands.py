"""Reads the command line. Each command is a module with ``add_arguments`` and ``run``."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from .. import __version__
from ..base.errors import BackendError, printable
from . import backends, demo, diff, plot, run, scan
from .status import INTERRUPTED, UNCHECKED

COMMANDS = {
    "demo": demo,
    "scan": scan,
    "run": run,
    "diff": diff,
    "plot": plot,
    "backends": backends,
}


def dispatch(argv: Sequence[str], *, is_program: bool) -> int:
    """``is_program`` says that the interpreter exits once this returns."""
    parser = argparse.ArgumentParser(
        prog="nanguard",
        description="Find the operation behind a NaN or an Inf, guard a run, or scan checkpoints.",
        epilog="Exit status: 0 clean, 1 NaN or Inf found, 2 could not check.",
    )
    parser.add_argument("--version", action="version", version=f"nanguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        about = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        module.add_arguments(command)
    if is_run := list(argv[:1]) == ["run"]:
        options, script = run.split(argv[1:])
        arguments = parser.parse_args(["run", *options])
        vars(arguments).update(script=script, is_program=is_program)
    else:
        arguments = parser.parse_args(argv)

    try:
        if is_run:  # A script's warnings and streams are its own.
            return run.run(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        if is_run and is_program:
            raise
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would try the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, TypeError, BackendError) as error:
        print(f"nanguard: error: {printable(str(error))}", file=sys.stderr)
    except Exception as error:
        print(f"nanguard: internal error: {printable(repr(error))}", file=sys.stderr)
    return UNCHECKED


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(printable(str(message)), file=sys.stderr)

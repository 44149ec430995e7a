"""Run an unchanged script: name the operation behind its NaN or, with --guard, keep it safe."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Sequence

from ..base.patching import Undo
from .launching import options, process, watches
from .launching.plan import Plan
from .launching.script import Script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "nanguard run [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.epilog = "Each option is also an environment variable, such as NANGUARD_SKIP_OPS."
    for option in options.ALL:
        if option.metavar:
            parser.add_argument(option.flag, metavar=option.metavar, help=option.about)
        else:
            parser.add_argument(option.flag, action="store_true", default=None, help=option.about)
    parser.add_argument(
        "--log-file", dest="log", metavar="FILE", help="the same as --log, for use under torchrun"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our options, and the script's command, of which argparse would reject or drop some words."""
    with_values = {"--log-file", *(option.flag for option in options.ALL if option.metavar)}
    place = 0
    while place < len(words):
        word = words[place]
        if word in ("-", "--") or word.startswith("-m") or not word.startswith("-"):
            break
        place += 2 if word in with_values else 1
    return list(words[:place]), list(words[place:])


def run(arguments: argparse.Namespace) -> int:
    outer = Plan.inherited()
    plan = Plan.new(*options.choose(vars(arguments), outer), outer)
    watches.make(plan).validate()
    script = Script.parse(arguments.script)
    # A program changes nothing back, for the script's daemon threads and finalizers still run.
    with contextlib.nullcontext(Undo()) if arguments.is_program else Undo() as undo:
        script.become_main(undo)
        script.validate()
        plan.export(undo)
        return process.run(script, plan, is_program=arguments.is_program)

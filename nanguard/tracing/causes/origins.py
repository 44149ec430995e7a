"""The causes that are known without a look at the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...base.errors import quoted
from ...devices.protocol import Index, Stats
from ...report.finding import short_path
from ...report.render.summary import plural
from ..operands import Kinds
from ..ops import Kernel, Op
from .cause import Cause, Code

UNINITIALISED = Cause(
    Code.UNINITIALISED,
    "no op was seen to write these values, so this memory was probably never initialised",
    "fill it before it is read, or make it with zeros; a parameter needs an init call",
)
WORKSPACE = Cause(
    Code.UNKNOWN,
    "it is in a workspace that this op keeps for its backward pass, where it may be only padding",
    "use only the part of that result which belongs to real rows",
)
RECEIVED = Cause(
    Code.OTHER_RANK,
    "it was received from another process",
    "read the finding of the rank that made it",
)
FORESEEN = (Code.UNINITIALISED, Code.OTHER_RANK)
"""These are put on memory before its values are known."""
_MOST_LINES = 6
_UNSEEN = {False: "whose own ops cannot be traced", True: "of which only some calls are traced"}


def only_compiled(op: Op) -> Cause:
    text = f"it arises only when {op.kernel} is compiled, and not when its ops run one by one"
    if lines := [f"{short_path(file)}:{number}" for file, number in op.find_fused()]:
        more = f" and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
        text += f". Compiling just the ops of {', '.join(lines[:_MOST_LINES])}{more} is enough"
    hint = (
        "fused ops round differently, so look for a result at the very edge of its range, such "
        "as a difference that should be 0 under a root or a log, and clamp it"
    )
    return Cause(Code.COMPILED_ONLY, text, hint)


def opaque(op: Op) -> Cause:
    return Cause(
        Code.UNTRACED,
        f"it arose inside {op.kernel}, whose own operations ran untraced",
        f"call the function that {op.kernel} is given by itself, under nanguard.explain",
    )


def in_kernel(op: Op) -> Cause:
    inside = f"inside {op.kernel}, whose own operations ran untraced"
    if op.foreign is Kernel.INFERRED:
        text = (
            f"it probably arose in a kernel that wrote to this memory for {op.kernel}, and whose "
            "own operations ran untraced; or else that left part of the memory unwritten"
        )
    elif any(each.kinds for each in op.inputs):
        text = f"it arose {inside}"
    else:
        text = f"it arose {inside}. Its inputs were finite"
    hint = "compare the kernel with plain operations on the same inputs"
    return Cause(Code.UNTRACED, text, hint)


def bad_rate(name: str, rate: float) -> Cause:
    text = f"the learning rate for {name} is {rate}"
    return Cause(Code.BAD_LEARNING_RATE, text, "check the schedule")


def written(kinds: Kinds) -> Cause:
    hint = "use a finite value, or keep these elements out of what follows"
    return Cause(Code.GIVEN_AS_VALUE, f"{kinds.word()} was given as a value, not computed", hint)


def uninitialised(name: str) -> Cause:
    return UNINITIALISED._replace(
        text=f"no op was seen to write {name}, so it was probably never initialised",
        hint=f"initialise or load {name} before it is used. After to_empty, load_state_dict does "
        "not fill a buffer that is not persistent: compute that again",
    )


class Entry(NamedTuple):
    """Bad values that no traced op made."""

    stats: Stats
    kinds: Kinds
    first: Index | None
    argument: str | None
    is_converted: bool = False
    """They were seen to come from NumPy or from a list."""
    is_assumed: bool = False
    """They are an argument's, and were not followed from there."""
    sample: int | None = None

    def figures(self) -> str:
        count = self.stats.num_nan if self.kinds & Kinds.NAN else self.stats.num_inf
        return f"{count:,} {self.kinds.word()} among its {plural(self.stats.numel, 'value')}"


class Library(NamedTuple):
    name: str
    advice: str = ""
    """How to see inside it."""
    is_partly_traced: bool = False


def bad_state(entry: Entry, name: str) -> Cause:
    return Cause(
        Code.BAD_OPTIMIZER_STATE,
        f"the optimizer's {name} was bad before this step, with {entry.figures()}",
        "check the optimizer's settings, and any state that was loaded into it",
    )


def bad_weight(entry: Entry, name: str) -> Cause:
    return Cause(
        Code.BAD_WEIGHTS,
        f"{name} was bad before this line used it, with {entry.figures()}",
        "scan the checkpoint that it came from, with `nanguard scan FILE`, and load a clean one. "
        "If the file is clean, or there is none, trace the code that wrote this tensor",
    )


def bad_input(entry: Entry) -> Cause:
    where, what = f", the first at {list(entry.first)}" if entry.first else "", "those values"
    if entry.sample is not None:
        where = f", the first in sample {entry.sample} (at {list(entry.first or ())})"
        what = "that sample"
    elif entry.first and len(entry.first) == 2 and not entry.argument:
        where += f", so first in sample {entry.first[0]} if its rows are samples"
    hint = f"fix, drop or impute {what} where the data is loaded"
    if entry.argument:
        arrival = f"the argument {quoted(entry.argument)} has"
        hint += "; if it is finite there, trace the code that prepares the batch"
    elif entry.is_converted:
        arrival = "the data came in with"
        hint += "; if the array was computed, check the code that made it"
    else:
        arrival = "a tensor that no traced op made has"
        hint = f"if it is data, {hint}; if it is a weight, scan its checkpoint; if it was "
        hint += "computed, trace the code that made it"
    text = f"bad input: {arrival} {entry.figures()}{where}"
    if entry.is_assumed:
        text += ". That is the likely source, though NumPy does not show where it went"
    return Cause(Code.BAD_INPUT, text, f"{hint}. A mask of zeros does not remove NaN")


def from_pipeline(entry: Entry, library: str) -> Cause:
    where = f", the first at {list(entry.first)}" if entry.first else ""
    return Cause(
        Code.UNTRACED,
        f"a batch came out of {library} with {entry.figures()}{where}. Either the data is bad, or "
        "a function that the pipeline maps over it, and that runs untraced, made them",
        "pass the data to nanguard.check. If that is clean, call each mapped function on an "
        "element under nanguard.explain",
    )


def computed_earlier(entry: Entry, node: str) -> Cause:
    holder = f"the argument {quoted(entry.argument)}" if entry.argument else "this tensor"
    return Cause(
        Code.UNTRACED,
        f"{holder} has {entry.figures()}, and was computed in untraced code: its grad_fn is {node}",
        "trace the code that computed it too",
    )


def handed_over(entry: Entry, library: Library) -> Cause:
    return Cause(
        Code.UNTRACED,
        f"not known: {library.name} handed over an array with {entry.figures()}, which could not "
        "be followed through that library. An earlier op made such values, and may be their source",
        f"call nanguard.check on what you give {library.name}, which may be bad already",
    )


def untraced(entry: Entry, libraries: Sequence[Library], link: str) -> Cause:
    """``link`` says what ties the value to those libraries."""
    text = f"not known: no traced op made this {entry.kinds.word()}, so it was there before the "
    text += "trace began, or arose in untraced code"
    hint = "pass the data to nanguard.check. If that is clean, "
    if not libraries:
        return Cause(Code.UNTRACED, text, hint + "trace the code that computed this value too")
    names = " and ".join(each.name for each in libraries)
    advice = [f"for {each.name}, {each.advice}" for each in libraries if each.advice]
    hint += "; ".join(advice) or f"check the result of each call into {names} in the same way"
    clauses = (
        f"{' and '.join(own)}, {clause}"
        for is_partly, clause in _UNSEEN.items()
        if (own := [each.name for each in libraries if each.is_partly_traced is is_partly])
    )
    return Cause(Code.UNTRACED, f"{text}. {link} {', and '.join(clauses)}", hint)

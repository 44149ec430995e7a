"""The causes that are known without a look at the operands."""

from __future__ import annotations

from ...base.errors import quoted
from ...devices.protocol import Index
from ...report.render.summary import plural
from ..operands import Kinds, Operand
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
ONLY_COMPILED = Cause(
    Code.COMPILED_ONLY,
    "it arises only when this call is compiled as a whole, and not when its ops run one by one",
    "look for a result at the very edge of its range, which fusing ops can round the other way",
)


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


def bad_input(
    op: Op, operand: Operand, kinds: Kinds, index: Index | None, argument: str | None
) -> Cause:
    stats = operand.stats
    count = stats.num_nan if kinds & Kinds.NAN else stats.num_inf
    found = f"{count:,} {kinds.word()} among its {plural(stats.numel, 'value')}"
    if operand.is_optimizer_state:
        return Cause(
            Code.BAD_OPTIMIZER_STATE,
            f"the optimizer's {operand.name} was bad before this step, with {found}",
            "check the optimizer's settings, and any state that was loaded into it",
        )
    if operand.name:
        return Cause(
            Code.BAD_WEIGHTS,
            f"{operand.name} was bad before this line used it, with {found}",
            "scan the checkpoint that it came from, or trace the steps that wrote it",
        )
    sample = f", the first in sample {index[0]} (at {list(index)})" if index else ""
    holder = f"the argument {quoted(argument)}" if argument else "a tensor that no traced op made"
    arrival = "the data came in with" if op.enters else f"{holder} has"
    return Cause(
        Code.BAD_INPUT,
        f"bad input: {arrival} {found}{sample}",
        "fix, drop or impute that sample where it is loaded; a mask of zeros does not remove NaN",
    )

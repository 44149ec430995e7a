"""Explains a bad value that the optimizer itself made.

That step cannot be replayed, since it has overwritten what it started from. The cause is read
from what it left.
"""

from __future__ import annotations

import math
from typing import Any

from ...base import stack
from ...base.errors import quoted
from ...checks import scan, stats
from ...devices.formats import FORMATS, range_of
from ...devices.protocol import Stats
from ...report import Report
from ...report.finding import Event, Finding
from ...report.render.summary import largest, number
from ...tensors import frameworks
from ...tracing.causes import Cause, Code
from ...training.adapter import Settings
from ...training.model_state import ModelState
from ...training.values import is_bad


def explain(
    train: ModelState, optimizer: Any, step: int, site: stack.Site | None
) -> tuple[Report, Finding] | None:
    """With the ``site`` of a step that is some time past, the gradients are no longer its own."""
    if not train.check_update(optimizer):  # It was on another rank.
        return None
    adapter = train.adapter
    parameters, names = adapter.parameters(optimizer), train.names()
    weights = train.bad_parameters(parameters)
    states = {id(p): adapter.settings(optimizer, p).state for p in weights[:1] or parameters}
    bad_state = {
        (key, slot): tensor
        for key, state in states.items()
        for slot, tensor in state.items()
        if is_bad(tensor)
    }
    culprits = weights or [p for p in parameters if any(key == id(p) for key, _ in bad_state)]
    if not culprits:
        return None
    tensors = {names[id(p)]: p for p in weights}
    tensors |= {f"{names[key]}.{slot}": tensor for (key, slot), tensor in bad_state.items()}
    report = scan(tensors)

    parameter = culprits[0]
    name, settings = names[id(parameter)], adapter.settings(optimizer, parameter)
    gradient = None if site or (own := adapter.gradient(parameter)) is None else stats(own)
    slots = {slot: stats(t) for (key, slot), t in bad_state.items() if key == id(parameter)}
    output = next(iter(report.bad.values()))
    if train.had_nan(parameter):
        text = f"{quoted(name)} held NaN when the guard was made"
        hint = "check how it is initialised, or the checkpoint that it came from"
        phase, cause = "input", Cause(Code.BAD_WEIGHTS, text, hint)
    elif gradient is None and weights and not site:
        text = f"{quoted(name)} has no gradient, so other code wrote this to it"
        hint = "look at what changes it between the steps"
        phase, cause = "input", Cause(Code.BAD_WEIGHTS, text, hint)
    else:
        phase, cause = "optimizer", _cause(name, output, gradient, slots, settings)

    site = site or stack.here("")
    file, line = site.line or site.inside or (None, None)
    op = f"{type(optimizer).__name__}.step" if phase == "optimizer" else "input"
    kind, module = "NaN" if output.num_nan else "Inf", name.rpartition(".")[0] or None
    place = op, phase, module, file, line
    finding = Finding(
        *place,
        code=cause.code.value,
        cause=cause.text,
        hint=cause.hint,
        step=step,
        rank=frameworks.rank(),
        kind=kind,
        inputs=(gradient,) if gradient else (),
        output=output,
        chain=(Event(f"{kind} in {next(iter(report.bad))}", *place, step),),
        source=stack.Line(file, line).text() if file and line else "",
    )
    return report, finding


def _cause(
    name: str, output: Stats, gradient: Stats | None, slots: dict[str, Stats], settings: Settings
) -> Cause:
    dtype, size = output.dtype, largest(gradient) if gradient else 0.0
    known = f" (largest magnitude {number(size)})" if gradient else ""
    limits = range_of(FORMATS[dtype])
    wider = "keep the weights in float32, as nanguard.torch.MasterWeights does"
    if not math.isfinite(settings.rate):
        return Cause(
            Code.BAD_LEARNING_RATE,
            f"the learning rate for {quoted(name)} is {settings.rate}",
            "check the schedule",
        )
    if slots and size * size > limits.largest:
        return Cause(
            Code.OVERFLOW,
            f"the gradient of {quoted(name)} reaches {number(size)}, whose square overflows "
            f"{dtype} in the optimizer's {next(iter(slots))}",
            "clip the gradients" + (f", or {wider}" if FORMATS[dtype].size < 4 else ""),
        )
    if slots and not gradient and not any(each.num_nan for each in slots.values()):
        return Cause(
            Code.OVERFLOW,
            f"the optimizer's {next(iter(slots))} for {quoted(name)} is beyond {dtype}, though the "
            "gradient was finite",
            "clip the gradients, and check any state that was loaded into the optimizer",
        )
    if slots:
        return Cause(
            Code.BAD_OPTIMIZER_STATE,
            f"the optimizer's {next(iter(slots))} for {quoted(name)} is not finite, though the "
            f"gradient is{known}",
            "check the optimizer's settings, and any state that was loaded into it",
        )
    if settings.epsilon is not None and settings.epsilon <= limits.underflow:
        rounded = f", which is 0 in {dtype}" if settings.epsilon else ""
        return Cause(
            Code.EPSILON_UNDERFLOW if settings.epsilon else Code.DIVISION_BY_ZERO,
            f"eps is {settings.epsilon:g}{rounded}, so the update of {quoted(name)} divides by "
            "zero where its gradient is zero or tiny",
            f"raise eps, or {wider}" if settings.epsilon else "use an eps above 0",
        )
    figures = f"the learning rate is {settings.rate:g}"
    figures += f", and its gradient reaches {number(size)}" if gradient else ""
    if not output.num_nan:
        return Cause(
            Code.OVERFLOW,
            f"the update took {quoted(name)} beyond {dtype}: {figures}",
            "lower the learning rate",
        )
    return Cause(
        Code.UNKNOWN,
        f"the update made NaN in {quoted(name)} from a finite gradient: {figures}",
        "run the step under nanguard.explain, which also traces the optimizer's operations",
    )

"""Train a small NumPy network: find an overflow, prevent it, and roll back a run that diverges.

All the runs have the same network, data and starting weights.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import shutil
import sys
import textwrap
from collections.abc import Callable, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checks import all_finite
from ..guard import Guard
from ..report.render.display import show
from ..report.render.document import Row, Table
from ..scaling import unscale
from ..tracing import explain
from .status import CLEAN, UNCHECKED

Array = NDArray[Any]
Weights = dict[str, Array]
State = tuple[Weights, Weights]
"""The weights and their momentum."""

_WIDTHS = (2, 32, 32, 1)
_STEPS, _BATCH = 400, 64
_LEARNING_RATE, _MOMENTUM = 0.02, 0.9
_FIRST_SCALE, _DOUBLE_EVERY = 1024.0, 25
_WRONG_RATE, _WRONG_FROM = 2.0, 100
_SEED = 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    # The guard logs to stderr, and its lines belong in their place even in a pipe.
    with np.errstate(all="ignore"), contextlib.redirect_stderr(sys.stdout):
        shown = [_find_an_overflow(), _prevent_the_overflow(), _roll_back_a_divergence()]
    return CLEAN if all(shown) else UNCHECKED


def _say(text: str) -> None:
    print(textwrap.fill(text, min(shutil.get_terminal_size().columns, 100)), end="\n\n")


def _find_an_overflow() -> bool:
    _say(
        "1. Find the operation behind an Inf. A small network trains in float16, with a loss "
        f"scale that doubles every {_DOUBLE_EVERY} steps and never comes down."
    )
    random = np.random.default_rng(_SEED)
    state = _at_rest(_as_float16(_starting_weights(random)))
    for step in range(_STEPS):
        scale = _FIRST_SCALE * 2 ** (step // _DOUBLE_EVERY)
        arguments = state[0], *_batch(random), scale
        _, scaled = _loss_and_gradients(*arguments)
        if not all_finite(scaled):
            _say(
                f"At step {step}, nanguard.all_finite(gradients) is False. nanguard.explain "
                "runs that one step again, and so calls it step 0:"
            )
            if finding := explain(_loss_and_gradients, *arguments, level="raise"):
                finding.print()
                print()
            return finding is not None
        gradients = {name: value * np.float16(1 / scale) for name, value in scaled.items()}
        state = _updated(state, gradients, _LEARNING_RATE)
    _say("It did not overflow.")
    return False


def _prevent_the_overflow() -> bool:
    _say(
        "2. Train through it. Now nanguard.unscale checks the gradients as it turns them into "
        "float32. When they overflow, the loop skips the step and halves the scale."
    )
    random = np.random.default_rng(_SEED)
    state = _at_rest(_starting_weights(random))
    scale, skipped, rows = _FIRST_SCALE, 0, []
    for step in range(_STEPS):
        scale *= 2 if step and step % _DOUBLE_EVERY == 0 else 1
        loss, scaled = _loss_and_gradients(_as_float16(state[0]), *_batch(random), scale)
        gradients, found_inf = unscale(scaled, scale, dtype="float32")
        if found_inf:
            scale, skipped = scale / 2, skipped + 1
        else:
            state = _updated(state, gradients, _LEARNING_RATE)
        if step in (0, _STEPS // 2, _STEPS - 1):
            rows.append(Row((str(step), f"{loss:.3g}", f"{scale:.0f}", str(skipped))))
    show([Table(("step", "loss", "scale", "skipped"), rows, numeric=range(4))])
    print()
    return bool(all_finite(state))


def _roll_back_a_divergence() -> bool:
    _say(
        "3. Bring back a run that diverges. In float32, a faulty schedule raises the learning "
        f"rate from {_LEARNING_RATE:g} to {_WRONG_RATE:g} at step {_WRONG_FROM}. The loop runs "
        "twice: as it is, and with its step under nanguard.Guard(rollbacks=3). The guard says:"
    )
    unguarded = _train_on_a_faulty_schedule(_step, trouble=[])
    trouble: list[object] = []
    with Guard(rollbacks=3, on_incident=trouble.append) as guard:
        guarded = _train_on_a_faulty_schedule(guard(_step), trouble)
    print()
    _say(
        "The guard put back earlier weights. In NumPy the learning rate is the loop's own, so "
        f"the loop went back to {_LEARNING_RATE:g} when the guard warned. The losses were:"
    )
    steps = 0, *range(_WRONG_FROM, _WRONG_FROM + 4), _STEPS // 2, _STEPS - 1
    rows = [Row((str(n), f"{unguarded[n]:.3g}", f"{guarded[n]:.3g}")) for n in steps]
    show([Table(("step", "without the guard", "with the guard"), rows, numeric=range(3))])
    return math.isnan(unguarded[-1]) and guarded[-1] < guarded[0]


def _train_on_a_faulty_schedule(
    take_step: Callable[[State, Array, Array, float], tuple[State, float]], trouble: Sized
) -> list[float]:
    """The loss of each step. The schedule is given up once ``trouble`` holds anything."""
    random = np.random.default_rng(_SEED)
    state, losses = _at_rest(_starting_weights(random)), []
    for step in range(_STEPS):
        rate = _LEARNING_RATE if step < _WRONG_FROM or trouble else _WRONG_RATE
        state, loss = take_step(state, *_batch(random), rate)
        losses.append(loss)
    return losses


def _step(state: State, points: Array, heights: Array, rate: float) -> tuple[State, float]:
    loss, gradients = _loss_and_gradients(state[0], points, heights, 1.0)
    return _updated(state, gradients, rate), loss


def _updated(state: State, gradients: Weights, rate: float) -> State:
    """Gradient descent with momentum."""
    weights, momentum = state
    momentum = {name: _MOMENTUM * value + gradients[name] for name, value in momentum.items()}
    return {name: value - rate * momentum[name] for name, value in weights.items()}, momentum


def _at_rest(weights: Weights) -> State:
    return weights, {name: np.zeros_like(value) for name, value in weights.items()}


def _starting_weights(random: np.random.Generator) -> Weights:
    weights = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(_WIDTHS)):
        spread = np.float32(np.sqrt(1 / inputs))
        weights[f"fc{layer}.weight"] = spread * random.standard_normal(
            (inputs, outputs), np.float32
        )
        weights[f"fc{layer}.bias"] = np.zeros(outputs, np.float32)
    return weights


def _as_float16(weights: Weights) -> Weights:
    return {name: value.astype(np.float16) for name, value in weights.items()}


def _batch(random: np.random.Generator) -> tuple[Array, Array]:
    points = random.uniform(-2, 2, (_BATCH, 2))
    heights = np.sin(2 * points[:, :1]) + points[:, 1:] ** 2 / 2
    return points.astype(np.float16), heights.astype(np.float16)


def _loss_and_gradients(
    weights: Weights, points: Array, heights: Array, scale: float
) -> tuple[float, Weights]:
    """The mean squared error of a ReLU network, and the gradients of ``scale`` times it."""
    layers = range(len(_WIDTHS) - 1)
    inputs, value = [], points
    for layer in layers:
        inputs.append(np.maximum(value, 0) if layer else value)
        value = inputs[-1] @ weights[f"fc{layer}.weight"] + weights[f"fc{layer}.bias"]
    error = value - heights

    gradients = {}
    delta = (error.astype(np.float32) * (2 * scale / len(error))).astype(error.dtype)
    for layer in reversed(layers):
        gradients[f"fc{layer}.weight"] = inputs[layer].T @ delta
        gradients[f"fc{layer}.bias"] = delta.sum(axis=0)
        delta = np.where(inputs[layer] > 0, delta @ weights[f"fc{layer}.weight"].T, 0)
    return float(np.mean(np.square(error, dtype=np.float32))), gradients

"""Train a small float16 network until it overflows, then again so that it survives.

Both runs have the same network, data, starting weights and growth of the loss scale.
"""

from __future__ import annotations

import argparse
import itertools
import shutil
import textwrap
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ..checks import check, scan
from ..report import NonFiniteError, Report
from ..report.render.display import show
from ..report.render.document import Row, Table
from ..scaling import unscale
from ..tracing import explain
from .status import CLEAN, UNCHECKED

Array = NDArray[Any]
Weights = dict[str, Array]

_WIDTHS = (2, 32, 32, 1)
_STEPS, _BATCH = 400, 64
_LEARNING_RATE, _MOMENTUM = 0.02, 0.9
_FIRST_SCALE, _DOUBLE_EVERY = 1024.0, 25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    with np.errstate(all="ignore"):
        _say(
            "1. A three-layer network learns a curve, in float16 throughout. To keep small "
            f"gradients from vanishing, its loss is scaled, by twice as much every {_DOUBLE_EVERY} "
            "steps. nanguard.check looks at it after each one."
        )
        overflowed = _train_in_float16()
        _say(
            "2. The same run, but nanguard.unscale turns each step's float16 gradients into "
            "float32 ones, for float32 master weights. A step that overflows is skipped, "
            "and the scale is halved."
        )
        survived = _train_with_master_weights()
    return CLEAN if overflowed and survived else UNCHECKED


def _say(text: str) -> None:
    print(textwrap.fill(text, min(shutil.get_terminal_size().columns, 100)), end="\n\n")


def _train_in_float16() -> bool:
    random = np.random.default_rng(0)
    weights = _as_float16(_starting_weights(random))
    momentum = {name: np.zeros_like(value) for name, value in weights.items()}
    for step in range(1, _STEPS + 1):
        scale = _FIRST_SCALE * 2 ** (step // _DOUBLE_EVERY)
        arguments = dict(weights), *_batch(random), scale
        loss, gradients = _loss_and_gradients(*arguments)
        for name, gradient in gradients.items():
            momentum[name] = np.float16(_MOMENTUM) * momentum[name] + gradient * np.float16(
                1 / scale
            )
            weights[name] = weights[name] - np.float16(_LEARNING_RATE) * momentum[name]
        try:
            check({"grad": gradients, "weights": weights}, level="raise")
        except NonFiniteError as error:
            _say(f"Step {step} (loss {loss:.4f}, scale {scale:.0f}) raises NonFiniteError:")
            cast(Report, error.report).print()
            print()
            _say("nanguard.explain runs that step again, and names the operation:")
            if finding := explain(_loss_and_gradients, *arguments, level="raise"):
                finding.print()
                print()
            return finding is not None
    _say("It did not overflow.")
    return False


def _train_with_master_weights() -> bool:
    random = np.random.default_rng(0)
    master = _starting_weights(random)
    momentum = {name: np.zeros_like(value) for name, value in master.items()}
    scale, skipped, rows = _FIRST_SCALE, 0, []
    for step in range(1, _STEPS + 1):
        scale *= 1 if step % _DOUBLE_EVERY else 2
        loss, scaled = _loss_and_gradients(_as_float16(master), *_batch(random), scale)
        gradients, found_inf = unscale(scaled, scale, dtype="float32")
        if found_inf:
            scale, skipped = scale / 2, skipped + 1
        else:
            for name, gradient in gradients.items():
                momentum[name] = _MOMENTUM * momentum[name] + gradient
                master[name] -= _LEARNING_RATE * momentum[name]
        if step == 1 or step % 100 == 0:
            rows.append(Row((str(step), f"{loss:.4f}", f"{scale:.0f}", str(skipped))))
    show([Table(("step", "loss", "scale", "skipped"), rows, numeric=range(4))])
    print()
    report = scan({"weights": master, "momentum": momentum})
    report.print()
    return report.ok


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
    slope = (error.astype(np.float32) * (2 * scale / len(error))).astype(np.float16)
    for layer in reversed(layers):
        gradients[f"fc{layer}.weight"] = inputs[layer].T @ slope
        gradients[f"fc{layer}.bias"] = slope.sum(axis=0)
        slope = np.where(inputs[layer] > 0, slope @ weights[f"fc{layer}.weight"].T, 0)
    return float(np.mean(np.square(error, dtype=np.float32))), gradients

"""The names that nanguard uses, and that transformers and Accelerate do not promise to keep."""

from __future__ import annotations

import sys

from ...base.private import PrivateNames

NAMES = PrivateNames("accelerate")

EPOCH = "_run_epoch"
"""The Trainer's method around one epoch, where it has one."""

_count_call = NAMES.attribute(
    "Accelerator._do_sync", lost="a guard cannot replay a step without moving its count of batches"
)


def counter() -> str:
    """The name of the Accelerator's method that counts the batches of an accumulation."""
    return str(_count_call(sys.modules["accelerate"].Accelerator).__name__)

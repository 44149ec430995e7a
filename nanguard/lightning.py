"""A guard for Lightning's ``Trainer``, and the NaN checks that Lightning once had."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from .base import patching
from .base.failures import optional
from .checks import all_finite, check, scan
from .frameworks.lightning import compat
from .guard.trainers import TrainerGuard
from .report import NonFiniteError, error_message
from .tensors.frameworks import rank

__all__ = ["NanGuardCallback", "detect_nan_parameters", "detect_nan_tensors", "print_nan_gradients"]

# The same code is published under two names, and each Trainer wants callbacks of its own.
_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
_PACKAGES = _PACKAGES or [
    "lightning.pytorch" if importlib.util.find_spec("lightning") else "pytorch_lightning"
]
_BASES: Any = [importlib.import_module(name).Callback for name in _PACKAGES]


class NanGuardCallback(TrainerGuard, *_BASES):  # type: ignore[misc]
    """A Lightning callback that guards each batch. Its arguments are those of ``Guard``."""

    _loaded: Mapping[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Any cap on the learning rate, which Lightning keeps in its checkpoints."""
        return self._state.watch.caps_as_data() if self._state else dict(self._loaded or {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take any cap on the learning rate from ``state_dict``, when Lightning resumes a run."""
        self._loaded = state_dict

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._listen()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()  # There may have been nothing to train on.

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._logged_at = trainer.global_step
        state = self._start(pl_module, trainer.optimizers, scaler, [pl_module])
        loaded, self._loaded = self._loaded, None
        state.watch.load_caps(*state.watch.caps_in(loaded or {}))
        names = inspect.signature(pl_module.training_step).parameters
        takes_any = any(each.kind is each.VAR_POSITIONAL for each in names.values())
        self._arguments = 0 if "dataloader_iter" in names else min(len(names) + takes_any, 2)
        if not self._arguments:
            state.why_no_replay = "The step was not replayed, because it draws its own batches."

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        again = functools.partial(_step, trainer, pl_module) if self._arguments else None
        self._begin(trainer.global_step, again, *(batch, index)[: self._arguments])

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._end()
        every, step = trainer.log_every_n_steps, trainer.global_step
        if every and step // every != self._logged_at // every:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()  # A module can end an epoch at the start of a batch.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        if trainer.log_every_n_steps and trainer.global_step != self._logged_at:
            self._log(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop(exception)

    def _log(self, trainer: Any) -> None:
        """Not by ``module.log``, which would show them to early stopping and checkpoints."""
        self._logged_at = trainer.global_step
        for logger in trainer.loggers if (metrics := self._for_loggers()) else ():
            with optional(f"{type(logger).__name__} did not take the guard's metrics"):
                logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))


def _step(trainer: Any, module: Any, batch: Any, *index: int) -> None:
    """The forward and backward passes of one batch, with nothing logged a second time."""
    with patching.Undo() as undo:
        patching.replace(undo, module, "log", _nothing)
        for optimizer in compat.optimizers_of(trainer.strategy):
            for name in compat.step_counters(optimizer):
                patching.replace(undo, optimizer, name, _nothing)
        for metric in module.modules() if "torchmetrics" in sys.modules else ():
            if isinstance(metric, sys.modules["torchmetrics"].Metric):
                for name in compat.state_names(metric):
                    undo.add(setattr, metric, name, state := getattr(metric, name))
                    setattr(metric, name, _copied(state))
        output = trainer.strategy.training_step(batch, *index)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if module.automatic_optimization and loss is not None:
            optimizer = trainer.optimizers[0]
            trainer.strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _copied(state: Any) -> Any:
    return state.detach().clone() if hasattr(state, "detach") else copy.copy(state)


def detect_nan_parameters(model: Any) -> None:
    """Raise a ``ValueError`` that names any parameters of ``model`` that hold NaN or Inf."""
    parameters = dict(model.named_parameters())
    if not all_finite(parameters):
        print_nan_gradients(model)
        report = scan(parameters)
        raise NonFiniteError(error_message(report, rank()), report)


def print_nan_gradients(model: Any) -> None:
    """Log the ``Stats`` of each gradient of ``model`` with NaN or Inf, to the nanguard logger."""
    gradients = {f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()}
    check(gradients, level="warn")


def detect_nan_tensors(model: Any, loss: Any) -> None:
    """Raise a ``ValueError`` if ``loss``, or a parameter of ``model``, holds NaN or Inf."""
    check(loss, "loss", level="raise")
    detect_nan_parameters(model)

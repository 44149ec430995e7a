"""A guard for the ``Trainer`` of transformers."""

from __future__ import annotations

import functools
from typing import Any

import transformers

from .base import listeners, patching, stack
from .frameworks.transformers import compat
from .guard.trainers import TrainerGuard

__all__ = ["NanGuardCallback"]

_CAPS = "nanguard"
"""Where the trainer's state, and so its checkpoints, keep a cap on the learning rate."""


class NanGuardCallback(TrainerGuard, transformers.TrainerCallback):  # type: ignore[misc]
    """A ``Trainer`` callback that guards each step. Its arguments are those of ``Guard``."""

    _undo: patching.Undo | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()
        optimizer = kwargs["optimizer"]
        # A callback is given neither the batch nor the trainer, but the trainer is its caller.
        callers = (frame.f_locals.get("self") for frame in stack.frames())
        trainer = next((x for x in callers if isinstance(x, transformers.Trainer)), None)
        scaler, owners = getattr(optimizer, "scaler", None), [trainer, state]
        guard = self._start(kwargs["model"], optimizer, scaler, owners)
        guard.watch.load_caps(*guard.watch.caps_in(state.stateful_callbacks.get(_CAPS, {})))
        if trainer is None:
            guard.why_no_replay = "The step was not replayed, because no Trainer was found."
            return
        self._undo = undo = patching.Undo()
        step = functools.partial(self._step, trainer, trainer.training_step)
        patching.replace(undo, trainer, "training_step", step)
        # The callbacks that write logs come before this one, so on_log would be too late.
        patching.replace(undo, trainer, "log", functools.partial(self._log, trainer.log))
        # No callback hears of an exception. Only some versions have a method around a whole epoch.
        raisers = [(trainer, "training_step"), (trainer.accelerator, "clip_grad_norm_")]
        raisers += [(optimizer, "step")]
        for owner, name in [(trainer, compat.EPOCH)] if hasattr(trainer, compat.EPOCH) else raisers:
            patching.replace(undo, owner, name, self._detaching(getattr(owner, name)))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._undo is None:
            self._begin(state.global_step, None)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._undo is not None:
            self._end()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end()
        if self._state is not None and (caps := self._state.watch.caps_as_data()):
            state.stateful_callbacks[_CAPS] = caps

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._detach()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_undo": None}

    def _step(self, trainer: Any, step: Any, model: Any, inputs: Any, *args: Any) -> Any:
        self._begin(trainer.state.global_step, _without_model(step, model), inputs, *args)
        return step(model, inputs, *args)

    def _log(self, log: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        own = self._for_loggers() if "loss" in logs or "train_loss" in logs else {}
        result = log(joined := logs | own, *args, **kwargs)
        # The trainer adds to what it logs, and returns that from `train`.
        logs.update({name: value for name, value in joined.items() if name not in own})
        return result

    def _detaching(self, method: Any) -> Any:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except BaseException as error:
                if not listeners.is_replaying():
                    self._detach(error)
                raise

        return wrapper

    def _detach(self, error: BaseException | None = None) -> None:
        undo, self._undo = self._undo, None
        with undo or patching.Undo():
            self._stop(error)


def _without_model(step: Any, model: Any) -> Any:
    def again(batch: Any, *args: Any) -> Any:
        return step(model, batch, *args)

    return again

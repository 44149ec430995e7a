"""Dynamic loss scaling for any framework."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..base import listeners, ranks
from ..base.validation import require_count, require_number
from ..devices.protocol import Verdict
from ..report import storage
from ..report.builder import ReportBuilder
from ..tensors import nest
from . import unscaling
from .overflow import incurable
from .rule import LARGEST_SCALE, Rule, State

VERSION = 1

_PATIENCE = 3  # Overflows in a row at the least scale. One or two may be bad batches.
_COUNTERS = ("good_steps", "bad_steps", "consecutive_skips", "total_skips", "skips_at_min_scale")


class LossScaler:
    """Scales a loss up so that float16 gradients do not vanish, and backs off when they overflow.

    Args:
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by after ``growth_interval`` clean steps in a
            row.
        backoff_factor: What it is multiplied by after ``hysteresis`` overflows in a row.
        growth_interval: The number of clean steps before the scale grows.
        hysteresis: The number of overflows before it shrinks.
        min_scale: The least scale. If overflows go on there, ``update`` raises ``NonFiniteError``.
        max_scale: The greatest scale, if there is to be one.
        group: The torch.distributed process group whose ranks agree on each overflow. The default
            is all ranks.
    """

    consecutive_skips: int
    """How many of the latest steps overflowed in a row."""
    total_skips: int
    """How many steps have overflowed in all."""
    last_overflow: tuple[str, ...]
    """The names of the tensors that were non-finite in the last step that overflowed."""

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        hysteresis: int = 1,
        min_scale: float = 1.0,
        max_scale: float | None = None,
        *,
        group: Any = None,
    ) -> None:
        self._rule = Rule(
            growth_factor, backoff_factor, growth_interval, hysteresis, min_scale, max_scale
        )
        self._state = _starting(self._rule, "init_scale", init_scale)
        ranks.validate(group)
        self._group = group
        self.consecutive_skips = self.total_skips = self._skips_at_min_scale = 0
        self.last_overflow = ()
        self._survey: ReportBuilder | None = None
        """Of the tensors of this step's unscales that overflowed. Pickles have it by this name."""
        self._unread: list[tuple[Verdict, Any]] = []
        self._is_agreed = False

    def get_scale(self) -> float:
        """The current scale."""
        return float(self._state.scale)

    @property
    def state(self) -> State:
        """The named tuple ``(scale, good_steps, bad_steps)``, for ``next_state``."""
        return self._state

    def next_state(self, state: State, found_inf: Any) -> State:
        """The state that follows ``state``, where ``found_inf`` says if the step overflowed.

        It is ``update`` as a pure function, and works in ``jax.jit`` and ``tf.function``.
        """
        tracing = next(filter(None, map(unscaling.tracing_of, (found_inf, *state))), None)
        return self._rule(state, found_inf, tracing and tracing.namespace())

    def scale(self, loss: Any) -> Any:
        """``loss`` times the scale. A float16 loss is widened first, or it would overflow."""
        leaves, rebuild = nest.flatten(loss)
        unscaling.require_declared(leaves)
        for leaf in leaves:
            leaf.require_adapter()
        for listener in listeners.current():
            listener.scaled(self, loss)
        return rebuild(_widened(leaf) * self.get_scale() for leaf in leaves)

    def unscale_(self, grads: Any) -> Verdict:
        """Divide ``grads`` by the current scale in place, as ``nanguard.unscale_`` does."""
        grads = list(grads) or grads if isinstance(grads, Iterator) else grads
        return self._seen(unscaling.unscale_(grads, self.get_scale()), grads)

    def unscale(self, grads: Any, *, dtype: Any = None, out: Any = None) -> tuple[Any, Verdict]:
        """``nanguard.unscale`` of ``grads`` by the current scale, with ``dtype`` and ``out``."""
        result, found = unscaling.unscale(grads, self.get_scale(), dtype=dtype, out=out)
        return result, self._seen(found, result)

    def update(self, found_inf: Any) -> None:
        """Adjust the scale, by the ``found_inf`` that unscaling gave. Call it once each step."""
        if found_inf is None or isinstance(found_inf, (str, bytes, list, tuple, Mapping)):
            raise TypeError(f"found_inf must be true or false, not {type(found_inf).__name__}")
        found = bool(found_inf)
        if not self._is_agreed and ranks.is_running():
            found = ranks.on_any_rank(found, self._group, nest.sampled(found_inf)[1])
        for verdict, grads in self._unread:
            if verdict:
                self._note_overflow(grads)
        report = None if self._survey is None else self._survey.report()
        self._start_step()

        self._skips_at_min_scale = (
            self._skips_at_min_scale + 1 if found and self._is_at_min() else 0
        )
        self.consecutive_skips = self.consecutive_skips + 1 if found else 0
        self.total_skips += found
        self._state = State(*(x.item() for x in self._rule(self._state, found)))
        if found:
            self.last_overflow = () if report is None else tuple(report.bad)
        if self._skips_at_min_scale >= self._patience():
            raise incurable(self.get_scale(), self.last_overflow, report)

    def state_dict(self) -> dict[str, Any]:
        """The scale, counts and settings as plain data, to save with a checkpoint."""
        settings = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in dataclasses.asdict(self._rule).items()
        }
        counts = (
            *self._state[1:],
            self.consecutive_skips,
            self.total_skips,
            self._skips_at_min_scale,
        )
        return {
            "version": VERSION,
            "scale": self.get_scale(),
            **settings,
            **dict(zip(_COUNTERS, counts, strict=True)),
            "last_overflow": list(self.last_overflow),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from ``state``, settings included. An invalid one changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a scaler's state is a dict, not {type(state).__name__}")
        storage.parse(state, "scaler state", VERSION)
        try:
            rule = Rule(*(state[field.name] for field in dataclasses.fields(Rule)))
            start = _starting(rule, "scale", state["scale"])
            for name in _COUNTERS:
                require_count(name, state[name], 0)
            names = tuple(storage.field(state, "last_overflow", list, tuple))
            if not all(isinstance(name, str) for name in names):
                raise ValueError("its 'last_overflow' must hold names")
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"this is not a nanguard scaler state: {problem}") from None
        good, bad, *skips = (int(state[name]) for name in _COUNTERS)
        self._rule, self._state, self.last_overflow = rule, State(start.scale, good, bad), names
        self.consecutive_skips, self.total_skips, self._skips_at_min_scale = skips

    def __repr__(self) -> str:
        return f"<LossScaler at {self.get_scale():g}, {self.total_skips} steps skipped>"

    def _start_step(self) -> None:
        self._survey, self._unread, self._is_agreed = None, [], False

    def _seen(self, found: Any, grads: Any) -> Verdict:
        verdict = self._verdict(found, grads)
        for listener in listeners.current():
            listener.unscaled(self, grads, verdict)
        return verdict

    def _verdict(self, found: Any, grads: Any) -> Verdict:
        if unscaling.tracing_of(found) is not None:
            raise TypeError(
                "a LossScaler's own scale would be fixed when this function is compiled; inside "
                "jit, pass scaler.state in, and use nanguard.unscale and scaler.next_state"
            )
        if not (isinstance(found, bool) or ranks.is_running()):
            self._unread.append((found, grads))  # Reading it now would wait for the device.
            return found  # type: ignore[no-any-return]
        if found:
            self._note_overflow(grads)
        self._is_agreed = ranks.is_running()
        if not self._is_agreed:
            return bool(found)
        return ranks.on_any_rank(found, self._group, nest.sampled(grads)[1])

    def _note_overflow(self, grads: Any) -> None:
        is_first, leaves = self._survey is None, list(nest.walk(grads, gradients=True))
        self._survey = self._survey or ReportBuilder((), strict=True)
        self._survey.add_leaves(leaves, lenient=True)
        self._survey.report()  # Measures them now, before they are cleared or clipped.
        gives_up = self._is_at_min() and self._skips_at_min_scale + 1 >= self._patience()
        for listener in listeners.current() if is_first else ():
            listener.overflowed(self, [(leaf.name, leaf.value) for leaf in leaves], gives_up)

    def _is_at_min(self) -> bool:
        return bool(self._state.scale <= np.float32(self._rule.min_scale))

    def _patience(self) -> int:
        return max(_PATIENCE, self._rule.hysteresis)


def _starting(rule: Rule, name: str, scale: float) -> State:
    low, high = (float(np.float32(x)) for x in (rule.min_scale, rule.max_scale or LARGEST_SCALE))
    require_number(name, scale, min(low, rule.min_scale), max(high, rule.max_scale or 0))
    return State(float(np.float32(scale)))


def _widened(leaf: nest.Leaf) -> Any:
    is_half = re.search("(float|fp)16", str(getattr(leaf.value, "dtype", "")).lower())
    return leaf.require_adapter().as_float32(leaf.value) if is_half else leaf.value

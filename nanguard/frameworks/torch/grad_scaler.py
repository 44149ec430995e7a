"""torch's gradient scaler, on nanguard's kernels."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from ...base import ranks
from ...base.errors import warn
from ...base.private import require
from ...base.validation import require_count, require_number
from ...checks import scan, start_check
from ...devices.protocol import Stats
from ...report import Report
from ...report.render.summary import largest
from ...scaling import unscale_
from ...scaling.overflow import incurable, listed
from ...scaling.rule import LARGEST_SCALE, SMALLEST_SCALE, Rule
from . import compat
from .adapter import optimizer_parameters
from .flags import Reading, flag_of
from .master_weights import MasterWeights


class GradScaler(torch.amp.GradScaler):  # type: ignore[misc]
    """Replaces ``torch.amp.GradScaler``, and departs from it in three ways.

    It flags an overflow that the unscale itself makes. It warns once when the scale falls below 1,
    and raises ``NonFiniteError`` below ``min_scale``. It takes float16 gradients through
    ``MasterWeights``.

    Args:
        device: The type of device, such as ``"cuda"`` or ``"cpu"``.
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by after ``growth_interval`` clean steps in a
            row.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: The number of clean steps before the scale grows.
        enabled: With ``False``, nothing is scaled or checked.
        min_scale: The scale below which ``update`` raises.
        group: The torch.distributed process group whose ranks agree on each overflow. The default
            is all ranks.
    """

    _least_scale = 0.0
    """What the host knows of the scale without waiting for its device."""
    _reading: Reading | None = None
    """Of the scale, after the last update."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float = 2.0**-24,
        group: Any = None,
    ) -> None:
        super().__init__(
            device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
        require_number("min_scale", min_scale, SMALLEST_SCALE, LARGEST_SCALE)
        if self.is_enabled():
            require(compat.unscale_hook)
            compat.scale_of(self)  # It raises now, if it is going to.
            Rule(growth_factor, backoff_factor, growth_interval, 1, min_scale, None)
            require_number("init_scale", init_scale, min_scale, LARGEST_SCALE)
        ranks.validate(group)
        self._min_scale, self._group, self._has_warned = min_scale, group, False
        self._least_scale = init_scale
        self._overflows: list[tuple[str, Any, Stats]] | None = None
        """In a step that has overflowed, each bad gradient's name, parameter and figures."""

    def update(self, new_scale: Any = None) -> None:
        """Adjust the scale after a step, or set it to ``new_scale`` if that is given."""
        super().update(new_scale)
        if self.is_enabled():
            self._follow_scale(new_scale)
        overflows, self._overflows = self._overflows, None
        if overflows is None or (scale := self.get_scale()) >= max(1, self._min_scale):
            return
        if scale < self._min_scale:
            report = _report_of(overflows)
            raise incurable(scale, list(report), report)
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"the loss scale has fallen to {scale:g}, and gradients still overflow, in "
                f"{listed(list(_report_of(overflows)))}. The cause is probably not the scale: run "
                "the step under nanguard.explain"
            )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from ``state_dict``, in torch's own format. An invalid one changes nothing."""
        if self.is_enabled() and state_dict:
            try:
                if "version" in state_dict:
                    raise ValueError("it has a 'version', and torch's format has none")
                names = "growth_factor", "backoff_factor", "growth_interval"
                growth, backoff, interval = (state_dict[name] for name in names)
                Rule(growth, backoff, interval, 1, self._min_scale, None)
                require_number("scale", state_dict["scale"], SMALLEST_SCALE, LARGEST_SCALE)
                require_count("_growth_tracker", state_dict["_growth_tracker"], 0)
            except (KeyError, TypeError, ValueError) as error:
                problem = f"it has no {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"this is not a GradScaler's state: {problem}") from None
        super().load_state_dict(state_dict)
        if self.is_enabled():
            self._least_scale, self._reading = state_dict["scale"], None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_reading": None}

    def _follow_scale(self, new_scale: Any) -> None:
        """Each update may have backed off. The scale is read only when that could matter."""
        scale, backoff, earlier = compat.scale_of(self), self.get_backoff_factor(), self._reading
        if new_scale is not None:
            self._least_scale, earlier = new_scale if isinstance(new_scale, float) else 0.0, None
        else:
            self._least_scale *= backoff
        if self._is_near_floor() and earlier is not None:
            self._least_scale = earlier() * backoff
        if self._is_near_floor() or scale.is_cpu:
            self._least_scale = self.get_scale()
        is_due = self._is_near_floor(steps=2) and not self._is_near_floor()
        self._reading = Reading(scale.reshape(())) if is_due else None

    def _is_near_floor(self, steps: int = 1) -> bool:
        """Whether that many overflows may lead to a warning or an error, which name gradients."""
        least = self._least_scale * self.get_backoff_factor() ** steps
        return bool(least < max(1, self._min_scale))

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool
    ) -> dict[Any, Any]:
        """torch allows float16 only when it wants a check alone, for an optimizer that unscales."""
        if isinstance(optimizer, MasterWeights):
            found = optimizer._take_gradients(compat.scale_of(self))
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
        gradients = [gradient for gradient in gradients if gradient is not None]
        if allow_fp16:
            found = self._would_overflow(gradients) or start_check(gradients)
        elif not isinstance(optimizer, MasterWeights):
            if any(gradient.dtype == torch.float16 for gradient in gradients):
                raise ValueError(
                    "Attempting to unscale FP16 gradients. For a float16 model, wrap its optimizer "
                    "in nanguard.torch.MasterWeights"
                )
            found = unscale_(gradients, compat.scale_of(self))

        if ranks.is_running():
            vote = flag_of(found, found_inf.device).int().reshape(1)
            found_inf.copy_(ranks.highest(vote, self._group)[0])
        elif found is not False:
            found_inf.copy_(flag_of(found, found_inf.device))
        if self._is_near_floor() and found_inf:
            self._overflows = [*(self._overflows or ()), *_bad(optimizer)]
        is_needed = gradients or (ranks.is_running() and found_inf)
        return {found_inf.device: found_inf} if is_needed else {}

    def _would_overflow(self, gradients: list[Any]) -> bool:
        if not gradients or self._least_scale >= 1 or (scale := self.get_scale()) >= 1:
            return False
        pairs = zip(scan(gradients).values(), gradients, strict=True)
        return any(largest(stats) / scale > torch.finfo(g.dtype).max for stats, g in pairs)


def _bad(optimizer: Any) -> list[tuple[str, Any, Stats]]:
    """Now, before clipping spreads them to every gradient."""
    parameters = dict(optimizer_parameters(optimizer))
    report = scan({name: parameter.grad for name, parameter in parameters.items()})
    own = optimizer._model_parameter if isinstance(optimizer, MasterWeights) else lambda p: p
    return [(name, own(parameters[name]), stats) for name, stats in report.bad.items()]


def _report_of(overflows: list[tuple[str, Any, Stats]]) -> Report:
    """An optimizer seldom knows its parameters' names; a model among the caller's locals does."""
    names: dict[int, str] = {}
    frame: Any = sys._getframe(1)
    while frame is not None:
        for value in list(frame.f_locals.values()):
            if issubclass(type(value), torch.nn.Module):
                for name, parameter in value.named_parameters():
                    names[id(parameter)] = max(name, names.get(id(parameter), ""), key=len)
        frame = frame.f_back
    tensors = {}
    for name, parameter, stats in overflows:
        known = names.get(id(parameter), f"parameter {name}" if name.isdigit() else name)
        tensors[f"{known}.grad"] = stats
    return Report(tensors, tensors, unread={}, notes={})

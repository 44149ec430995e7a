"""What a guard needs from a loss scaler."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..base.patching import Undo
from ..base.private import Unsupported, warn_once
from ..devices.protocol import Verdict
from .flags import Flag

F = TypeVar("F", bound=Callable[..., Any])


def or_else(fallback: Callable[..., Any]) -> Callable[[F], F]:
    """For a method that reads a scaler's private state, which may not be there."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except Unsupported as error:
                warn_once(str(error))
                return fallback(*args, **kwargs)

        return cast(F, wrapper)

    return decorate


class ScalerAdapter(ABC):
    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler

    @abstractmethod
    def is_on(self) -> bool: ...

    @abstractmethod
    def scale(self) -> float: ...

    @abstractmethod
    def is_at_floor(self) -> bool:
        """Whether an overflow now shows that backing off is no cure."""

    @abstractmethod
    def will_skip(self, optimizer: Any) -> bool:
        """Given bad gradients. It will not if they went bad after it looked."""

    @abstractmethod
    def forgo(self, optimizer: Any, *, backs_off: bool) -> None:
        """Does the bookkeeping of a step that the guard has left out."""

    @abstractmethod
    def start_afresh(self) -> None:
        """Forgets the present step. It assigns attributes, and changes none in place."""

    def divisor(self, optimizer: Any, *, is_raw: bool) -> Any:
        """What that optimizer's gradients are scaled by at present: a float, or a tensor."""
        return 1.0

    def floor_verdict(self) -> Verdict:
        """As ``is_at_floor``, and with no wait if the scale is on a device."""
        return self.is_at_floor()

    def skip_verdict(self, optimizer: Any) -> Verdict:
        """As ``will_skip``, likewise."""
        return self.will_skip(optimizer)

    def forgo_if(self, flag: Flag, optimizer: Any, *, backs_off: Flag) -> None:
        """As ``forgo``, after a step that the optimizer left out by itself if the flag was set."""
        return None

    def let_it_look(self, optimizer: Any, *, backs_off: bool) -> None:
        """``forgo`` by public means. The scaler backs off if it finds bad gradients."""
        with contextlib.suppress(RuntimeError):  # It has looked already.
            self.scaler.unscale_(optimizer)

    def let_it_update(self) -> None:
        """``start_afresh`` by public means, which count as a step."""
        with contextlib.suppress(AssertionError):  # It has nothing to forget.
            self.scaler.update()

    @or_else(let_it_update)
    def abandon_step(self) -> None:
        self.start_afresh()

    def set_aside(self, undo: Undo) -> None:
        undo.add(vars(self.scaler).update, dict(vars(self.scaler)))
        self.start_afresh()


class LossScalerAdapter(ScalerAdapter):
    """``nanguard.LossScaler``, which leaves it to the program to skip a step."""

    def is_on(self) -> bool:
        return True

    def scale(self) -> float:
        return float(self.scaler.get_scale())

    def is_at_floor(self) -> bool:
        return self.scale() < 1 or bool(self.scaler._is_at_min())

    def will_skip(self, optimizer: Any) -> bool:
        return False

    def forgo(self, optimizer: Any, *, backs_off: bool) -> None:
        return None

    def start_afresh(self) -> None:
        self.scaler._start_step()

"""When a training loop's bad values do harm, and when the loop deals with them by itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ..base.errors import UnreadableError
from ..checks import all_finite

if TYPE_CHECKING:
    from .session import Harm, Session

Named = Iterable[tuple[str, Any]]

_TOO_MANY_SKIPS = 5


class Training:
    """A tracer tells it of backward passes, optimizer steps and loss scalers.

    Nothing is judged at ``backward()``, since a scaler or the program may yet skip the step.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._updates = 0
        self._held: Harm | None = None
        """A bad loss or clipping norm, until a step is taken or given up."""
        self._skipped_loss: Harm | None = None
        self._bad_losses_skipped = 0
        self._loss_stands = False
        self._gradients_were_bad = False
        self._leaves: list[Callable[[], Any]] = []
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def before_backward(self, losses: Iterable[Any]) -> None:
        what = "reached the loss"
        harms = (self._session.assess(x, "loss", what, any_inf=True) for x in losses if is_bad(x))
        # Where the gradients were bad too, they will tell whether that pass was thrown away.
        earlier = self._held if self._loss_stands and not self._gradients_were_bad else None
        self._held = earlier or next(filter(None, harms), None)
        self._loss_stands = self._held is not None
        self._gradients_were_bad, self._leaves = False, []

    def after_backward(self, leaves: Iterable[Any]) -> None:
        """Called only if bad values are about."""
        found = list(leaves)
        self._leaves = list(map(weakref.ref, found))
        self._gradients_were_bad = any(is_bad(leaf.grad) for leaf in found)

    def hold(self, harm: Harm | None) -> None:
        self._held = self._held or harm

    def gradients_cleared(self) -> None:
        self._held, self._loss_stands = None, False

    def before_step(self, gradients: Named) -> None:
        held = self._held
        self.gradients_cleared()
        what = "reached {} at the optimizer's step"
        self._session.report(held or self._first(gradients, what, any_inf=True))

    def after_step(self, optimizer: Any, written: Named) -> None:
        self._bad_losses_skipped, self._updates = 0, self._updates + 1
        try:
            session = self._session
            if session.is_on and (session.blame.ledger.entries or session.gaps.events):
                session.report(self._first(written, "reached {} in the optimizer's step"))
        finally:
            self._count(optimizer)

    def scaler_step(
        self, step: Callable[[], Any], optimizer: Any, gradients: Named, scale: Callable[[], float]
    ) -> Any:
        """Runs a scaler's ``step``, which has skipped if it returns with no update made."""
        updates = self._updates
        result = step()
        # In a replay it is the guard that leaves steps out.
        if self._updates == updates and not self._session.options.is_silent:
            with self._session.containing("the scaler's step"):
                self.skipped(optimizer, gradients, is_hopeless=scale() < 1)
        return result

    def skipped(self, optimizer: Any, gradients: Named, *, is_hopeless: bool) -> None:
        """A scaler's overflow is routine, until backing off has failed to cure it."""
        self._skipped_loss = self._held if self._loss_stands else None
        self._bad_losses_skipped = self._bad_losses_skipped + 1 if self._skipped_loss else 0
        self.gradients_cleared()
        try:
            if is_hopeless:
                what = "keeps reaching {}, however far the loss scale falls"
                self._session.report(self._first(gradients, what, any_inf=True))
        finally:
            self._count(optimizer)

    def finish(self) -> None:
        leaves = self._named_leaves()
        # In a loop that takes steps, a last bad pass was a skipped one, unless all of late were.
        harm = self._held if self._loss_stands and not self._session.step else None
        harm = harm or (self._skipped_loss if self._bad_losses_skipped >= _TOO_MANY_SKIPS else None)
        harm = harm or self._first(leaves, "reached {}")  # As an update by hand leaves them.
        if not self._session.step:
            gradients = ((f"{name}.grad", leaf.grad) for name, leaf in leaves)
            harm = harm or self._first(gradients, "reached {}", any_inf=True)
        self._session.report(harm)

    def name_of(self, parameter: Any, otherwise: str) -> str:
        return self._session.parameter_name(parameter) or otherwise

    def _named_leaves(self) -> list[tuple[str, Any]]:
        alive = [leaf for reference in self._leaves if (leaf := reference()) is not None]
        bad = [leaf for leaf in alive if is_bad(leaf) or is_bad(leaf.grad)]
        return [(self.name_of(leaf, "a leaf tensor"), leaf) for leaf in bad]

    def _count(self, optimizer: Any) -> None:
        """With several optimizers, a step is one turn of each."""
        step = self._session.step
        joins_this_turn = bool(self._counts) and optimizer not in self._counts
        self._counts[optimizer] = count = self._counts.get(optimizer, step - joins_this_turn) + 1
        self._session.set_step(max(count, step))

    def _first(self, tensors: Named, what: str, *, any_inf: bool = False) -> Harm | None:
        harms = (
            self._session.assess(tensor, name, what.format(name), any_inf=any_inf)
            for name, tensor in tensors
            if is_bad(tensor)
        )
        return next(filter(None, harms), None)


def is_bad(tensor: Any) -> bool:
    """What is not a tensor, or has no values, as on the meta device, has no bad ones."""
    try:
        return hasattr(tensor, "dtype") and not all_finite(tensor)
    except UnreadableError:
        return False

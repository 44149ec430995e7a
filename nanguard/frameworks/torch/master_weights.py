"""float32 master weights for a float16 or bfloat16 model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch

from ...base.patching import Undo
from ...base.private import require
from ...devices.protocol import Verdict
from ...report import storage
from ...scaling.unscaling import unscale_, unscale_into_own
from .adapter import ADAPTER
from .compat import version_of

VERSION = 1
_KEY = "master_weights"
_NARROW = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class _Pair:
    model: Any
    master: Any
    version: int
    """Of the model's parameter, when it was last known to match the master."""
    gradient: Any = None
    """The master's, kept from step to step because fresh memory is slow to write."""


class MasterWeights(torch.optim.Optimizer):  # type: ignore[misc]
    """Wraps ``optimizer``, that of a 16-bit model, so that it updates float32 copies.

    Use the wrapper from then on: for the steps, the scheduler and the checkpoints.
    """

    def __init__(self, optimizer: Any) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"MasterWeights wraps an optimizer, not {type(optimizer).__name__}")
        if isinstance(optimizer, MasterWeights):
            raise TypeError("this optimizer has master weights already")
        if any(isinstance(each, torch.optim.Optimizer) for each in vars(optimizer).values()):
            raise TypeError(
                f"{type(optimizer).__name__} has another optimizer inside it, which would not see "
                "the master weights; wrap that one instead"
            )
        require(version_of)
        self.__setstate__({"_optimizer": optimizer, "_pairs": []})
        for group in self._optimizer.param_groups:
            self._adopt(group)

    _taken: list[Callable[[Any], bool]] | None
    """For each pair, a test for the gradient that its master's was made from."""

    state = property(lambda self: self._optimizer.state)
    """The wrapped optimizer's state."""
    defaults = property(lambda self: self._optimizer.defaults)
    """The wrapped optimizer's default options."""

    @property
    def param_groups(self) -> Any:
        """The groups of float32 copies, with current gradients, since trainers clip these."""
        if not self._scaled:
            self._need_gradients()
        return self._optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self._optimizer.param_groups = groups

    def __getstate__(self) -> dict[str, Any]:
        return {"_optimizer": self._optimizer, "_pairs": self._pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._optimizer: Any = state["_optimizer"]
        self._pairs: list[_Pair] = state["_pairs"]
        super().__setstate__({})  # Sets up the hooks, as __init__ would.
        self._forget_gradients()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add ``param_group`` as any optimizer does, with float32 copies of its 16-bit weights."""
        self._optimizer.add_param_group(param_group)
        known = {id(pair.model) for pair in self._pairs}
        if any(id(parameter) in known for parameter in self._optimizer.param_groups[-1]["params"]):
            self._optimizer.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self._adopt(self._optimizer.param_groups[-1])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients: to ``None`` if ``set_to_none``, and otherwise to zeros."""
        for pair in self._pairs:
            pair.master.grad = None
            if set_to_none:
                pair.model.grad = None
            elif pair.model.grad is not None:
                pair.model.grad.detach_().zero_()
        self._optimizer.zero_grad(set_to_none)
        self._forget_gradients()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, **options: Any) -> Any:
        """Clip the float32 gradients, and return their norm. Call ``scaler.unscale_`` first.

        ``max_norm``, ``norm_type`` and ``options`` go to ``torch.nn.utils.clip_grad_norm_``.
        """
        self._need_gradients()
        self._clipped = True
        masters = [
            parameter for group in self._optimizer.param_groups for parameter in group["params"]
        ]
        return torch.nn.utils.clip_grad_norm_(masters, max_norm, norm_type, **options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the float32 copies, and round them into the model. ``closure`` is as in torch."""
        groups = self._optimizer.param_groups
        if any(p.dtype in _NARROW for group in groups for p in group["params"]):
            raise RuntimeError("the model was made 16-bit after MasterWeights; convert it first")
        self._follow_model()
        if closure is None:
            self._need_gradients()
            loss = self._optimizer.step()
        else:

            def with_master_gradients() -> Any:
                self._update_model()  # LBFGS moves the weights between calls.
                value = closure()
                self._need_gradients()
                return value

            loss = self._optimizer.step(with_master_gradients)
        self._update_model()
        self._scaled = self._clipped = False
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state, with the float32 copies of the weights."""
        self._follow_model()
        masters = {"version": VERSION, "values": [pair.master.detach() for pair in self._pairs]}
        return {**self._optimizer.state_dict(), _KEY: masters}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from ``state_dict``. With a plain optimizer's, the copies start from the model."""
        if not (isinstance(state_dict, Mapping) and {"state", "param_groups"} <= state_dict.keys()):
            raise ValueError(
                "this is not an optimizer's state: it needs 'state' and 'param_groups'"
            )
        values = None
        if _KEY in state_dict:
            if not isinstance(state_dict[_KEY], Mapping):
                raise ValueError(f"this state's {_KEY!r} is not a dict")
            values = storage.parse(state_dict[_KEY], "MasterWeights state", VERSION).get("values")
            tensors = values if isinstance(values, list) else [None]
            shapes = [each.shape if isinstance(each, torch.Tensor) else None for each in tensors]
            if shapes != [pair.master.shape for pair in self._pairs]:
                raise ValueError("this state's master weights do not fit the parameters")
        self._optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != _KEY})
        if values is not None:
            with torch.no_grad():
                for pair, value in zip(self._pairs, values, strict=True):
                    pair.master.copy_(value)
            self._update_model()

    def _adopt(self, group: dict[str, Any]) -> None:
        parameters = group["params"]  # In place, because LBFGS holds this very list.
        masters: dict[int, Any] = {}
        for place, parameter in enumerate(parameters):
            if parameter.dtype not in _NARROW:
                continue
            if id(parameter) not in masters:
                master = parameter.detach().float().requires_grad_(parameter.requires_grad)
                masters[id(parameter)] = master
                # No version matches at first: set-up code such as a broadcast does not change it.
                self._pairs.append(_Pair(parameter, master, version=-1))
            master = parameters[place] = masters[id(parameter)]
            if parameter in self.state:
                self.state[master] = {
                    key: value.float() if getattr(value, "dtype", None) in _NARROW else value
                    for key, value in self.state.pop(parameter).items()
                }

    def _model_parameter(self, master: Any) -> Any:
        return next((pair.model for pair in self._pairs if pair.master is master), master)

    def _take_gradients(self, scale: Any = None) -> Verdict:
        """One pass unscales, checks and widens. ``scale`` is ``None`` if there is no scaler."""
        if (
            scale is not None
            and self._clipped
            and not self._scaled
            and not self._gradients_changed()
        ):
            raise RuntimeError("call scaler.unscale_(optimizer) before optimizer.clip_grad_norm_")
        dense, sparse = [], []
        for pair in self._pairs:
            pair.master.grad = None
            if (gradient := pair.model.grad) is None:
                continue
            if gradient.is_sparse:
                sparse.append(gradient.float())
                pair.master.grad = sparse[-1]
                continue
            if pair.gradient is None:
                pair.gradient = torch.empty_like(pair.master)
            pair.master.grad = pair.gradient
            dense.append((gradient, pair.gradient))
        masters = {id(pair.master) for pair in self._pairs}
        wide = [
            p.grad
            for g in self._optimizer.param_groups
            for p in g["params"]
            if id(p) not in masters
        ]
        found: Any = unscale_into_own(ADAPTER, dense, 1.0 if scale is None else scale)
        if scale is not None:
            found = found | unscale_([*sparse, *wide], scale)
        self._taken = [_mark(pair.model.grad) for pair in self._pairs]
        self._scaled, self._clipped = scale is not None, False
        return cast(Verdict, found)

    def _need_gradients(self) -> None:
        if not self._gradients_changed():
            return
        if self._scaled:
            raise RuntimeError(
                "the model's gradients changed after they were unscaled. They are still scaled, so "
                "clip with optimizer.clip_grad_norm_, not with model.parameters()"
            )
        self._take_gradients()

    def _gradients_changed(self) -> bool:
        if self._taken is None or len(self._taken) != len(self._pairs):
            return True
        now = (pair.model.grad for pair in self._pairs)
        return not all(
            is_same(gradient) for is_same, gradient in zip(self._taken, now, strict=True)
        )

    def _forget_gradients(self) -> None:
        self._taken = None
        self._scaled = self._clipped = False

    def _set_aside(self, undo: Undo) -> None:
        """The gradients that have been taken, for as long as a replay takes others."""
        for name in "_taken", "_scaled", "_clipped":
            undo.add(setattr, self, name, getattr(self, name))
        for pair in self._pairs:
            undo.add(setattr, pair, "gradient", pair.gradient)
            undo.add(setattr, pair.master, "grad", pair.master.grad)
            pair.gradient = pair.master.grad = None
        self._forget_gradients()

    def _follow_model(self) -> None:
        """Takes up weights that were loaded or edited since the last step."""
        with torch.no_grad():
            for pair in self._pairs:
                if version_of(pair.model) != pair.version:
                    unchanged = pair.master.to(pair.model.dtype) == pair.model
                    pair.master.copy_(torch.where(unchanged, pair.master, pair.model))

    def _update_model(self) -> None:
        with torch.no_grad():
            for pair in self._pairs:
                pair.model.copy_(pair.master)
        for pair in self._pairs:  # Afterwards: views of one flat buffer share a version.
            pair.version = version_of(pair.model)


def _mark(gradient: Any) -> Callable[[Any], bool]:
    """Tests for this very gradient, unchanged, without keeping it alive."""
    if gradient is None:
        return lambda other: other is None
    reference, version = weakref.ref(gradient), version_of(gradient)
    return lambda other: other is not None and version_of(other) == version and other is reference()

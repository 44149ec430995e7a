"""A plan: what it holds, how it is applied, and how it is stored."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from ....base.patching import Undo
from ....report import storage
from . import casts, ranges

M = TypeVar("M")

_VERSION = 1
_DTYPES = {"float16": torch.float16, "float32": torch.float32}
_MOST_SHOWN = 16


class Float16Plan:
    """How to run a model in float16. ``plan_float16`` and ``from_json`` make one."""

    def __init__(
        self,
        modules: tuple[str, ...],
        error: float,
        share: float,
        unused: tuple[str, ...],
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        layout: str,
    ) -> None:
        self._wide, self._error, self._share, self._unused = modules, error, share, unused
        self._inputs, self._outputs, self._layout = inputs, outputs, layout

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of the modules that stay in float32. ``""`` is the model itself."""
        return self._wide

    @property
    def error(self) -> float:
        """The relative L2 error of the output against float32."""
        return self._error

    def apply(self, model: M) -> M:
        """Convert ``model`` in place, and return it. One that does not match is left unchanged."""
        modules = casts.modules_of(model)
        self._require_match(modules)
        for _, tensor, dtype in casts.targets(modules, set(self.modules)):
            casts.set_dtype(tensor, dtype)
            if tensor.is_leaf and tensor.grad is not None:
                tensor.grad = tensor.grad.to(dtype)
        for module in modules.values():
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()  # cuDNN wants them in one block.
        casts.set_casts(Undo(), modules, _as_dtypes(self._inputs), _as_dtypes(self._outputs))
        return model

    def _require_match(self, modules: Mapping[str, Any]) -> None:
        for name in (*self.modules, *self._inputs, *self._outputs):
            if name not in modules:
                raise ValueError(f"this plan is for another model: this one has no module {name!r}")
        if layout_of(modules) != self._layout:
            raise ValueError(
                "this plan is for another model: the names, shapes or ties of its parameters differ"
            )
        for name, tensor, dtype in casts.targets(modules, set(self.modules)):
            if dtype == torch.float16 and ranges.exceeds(tensor, ranges.LARGEST):
                raise ValueError(
                    f"this plan is for other weights: those of {casts.shown(name)} do not fit "
                    "float16. Make a plan for this model"
                )
        require_intact(modules)

    def to_json(self) -> str:
        """Return it as strict JSON text, with a format version."""
        data = {
            "version": _VERSION,
            "modules": self.modules,
            "error": self.error,
            "float32_share": self._share,
            "unused": self._unused,
            "inputs": self._inputs,
            "outputs": self._outputs,
            "layout": self._layout,
        }
        return json.dumps(data, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Float16Plan:
        """Read a plan from ``text``, as ``to_json`` wrote it."""
        data = storage.parse(text, "float16 plan", _VERSION)
        try:
            plan = cls(
                _names(data, "modules"),
                _fraction(data, "error"),
                _fraction(data, "float32_share"),
                _names(data, "unused"),
                _casts(data, "inputs"),
                _casts(data, "outputs"),
                storage.field(data, "layout", str),
            )
            if set(plan.modules) != {n for n, kind in plan._inputs.items() if kind == "float32"}:
                raise ValueError("its 'modules' are not those whose 'inputs' are float32")
        except ValueError as error:
            raise ValueError(f"this is not a nanguard float16 plan: {error}") from None
        return plan

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Float16Plan) and vars(self) == vars(other)

    def __repr__(self) -> str:
        lines = [
            f"Float16Plan: {_counted(self.modules)} in float32, with {self._share:.1%} of the "
            f"parameters; error {self.error:.2g}",
            *_listed(self.modules),
        ]
        if self._unused:
            lines.append(f"Not verified, since run did not use them: {_counted(self._unused)}")
        return "\n".join([*lines, *_listed(self._unused)])


def layout_of(modules: Mapping[str, Any]) -> str:
    """A digest that is the same for a model in any dtype."""
    shapes = sorted((name, list(each.shape)) for name, each in modules[""].named_parameters())
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]


def require_intact(modules: Mapping[str, Any]) -> None:
    """-Inf may be a mask."""
    for name, module in modules.items():
        for tensor in module.parameters(recurse=False):
            is_half = tensor.dtype == torch.float16 and tensor.layout == torch.strided
            if is_half and tensor.numel() and tensor.detach().max() == math.inf:
                raise ValueError(
                    f"{casts.shown(name)} has Inf among its float16 weights. If they overflowed "
                    "when the model was converted, load it in float32"
                )


def _as_dtypes(names: Mapping[str, str]) -> dict[str, Any]:
    return {module: _DTYPES[name] for module, name in names.items()}


def _names(data: Any, key: str) -> tuple[str, ...]:
    names = tuple(storage.field(data, key, list))
    if not all(type(name) is str for name in names):
        raise ValueError(f"its {key!r} are not all names")
    return names


def _fraction(data: Any, key: str) -> float:
    if not 0 <= (value := storage.field(data, key, int, float)) <= 1:
        raise ValueError(f"its {key!r} is not from 0 to 1")
    return float(value)


def _casts(data: Any, key: str) -> dict[str, str]:
    table = dict(storage.field(data, key, dict))
    if not all(type(name) is str and name in _DTYPES for name in table.values()):
        raise ValueError(f"its {key!r} are not all float16 or float32")
    return table


def _counted(names: tuple[str, ...]) -> str:
    return f"{len(names)} module{'' if len(names) == 1 else 's'}"


def _listed(names: tuple[str, ...]) -> list[str]:
    lines = [f"  {name or '(the model itself)'}" for name in names[:_MOST_SHOWN]]
    return lines + [f"  and {len(names) - _MOST_SHOWN} more"] * (len(names) > _MOST_SHOWN)

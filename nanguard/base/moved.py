"""Lets pickles name classes by the modules that held them in an earlier release."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_NOW_IN = {
    "errors": "base.errors",
    "formats": "devices.formats",
    "protocol": "devices.protocol",
    "measure": "tensors.measure",
    "survey": "report.builder",
    "views": "tensors.views",
    "torch.grad_scaler": "frameworks.torch.grad_scaler",
    "torch.master_weights": "frameworks.torch.master_weights",
    "guard.incident": "guard.incidents.incident",
    "guard.audit_result": "auditing.result",
    "guard.keeper": "guard.settings",
}
_NOW_CALLED = {"Survey": ("report.builder", "ReportBuilder"), "Streak": ("guard.step", "Function")}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        # Tools that search all modules must not cause an import.
        if not name.removeprefix("_")[:1].isupper():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        now_in = _NOW_IN[self.__name__.removeprefix("nanguard.")]
        now_in, name = _NOW_CALLED.get(name, (now_in, name))
        return getattr(importlib.import_module(f"nanguard.{now_in}"), name)


def keep_old_names() -> None:
    sys.modules.update({f"nanguard.{old}": _Moved(f"nanguard.{old}") for old in _NOW_IN})

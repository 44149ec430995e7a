"""Keeps ``torch.compile`` out of nanguard's own code. Importing this does not import torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def never_compiled(function: F) -> F:
    """There is nothing in it to compile, and several versions of torch crash in the attempt."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiler = sys.modules.get("torch.compiler")
        if compiler is not None and compiler.is_dynamo_compiling():
            return compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, wrapper)

"""Hears the calls of a library's Python function, under whatever name a program has it.

The function keeps its identity and is given other code. A wrapper in its module would miss
``from library import function``, break pickles, and stay behind in whoever imported it meanwhile.
"""

from __future__ import annotations

import functools
import inspect
import keyword
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

from . import patching

Watch = Callable[
    [tuple[Any, ...], dict[str, Any]], AbstractContextManager[Callable[[Any], Any]] | None
]
"""Given a call's arguments. What its context gives is called with the result, and returns it."""

# `warnings` passes over frames whose file is named so, and a library's `stacklevel` stays right.
FILE = "<frozen nanguard hook, hidden from warnings as importlib._bootstrap is>"
_SOURCE = """
def enclosing({cells}):
    def stand_in(*args, **kwargs):
        if False:
            [{cells}]
        function, watch = "targets"
        call = watch(args, kwargs)
        {prepare}
        if call is None:
            return {run}
        with call as returned:
            return returned({run})
"""
_PLAIN = {"prepare": "", "run": "function(*args, **kwargs)"}
_HANDING_OVER = {"prepare": "args = [*args]", "run": "function(args, kwargs)(args, kwargs)"}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def can_intercept(function: object) -> bool:
    code = function.__code__ if type(function) is FunctionType else None
    return code is not None and not code.co_flags & _SUSPENDS


class Interception:
    """Made once for a function, and put in for each trace."""

    def __init__(self, function: Any, watch: Watch, *, hands_over: bool = False) -> None:
        """``hands_over`` is for a function that counts the references to an argument."""
        self._function, self._code = function, function.__code__
        twin: Any = FunctionType(
            self._code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        for name in "__kwdefaults__", "__annotations__", "__qualname__":
            setattr(twin, name, getattr(function, name))
        vars(twin).update(vars(function))
        target = functools.partial(_spelled_out, twin) if hands_over else twin
        self._stand_in = _code(target, watch, len(self._code.co_freevars), hands_over).replace(
            co_name=self._code.co_name
        )
        self._attributes = {"__wrapped__": twin}  # For its signature and its source.
        if self._code.co_argcount or self._code.co_kwonlyargcount:
            # `getfullargspec` does not unwrap.
            self._attributes["__signature__"] = inspect.signature(function)
        self._earlier = {k: v for k, v in vars(function).items() if k in self._attributes}


def around(function: Callable[..., Any], watch: Watch, module: str) -> Callable[..., Any]:
    """For a callable that has no code to replace. Its frame counts as one of ``module``."""
    return FunctionType(_code(function, watch, 0, False), {"__name__": module})


def put_in(undo: patching.Undo, interceptions: Sequence[Interception]) -> None:
    """Hundreds go in and out with each trace, so there is no call for each."""
    undo.add(_take_out, interceptions)
    for each in interceptions:
        if (function := each._function).__code__ is each._code:
            function.__dict__.update(each._attributes)
            function.__code__ = each._stand_in


def _take_out(interceptions: Sequence[Interception]) -> None:
    for each in interceptions:
        if (function := each._function).__code__ is each._stand_in:
            function.__code__ = each._code
        held, earlier = function.__dict__, each._earlier
        for name, value in each._attributes.items():
            if held.get(name) is value:
                if name in earlier:
                    held[name] = earlier[name]
                else:
                    del held[name]


def _code(function: Any, watch: Watch, cells: int, hands_over: bool) -> CodeType:
    template = _template(cells, hands_over)
    constants = ((function, watch) if x == "targets" else x for x in template.co_consts)
    return template.replace(co_consts=tuple(constants))


@functools.cache
def _template(cells: int, hands_over: bool) -> CodeType:
    """A function's code must have as many free variables as its closure has cells."""
    parts = _HANDING_OVER if hands_over else _PLAIN
    source = _SOURCE.format(cells=", ".join(f"c{n}" for n in range(cells)), **parts)
    return _only_function(_only_function(compile(source, FILE, "exec")))


def _spelled_out(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Makes the call without ``*args``, whose tuple would hold one more reference to each."""
    return FunctionType(_call(len(args), *kwargs), function.__globals__, None, (function,))


@functools.lru_cache(maxsize=256)
def _call(count: int, *names: str) -> CodeType:
    parts = [f"{name}=kwargs[{name!r}]" for name in names]
    if not all(x.isascii() and x.isidentifier() and not keyword.iskeyword(x) for x in names):
        parts = ["**kwargs"]
    arguments = ", ".join(["args.pop(0)"] * count + parts)
    return _only_function(compile(f"lambda args, kwargs, call: call({arguments})", FILE, "eval"))


def _only_function(code: CodeType) -> CodeType:
    (inner,) = (each for each in code.co_consts if isinstance(each, CodeType))
    return inner

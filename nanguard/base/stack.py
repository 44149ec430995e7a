"""Tells the user's own code from libraries', and finds where in it an operation was called."""

from __future__ import annotations

import ast
import enum
import functools
import importlib.util
import linecache
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from . import forks, framework_table
from .quiet import quietly

_DEMO = os.path.join(os.path.dirname(os.path.dirname(__file__)), "cli", "demo.py")
_LAUNCHERS = os.path.join(sysconfig.get_path("scripts"), "")
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")
_MOST_FILES = 8192
_IS_SPAWNED = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
"""Then the code of ``python -c`` is not the user's."""


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    FRAMEWORK = enum.auto()


_USER, _FRAMEWORK = Owner.USER, Owner.FRAMEWORK
_SITE = "nanguard: the site of this call"
_new = tuple.__new__  # A named tuple's own constructor is Python code.


class Line(NamedTuple):
    file: str
    number: int

    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def names(self, *, in_call_of: str = "") -> tuple[str, ...]:
        """The names and one-word strings in its syntax tree, or in its calls of one function."""
        return _names(self, linecache.getline(*self), in_call_of)


class Site(NamedTuple):
    """Where an operation was called. It holds no strong reference to a module."""

    op: str
    line: Line | None = None
    inside: Line | None = None
    """A line of a library, or of a hand-written backward, further in than ``line``."""
    module: Callable[[], Any] | None = None
    root: Callable[[], Any] | None = None
    """The outermost module that was running."""
    path: str | None = None
    """The module's, where it had to be noted as the operation was compiled."""


_NOWHERE = Site("")


@functools.lru_cache(maxsize=1024)
def _names(line: Line, _text: str, in_call_of: str) -> tuple[str, ...]:
    """The text is part of the key, since a file may be edited and run again."""
    nodes = _nodes_by_line("".join(linecache.getlines(line.file))).get(line.number, [])
    if in_call_of:
        calls = [n for n in nodes if isinstance(n, ast.Call) and _name_of(n.func) == in_call_of]
        nodes = [n for call in calls for x in (*call.args, *call.keywords) for n in ast.walk(x)]
    return tuple(filter(None, map(_name_of, nodes)))


def parsed(source: str) -> ast.Module:
    """One at a time: Python 3.11 counts the depth of all threads' trees in one place."""
    with forks.held_off(), _parsing, quietly():
        return ast.parse(source)


_parsing = threading.RLock()


@functools.lru_cache(maxsize=8)
def _nodes_by_line(source: str) -> dict[int, list[ast.AST]]:
    try:
        tree = parsed(source)
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.expr):
            nodes.setdefault(node.lineno, []).append(node)
    return nodes


def _name_of(node: ast.AST) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Constant(value=str(word)) if len(word.split()) == 1:
            return word.strip("+- ")
    return ""


@functools.cache
def _framework_folders() -> tuple[str, ...]:
    names = "nanguard", *framework_table.having("tracer")
    specs = [importlib.util.find_spec(n) for n in names if sys.modules.get(n, True)]
    folders = [path for spec in specs if spec for path in spec.submodule_search_locations or ()]
    return tuple(os.path.join(folder, "") for folder in folders)


def _owner_of(file: str) -> Owner:
    if file == _DEMO:
        return Owner.USER
    if file == "<string>" and _IS_SPAWNED:
        return Owner.FRAMEWORK
    if file.startswith(
        (*_framework_folders(), _LAUNCHERS, "<frozen", "<eval_with_key", "<@beartype")
    ):
        return Owner.FRAMEWORK
    if f"site-packages{os.sep}" in file or f"dist-packages{os.sep}" in file:
        return Owner.LIBRARY
    return Owner.FRAMEWORK if file.startswith(_STANDARD_LIBRARY) else Owner.USER


class _Owners(dict[str, Owner]):
    """It is asked about every frame of a stack, and answers faster than ``lru_cache``."""

    def __missing__(self, file: str) -> Owner:
        if len(self) >= _MOST_FILES:
            self.clear()
        return self.setdefault(file, _owner_of(file))


owner_of: Callable[[str], Owner] = _Owners().__getitem__


def pick(lines: Iterable[Line]) -> tuple[Line | None, Line | None]:
    """From a stack, innermost first: the user's line, and a library's further in."""
    inside = None
    for line in lines:
        owner = owner_of(line.file)
        if owner is Owner.USER:
            return line, inside
        if owner is Owner.LIBRARY and inside is None:
            inside = line
    return None, inside


def caller() -> tuple[Line | None, Line | None]:
    """As ``pick``, of the running stack, and quickly."""
    return _up_to(None, sys._getframe(1).f_back)[:2]


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """Innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def package_running(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def here(op: str, module_call: CodeType | None = None, frame: FrameType | None = None) -> Site:
    """The site on the running stack. ``module_call`` is the code through which modules are run.

    This is on the path of every op that autograd records. What lies beyond a module's call cannot
    change while that runs, so it is found once and kept in the call's frame, and goes with it.
    """
    line, inside, call = _up_to(module_call, frame or sys._getframe(1))
    if call is None:
        return _new(Site, (op, line, inside, None, None, None))
    outer = call.f_locals.get(_SITE) or _site_of_call(call)
    if line is None:
        line, inside = outer.line, inside or outer.inside
    return _new(Site, (op, line, inside, outer.module, outer.root, None))


def _up_to(
    module_call: CodeType | None, frame: FrameType | None
) -> tuple[Line | None, Line | None, FrameType | None]:
    """As ``pick``, of the frames within the innermost module's call; and that call."""
    line = inside = None
    while frame is not None and (code := frame.f_code) is not module_call:
        if line is None and (owner := owner_of(code.co_filename)) is not _FRAMEWORK:
            if owner is _USER:
                line = _new(Line, (code.co_filename, frame.f_lineno))
                if module_call is None:
                    return line, inside, None
            elif inside is None:
                inside = _new(Line, (code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return line, inside, frame


def _site_of_call(call: FrameType | None) -> Site:
    """Notes it there and in the calls around it. A recursive model leaves no room to recurse."""
    unnoted, site = [], _NOWHERE
    while (
        call is not None and (site := (variables := call.f_locals).get(_SITE, _NOWHERE)) is _NOWHERE
    ):
        line, inside, call = _up_to(call.f_code, call.f_back)
        unnoted.append((variables, line, inside))
    for variables, line, inside in reversed(unnoted):
        if line is None:
            line, inside = site.line, inside or site.inside
        module = weakref.ref(variables["self"])
        site = variables[_SITE] = _new(Site, ("", line, inside, module, site.root or module, None))
    return site


def framework_callers() -> list[str]:
    """The functions on the running stack, from the innermost, as far as they are a framework's."""
    names = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("nanguard."):
            if owner_of(frame.f_code.co_filename) is not _FRAMEWORK:
                break
            names.append(frame.f_code.co_qualname)
        frame = frame.f_back
    return names


def run_closure(closure: Callable[[], Any]) -> Any:
    """Marks the stack where we hand over to the program.

    What it calls is not our own work, and may be a forward pass inside an optimizer's step.
    """
    return closure()
